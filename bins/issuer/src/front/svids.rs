//! Answers workload-api's requests for SVIDs.

use std::{collections::BTreeMap, sync::Arc};

use keyrail_api::{pod::PodFacts, socket};
use keyrail_issuance::Grant;
use keyrail_messages::svids::{IssueJwtSvid, IssueX509Svid, JwtSvid, Reply, Socket, X509Answer};
use keyrail_runtime::Metrics;
use keyrail_volume::{Notice, ObjectName, Reason};
use prometheus_client::metrics::{counter::Counter, family::Family};

use super::authorize::{Authorization, Authorizer, Claimed, forbidden};
use crate::{
    audit::Request,
    backend::{
        Material, NotServed,
        auto_tls::{AutoTls, spiffe::SpiffeClass},
    },
    class::Class,
};

#[derive(clap::Args)]
#[command(next_help_heading = "The Workload API")]
pub struct SvidFlags {
    /// The SecretClass of a volume of csi.spiffe.io that names none
    #[arg(long, env = "KEYRAIL_SPIFFE_CLASS", default_value = socket::DEFAULT_CLASS, value_parser = ObjectName::typed)]
    pub spiffe_class: ObjectName,

    /// The ServiceAccount, in Keyrail's namespace, whose tokens speak for nodes' sockets
    #[arg(long, env = "KEYRAIL_WORKLOAD_API_SERVICE_ACCOUNT", default_value = "workload-api", value_parser = ObjectName::typed)]
    pub(super) workload_api_service_account: ObjectName,
}

pub struct SvidHandler {
    authorizer: Arc<Authorizer>,
    answers: Family<[(&'static str, &'static str); 2], Counter>,
}

/// A socket whose Pod has passed its class's policy.
struct Entitled {
    class: Arc<Class>,
    sources: Option<String>,
    grant: Grant,
}

impl SvidHandler {
    pub fn new(metrics: &Metrics, authorizer: Arc<Authorizer>) -> Self {
        Self {
            authorizer,
            answers: metrics.add(
                "issuer_svid_answers",
                "Questions from workload-api, by kind and answer",
                Family::default(),
            ),
        }
    }

    pub async fn x509(self: Arc<Self>, question: IssueX509Svid) -> Reply<X509Answer> {
        let socket = &question.socket;
        let mut authorization = self.begin(socket, question.is_renewal);
        let outcome = async {
            let Entitled {
                class,
                sources,
                grant,
            } = self.entitle(&mut authorization, socket).await?;
            let (mut answer, material) = as_spiffe(&class)?
                .x509_svid(grant, &question, &authorization.meter())
                .await?;
            let held = question.check.as_ref().map(|it| &it.certificate);
            match &mut answer {
                X509Answer::Issued(svid) => svid.revision.certificate.sources = sources,
                X509Answer::Unchanged if held.is_some_and(|it| it.sources.is_some()) => {
                    answer = X509Answer::Current { sources };
                }
                _ => {}
            }
            Ok((answer, material))
        };
        let outcome = outcome.await;
        self.reply("x509", &authorization, outcome)
    }

    pub async fn jwt(self: Arc<Self>, question: IssueJwtSvid) -> Reply<JwtSvid> {
        let (socket, subject) = (&question.socket, question.subject.as_ref());
        let mut authorization = self.begin(socket, false);
        let outcome = async {
            let Entitled { class, grant, .. } = self.entitle(&mut authorization, socket).await?;
            let (svid, material) = as_spiffe(&class)?
                .jwt_svid(&grant, &question.audiences, subject, &authorization.meter())
                .await?;
            Ok((svid, Some(material)))
        };
        let outcome = outcome.await;
        self.reply("jwt", &authorization, outcome)
    }

    fn begin<'a>(&'a self, socket: &'a Socket, is_renewal: bool) -> Authorization<'a> {
        self.authorizer.begin(Request {
            is_renewal,
            ..Request::new(&socket.pod, socket.volume.as_str())
        })
    }

    /// A Pod that is being deleted is served like any other, since it may need to drain.
    async fn entitle(
        &self,
        authorization: &mut Authorization<'_>,
        socket: &Socket,
    ) -> Result<Entitled, NotServed> {
        let node = authorization.node(&socket.token).await?;
        let pod = authorization.pod(node, Claimed::default()).await?;
        authorization.request.pod_is_deleting = pod.facts.is_deleting;
        let default = &self.authorizer.context.spiffe_class;
        let name = class_of(&pod.facts, &socket.volume, default)?;
        let or_else = match name == default {
            true => "name another in the issuer's --spiffe-class",
            false => "name another in the volume's options",
        };
        let class = authorization.class(name, Some(or_else))?;
        let for_names = pod.facts.socket(&socket.volume).map(|it| &it.name_options);
        let options = as_spiffe(&class)?.options(for_names.unwrap_or(&BTreeMap::new()));
        let options = options.map_err(NotServed::Refused)?;
        let (sources, meter) = (authorization.sources(&pod, &class), authorization.meter());
        let grant = authorization.grant(&pod, &class, &options, &meter).await?;
        Ok(Entitled {
            class,
            sources,
            grant,
        })
    }

    fn reply<T>(
        &self,
        kind: &'static str,
        authorization: &Authorization<'_>,
        outcome: Result<(T, Option<Material>), NotServed>,
    ) -> Reply<T> {
        let Request { pod, volume, .. } = authorization.request;
        if let Some(cause) = outcome.as_ref().err().and_then(NotServed::as_refusal) {
            tracing::warn!(%pod, %volume, kind, %cause, "refused");
        }
        let recorded = authorization.record(outcome.as_ref().map(|(_, it)| it.as_ref()));
        let (label, reply) = match recorded.and(outcome) {
            Ok((answer, None)) => ("checked", Reply::Granted(answer)),
            Ok((answer, Some(_))) => ("issued", Reply::Granted(answer)),
            Err(NotServed::Refused(cause)) => ("refused", Reply::Refused(cause)),
            Err(other) => ("waiting", Reply::Waiting(other.into_cause())),
        };
        self.answers
            .get_or_create(&[("kind", kind), ("answer", label)])
            .inc();
        reply
    }
}

pub(super) fn class_of<'a>(
    pod: &'a PodFacts,
    volume: &ObjectName,
    default: &'a ObjectName,
) -> Result<&'a ObjectName, NotServed> {
    let socket = pod.socket(volume);
    let socket = socket.ok_or_else(|| forbidden("the Pod has no such volume of csi.spiffe.io"))?;
    let class = socket.class_or(default);
    class.map_err(|fault| NotServed::Refused(fault.clone()))
}

fn as_spiffe(class: &Class) -> Result<SpiffeClass<'_>, NotServed> {
    class.ca().and_then(AutoTls::as_spiffe).ok_or_else(|| {
        let cause = format_args!(
            "SecretClass {} does not serve the Workload API: give it backend.autoTls.spiffe and policy.spiffeTrustDomain, or use another class",
            class.name
        );
        NotServed::Waiting(Notice::new(Reason::InvalidClass, cause))
    })
}
