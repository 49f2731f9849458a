//! The ways to ask the issuer. Each authenticates its caller, and reaches a backend only with a
//! grant.

mod caller;
mod claims;
mod class_queries;
mod issue;
mod name_facts;
mod passwords;
mod pod_certificates;
pub mod svids;
mod trust;
mod verdict;

use std::{sync::Arc, time::Duration};

use keyrail_bus::Bus;
use keyrail_runtime::{CancellationToken, Check, Server};
use keyrail_volume::{ObjectName, address::ClusterDomain};

pub use self::name_facts::NameFacts;
use self::{
    caller::Authenticator, issue::IssueHandler, pod_certificates::Signer, svids::SvidHandler,
};
use crate::context::Context;

/// How long a new replica leaves questions to the others while it fills its caches.
const LONGEST_WARM_UP: Duration = Duration::from_secs(10);

pub struct Front {
    context: Arc<Context>,
    authenticator: Arc<Authenticator>,
    issue: Arc<IssueHandler>,
    /// For the Lease holder to run. It needs no bus.
    pub signer: Arc<Signer>,
    pub name_facts: Arc<NameFacts>,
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
        domain: ClusterDomain,
    ) -> Self {
        let authenticator = Arc::new(Authenticator::new(
            context.clone(),
            &server.namespace,
            node_account,
        ));
        let name_facts = Arc::new(NameFacts::start(server, &context, bus.clone(), domain));
        let signer = Arc::new(Signer::new(
            &server.metrics,
            context.clone(),
            name_facts.clone(),
        ));
        let issue = Arc::new(IssueHandler::new(
            &server.metrics,
            context.clone(),
            authenticator.clone(),
            name_facts.clone(),
        ));
        Self {
            context,
            authenticator,
            issue,
            signer,
            name_facts,
            bus,
            is_answering: server.readiness.check("questions"),
        }
    }

    /// Answers questions on the bus until `stop`.
    pub async fn serve(
        self,
        svids: Arc<SvidHandler>,
        stop: CancellationToken,
    ) -> anyhow::Result<()> {
        let Self {
            context,
            authenticator,
            issue,
            name_facts,
            bus,
            is_answering,
            ..
        } = self;
        let warm = context.until(|| !(context.is_starting() || name_facts.is_starting()));
        stop.run_until_cancelled(tokio::time::timeout(LONGEST_WARM_UP, warm))
            .await;
        is_answering.pass();
        let (for_claims, for_gate) = (context.clone(), context.clone());
        let for_tokens = svids.clone();
        let for_trust = context.clone();
        tokio::try_join!(
            bus.serve_sealed(&stop, move |question| trust::which_trust(
                for_trust.clone(),
                question
            )),
            bus.serve_sealed(&stop, move |question| svids.clone().x509(question)),
            bus.serve_sealed(&stop, move |question| for_tokens.clone().jwt(question)),
            bus.serve_sealed(&stop, move |question| issue.clone().answer(question)),
            bus.serve_sealed(&stop, move |question| {
                claims::which_claims(for_claims.clone(), authenticator.clone(), question)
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
