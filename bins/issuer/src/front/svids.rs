//! Answers workload-api's questions for SVIDs: authenticate, entitle, sign, and record.

use std::sync::Arc;

use keyrail_api::{pod::PodFacts, socket};
use keyrail_issuance::{AsWorkload, Facts, Grant, entitle};
use keyrail_messages::svids::{IssueJwtSvid, IssueX509Svid, JwtSvid, Reply, Socket, X509Answer};
use keyrail_runtime::Server;
use keyrail_volume::{Notice, ObjectName, Reason, address::ClusterDomain};
use prometheus_client::metrics::{counter::Counter, family::Family};

use super::{
    caller::{Authenticator, forbidden},
    name_facts::denied,
};
use crate::{
    audit::{self, Request},
    backend::{
        Material, NotServed,
        auto_tls::{AutoTls, spiffe::SpiffeClass},
    },
    class::Class,
    context::Context,
    rate_limit::{RateLimits, Rates},
};

#[derive(clap::Args)]
#[command(next_help_heading = "The Workload API")]
pub struct SvidFlags {
    /// The SecretClass of a volume of csi.spiffe.io that names none
    #[arg(long, env = "KEYRAIL_SPIFFE_CLASS", default_value = socket::DEFAULT_CLASS, value_parser = ObjectName::typed)]
    pub spiffe_class: ObjectName,

    /// The ServiceAccount, in Keyrail's namespace, whose tokens speak for nodes' sockets
    #[arg(long, env = "KEYRAIL_WORKLOAD_API_SERVICE_ACCOUNT", default_value = "workload-api", value_parser = ObjectName::typed)]
    workload_api_service_account: ObjectName,
}

pub struct SvidHandler {
    context: Arc<Context>,
    authenticator: Authenticator,
    domain: ClusterDomain,
    /// Apart from csi-node's, so that a flood of tokens delays no other volume.
    rate_limits: RateLimits,
    answers: Family<[(&'static str, &'static str); 2], Counter>,
}

/// A socket whose Pod has passed its class's policy.
struct Entitled {
    pod: Arc<PodFacts>,
    class: Arc<Class>,
    grant: Grant,
}

impl SvidHandler {
    pub fn new(
        server: &Server,
        context: Arc<Context>,
        flags: &SvidFlags,
        rates: &Rates,
        domain: ClusterDomain,
    ) -> Self {
        let account = &flags.workload_api_service_account;
        Self {
            authenticator: Authenticator::new(context.clone(), &server.namespace, account),
            context,
            domain,
            rate_limits: RateLimits::new(rates),
            answers: server.metrics.add(
                "issuer_svid_answers",
                "Questions from workload-api, by kind and answer",
                Family::default(),
            ),
        }
    }

    pub async fn x509(self: Arc<Self>, question: IssueX509Svid) -> Reply<X509Answer> {
        let mut request = request(&question.socket, question.is_renewal);
        let outcome = async {
            let Entitled { pod, class, grant } =
                self.entitle(&question.socket, &mut request).await?;
            let meter = self.rate_limits.meter(&pod.id.namespace);
            as_spiffe(&class)?
                .x509_svid(grant, &pod, &question, &meter)
                .await
        };
        let outcome = outcome.await;
        self.reply("x509", &request, outcome)
    }

    pub async fn jwt(self: Arc<Self>, question: IssueJwtSvid) -> Reply<JwtSvid> {
        let mut request = request(&question.socket, false);
        let outcome = async {
            let Entitled { pod, class, grant } =
                self.entitle(&question.socket, &mut request).await?;
            let (meter, subject) = (
                self.rate_limits.meter(&pod.id.namespace),
                question.subject.as_ref(),
            );
            let (svid, material) = as_spiffe(&class)?
                .jwt_svid(&grant, &question.audiences, subject, &meter)
                .await?;
            Ok((svid, Some(material)))
        };
        let outcome = outcome.await;
        self.reply("jwt", &request, outcome)
    }

