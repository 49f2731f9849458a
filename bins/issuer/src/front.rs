//! The ways to ask the issuer. Each only translates: `authorize` decides, and a backend is reached
//! only with its grant.

mod authorize;
mod certificate_requests;
mod claims;
mod class_queries;
mod follow;
mod issue;
mod name_facts;
mod passwords;
mod pod_certificates;
mod svids;
mod trust;
mod verdict;

use std::{sync::Arc, time::Duration};

use keyrail_bus::Bus;
use keyrail_caller::Callers;
use keyrail_messages::follow::{Follow, VolumeKind};
use keyrail_runtime::{CancellationToken, Check, Server};
use keyrail_volume::{ObjectName, address::ClusterDomain};

pub use self::svids::SvidFlags;
use self::{
    authorize::Authorizer, certificate_requests::RequestSigner, issue::IssueHandler,
    name_facts::NameFacts, pod_certificates::Signer, svids::SvidHandler,
};
use crate::{
    context::Context,
    rate_limit::{RateLimits, Rates},
};

/// How long a new replica leaves questions to the others while it fills its caches.
const LONGEST_WARM_UP: Duration = Duration::from_secs(10);

pub struct Front {
    context: Arc<Context>,
    of_csi_node: Arc<Authorizer>,
    of_workload_api: Arc<Authorizer>,
    issue: Arc<IssueHandler>,
    svids: Arc<SvidHandler>,
    /// These two are for the Lease holder to run. They need no bus.
    pub signer: Arc<Signer>,
    pub request_signer: Arc<RequestSigner>,
    name_facts: Arc<NameFacts>,
    bus: Bus,
    /// A rollout stops an old replica once a new one is ready, so by then this one must answer.
    is_answering: Check,
}

impl Front {
    /// `node_account` is the ServiceAccount whose tokens speak for nodes.
    pub fn start(
        server: &Server,
        context: Arc<Context>,
        bus: Bus,
        node_account: &ObjectName,
        svids: &SvidFlags,
        rates: &Rates,
        domain: ClusterDomain,
    ) -> Self {
        let name_facts = Arc::new(NameFacts::start(server, &context, bus.clone(), domain));
        let authorizer = |account, limits| Authorizer {
            context: context.clone(),
            callers: Callers::new(context.client.clone(), &server.namespace, account),
            limits,
            name_facts: name_facts.clone(),
        };
        let of_csi_node = Arc::new(authorizer(node_account, context.rate_limits.clone()));
        // With limits apart from csi-node's, so that a flood of tokens delays no other volume.
        let of_workload_api = Arc::new(authorizer(
            &svids.workload_api_service_account,
            Arc::new(RateLimits::new(rates)),
        ));
        Self {
            issue: Arc::new(IssueHandler::new(&server.metrics, of_csi_node.clone())),
            svids: Arc::new(SvidHandler::new(&server.metrics, of_workload_api.clone())),
            signer: Arc::new(Signer::new(&server.metrics, of_csi_node.clone())),
            request_signer: Arc::new(RequestSigner::new(
                &server.metrics,
                context.clone(),
                name_facts.clone(),
            )),
            of_csi_node,
            of_workload_api,
            context,
            name_facts,
            bus,
            is_answering: server.readiness.check("questions"),
        }
    }

    /// Answers questions on the bus until `stop`.
    pub async fn serve(self, stop: CancellationToken) -> anyhow::Result<()> {
        let Self {
            context,
            of_csi_node,
            of_workload_api,
            issue,
            svids,
            name_facts,
            bus,
            is_answering,
            ..
        } = self;
        let warm = context.until(|| !(context.is_starting() || name_facts.is_starting()));
        stop.run_until_cancelled(tokio::time::timeout(LONGEST_WARM_UP, warm))
            .await;
        is_answering.pass();
        let for_gate = context.clone();
        let for_tokens = svids.clone();
        let for_trust = context.clone();
        let for_files = of_csi_node.clone();
        let follow = move |question: Follow| {
            let authorizer = match question.kind {
                VolumeKind::Files => for_files.clone(),
                VolumeKind::Socket => of_workload_api.clone(),
            };
            async move { follow::answer(&authorizer, question).await }
        };
        tokio::try_join!(
            bus.serve_sealed(&stop, follow),
            bus.serve_sealed(&stop, move |question| trust::which_trust(
                for_trust.clone(),
                question
            )),
            bus.serve_sealed(&stop, move |question| svids.clone().x509(question)),
            bus.serve_sealed(&stop, move |question| for_tokens.clone().jwt(question)),
            bus.serve_sealed(&stop, move |question| issue.clone().answer(question)),
            bus.serve_sealed(&stop, move |question| {
                claims::which_claims(of_csi_node.clone(), question)
            }),
            bus.serve(&stop, move |question| class_queries::can_serve(
                for_gate.clone(),
                question
            )),
            bus.serve(&stop, move |question| class_queries::which_nodes(
                context.clone(),
                question
            )),
        )?;
        Ok(())
    }
}