    /// Notes in `request` what it has established, also if it then fails.
    ///
    /// A Pod that is being deleted is served like any other, since it may need to drain.
    async fn entitle(
        &self,
        socket: &Socket,
        request: &mut Request<'_>,
    ) -> Result<Entitled, NotServed> {
        let refusal = |cause| NotServed::Refused(forbidden(cause));
        let node = self
            .authenticator
            .node_within(&self.rate_limits, &socket.token)
            .await?;
        request.node = Some(node.clone());
        let pod = self
            .authenticator
            .pod_on(&node, &socket.pod, |_| true)
            .await?;
        request.service_account = Some(pod.service_account.clone());
        request.pod_is_deleting = pod.is_deleting;
        if pod.is_mirror {
            return Err(refusal(
                "a static Pod cannot have an identity, since any node can make one up",
            ));
        }
        if pod.is_finished {
            return Err(refusal("the Pod has finished"));
        }
        let volume = pod.socket(&socket.volume);
        let volume =
            volume.ok_or_else(|| refusal("the Pod has no such volume of csi.spiffe.io"))?;
        let name = volume.class_or(&self.context.spiffe_class);
        let name = name.map_err(|fault| NotServed::Refused(fault.clone()))?;
        request.class = Some(name.clone());
        request.backend = self
            .context
            .classes
            .entry(name.as_str())
            .and_then(|it| it.backend);

        let class = self
            .class(name, &pod.id.namespace)
            .map_err(NotServed::Waiting)?;
        let options = as_spiffe(&class)?.options().map_err(NotServed::Refused)?;
        let facts = Facts {
            node: &node,
            node_ips: &[],
            listeners: &Default::default(),
            neighbours: &Default::default(),
            domain: &self.domain,
        };
        let labels = self.context.namespaces.labels(pod.id.namespace.as_str());
        let grant = entitle(
            &pod.as_workload(),
            &(&options).into(),
            &class.rules(labels.as_deref()),
            &facts,
        )
        .map_err(denied)?;
        Ok(Entitled { pod, class, grant })
    }

    fn class(&self, name: &ObjectName, namespace: &ObjectName) -> Result<Arc<Class>, Notice> {
        let classes = &self.context.classes;
        classes.get_for(name, namespace).map_err(|cause| {
            if !classes.is_loaded() {
                Notice::of(Reason::Unavailable, cause)
            } else if cause.is(Reason::WaitingForClass) && *name == self.context.spiffe_class {
                // The usual words would blame an option that the volume need not have.
                let message = format_args!(
                    "SecretClass {name} does not exist: create it, or name another in the issuer's --spiffe-class"
                );
                Notice::of(Reason::WaitingForClass, message)
            } else {
                cause
            }
        })
    }

    /// Nothing is given out that has no record.
    fn reply<T>(
        &self,
        kind: &'static str,
        request: &Request<'_>,
        outcome: Result<(T, Option<Material>), NotServed>,
    ) -> Reply<T> {
        let (pod, volume) = (request.pod, request.volume);
        if let Some(cause) = outcome.as_ref().err().and_then(NotServed::as_refusal) {
            tracing::warn!(%pod, %volume, kind, %cause, "refused");
            if let Err(error) = self.context.audit.refused(request, cause) {
                tracing::error!(%error, "cannot write an audit record");
            }
        }
        let (label, reply) = match outcome {
            Ok((answer, None)) => ("checked", Reply::Granted(answer)),
            Ok((answer, Some(material))) => match self.context.audit.issued(request, &material) {
                Ok(()) => ("issued", Reply::Granted(answer)),
                Err(error) => ("waiting", Reply::Waiting(audit::unwritten(error))),
            },
            Err(NotServed::Refused(cause)) => ("refused", Reply::Refused(cause)),
            Err(other) => ("waiting", Reply::Waiting(other.into_cause())),
        };
        self.answers
            .get_or_create(&[("kind", kind), ("answer", label)])
            .inc();
        reply
    }
}

fn request(socket: &Socket, is_renewal: bool) -> Request<'_> {
    Request {
        pod: &socket.pod,
        volume: socket.volume.as_str(),
        pod_certificate_request: None,
        node: None,
        service_account: None,
        class: None,
        backend: None,
        is_renewal,
        pod_is_deleting: false,
    }
}

fn as_spiffe(class: &Class) -> Result<SpiffeClass<'_>, NotServed> {
    class.backend_as().and_then(AutoTls::as_spiffe).ok_or_else(|| {
        let cause = format_args!(
            "SecretClass {} does not serve the Workload API: give it backend.autoTls.spiffe and policy.spiffeTrustDomain, or use another class",
            class.name
        );
        NotServed::Waiting(Notice::new("InvalidClass", cause))
    })
}
