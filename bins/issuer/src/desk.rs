//! Answers a node's question for a volume's content. Nothing that the node claims is believed.

use std::{net::IpAddr, sync::Arc, time::Duration};

use jiff::Timestamp;
use keyrail_api::{node::NodeView, pod::PodFacts};
use keyrail_bus::{
    Bus,
    issue::{Content, Issue, UNSUPPORTED, Verdict},
    listeners::{ListenerVolumes, WhichAddresses},
};
use keyrail_kube::{Key, Mirror};
use keyrail_pki::{Authority, KeyType, Leaf, Usage};
use keyrail_runtime::Server;
use keyrail_volume::{
    Notice,
    address::{ClusterDomain, ListenerAddresses, Whereabouts},
    duration::MINUTE,
    keys,
    lifetime::Wishes,
    options::{Format, Options},
    scope::Scope,
};
use kube::{Api, Client, runtime::watcher};
use prometheus_client::metrics::{counter::Counter, family::Family};

use crate::{
    authorities::{Authorities, NO_SIGNER, ca_notice},
    caller::Callers,
    class::Class,
    classes::Classes,
    pods::Pods,
    signing,
};

const COMMON_NAME: &str = "generated certificate for pod";
const THROWAWAY_LIFETIME: Duration = MINUTE.saturating_mul(5);
/// Shorter than the node's own patience, so that the node hears who is silent.
const RESOLVER_PATIENCE: Duration = Duration::from_secs(1);

pub struct Desk {
    callers: Callers,
    pods: Pods,
    node_ips: Mirror<Vec<IpAddr>>,
    classes: Arc<Classes>,
    authorities: Arc<Authorities>,
    bus: Bus,
    domain: ClusterDomain,
    verdicts: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Desk {
    pub fn start(
        server: &Server,
        client: Client,
        bus: Bus,
        callers: Callers,
        classes: Arc<Classes>,
        authorities: Arc<Authorities>,
        domain: ClusterDomain,
    ) -> Self {
        let nodes = Api::<NodeView>::all(client.clone());
        let node_ips = Mirror::start("Nodes", nodes, watcher::Config::default(), |node| Some(node.ips()));
        server.readiness.require(node_ips.loaded());
        let verdicts = server.metrics.add("issuer_verdicts", "Questions from nodes, by answer", Family::default());
        Self { callers, pods: Pods::start(server, client), node_ips, classes, authorities, bus, domain, verdicts }
    }

    pub async fn answer(self: Arc<Self>, question: Issue) -> Verdict {
        let verdict = self.decide(&question).await.map_or_else(|verdict| verdict, Verdict::Issued);
        let (pod, volume) = (&question.pod, &question.volume);
        let outcome = match &verdict {
            Verdict::Issued(_) => {
                tracing::info!(%pod, %volume, throwaway = question.pod_is_deleting, "issued");
                "issued"
            }
            Verdict::Refused(cause) => {
                tracing::warn!(%pod, %volume, %cause, "refused");
                "refused"
            }
            Verdict::Waiting(cause) => {
                tracing::debug!(%pod, %volume, %cause, "not yet");
                "waiting"
            }
            Verdict::NeedsKey(_) | Verdict::PodIsDeleting => "ask_again",
        };
        self.verdicts.get_or_create(&[("verdict", outcome)]).inc();
        verdict
    }

    async fn decide(&self, question: &Issue) -> Result<Content, Verdict> {
        let pod = self.callers_pod(question).await?;
        let volume = pod.volume(&question.volume).ok_or_else(|| forbidden("the Pod has no such Keyrail volume"))?;
        let mut options = pod.options(volume).map_err(|faults| Verdict::Refused(faults.into()))?;
        let class = self.classes.get(&options.class).map_err(|cause| {
            if cause.reason == UNSUPPORTED { Verdict::Refused(cause) } else { Verdict::Waiting(cause) }
        })?;
        if options.format.is_some_and(|format| format != Format::TlsPem) {
            let cause =
                format_args!("option {} asks for a format that this release does not write: use tls-pem", keys::FORMAT);
            return Err(Verdict::Refused(Notice::new(UNSUPPORTED, cause)));
        }
        if pod.is_deleting {
            options.scopes.retain(|scope| !matches!(scope, Scope::ListenerVolume(_)));
            options.lifetime = Wishes { lifetime: Some(THROWAWAY_LIFETIME), ..Wishes::default() };
        }
        let store = self.authorities.of(&class).await.map_err(Verdict::Waiting)?;
        let authorities = store.authorities.as_deref().map_err(|fault| Verdict::Waiting(ca_notice(&class, fault)))?;
        let listeners = self.listener_addresses(&pod, &options).await.map_err(Verdict::Waiting)?;
        let node_ips = self.node_ips(&pod, &options).map_err(Verdict::Waiting)?;
        let whereabouts = Whereabouts {
            pod: &pod.id,
            subdomain: pod.subdomain.as_deref(),
            pod_ips: &pod.ips,
            node: &pod.node,
            node_ips: &node_ips,
            listeners: &listeners,
            domain: &self.domain,
        };
        issue(question, &options, &class, authorities, &whereabouts)
    }

    /// The Pod in question, provided that it is the caller's to ask for.
    async fn callers_pod(&self, question: &Issue) -> Result<Arc<PodFacts>, Verdict> {
        let node = self.callers.node_of(&question.token).await;
        let node = node.map_err(|cause| Verdict::Waiting(Notice::new("NodeNotAuthenticated", cause)))?;
        let pod = self.pods.find(&question.pod, question.pod_is_deleting).await.map_err(|cause| {
            Verdict::Waiting(Notice::new("KeyrailUnavailable", format_args!("the issuer cannot read the Pod: {cause}")))
        })?;
        // One answer for "absent" and "elsewhere", so that a node learns nothing about other nodes.
        let pod =
            pod.filter(|pod| pod.node == node).ok_or_else(|| forbidden(&format!("no such Pod is on node {node}")))?;
        match (pod.is_deleting, question.pod_is_deleting) {
            _ if pod.is_mirror => {
                Err(forbidden("a static Pod cannot have Keyrail volumes, since any node can make one up"))
            }
            (true, false) => Err(Verdict::PodIsDeleting),
            (false, true) => Err(forbidden("the Pod is not being deleted")),
            (false, false) if pod.is_finished => Err(forbidden("the Pod has finished")),
            _ => Ok(pod),
        }
    }

    async fn listener_addresses(&self, pod: &PodFacts, options: &Options) -> Result<ListenerAddresses, Notice> {
        let volumes: Vec<_> = options.listener_volumes().cloned().collect();
        if volumes.is_empty() {
            return Ok(ListenerAddresses::new());
        }
        let question = WhichAddresses(ListenerVolumes { pod: pod.id.clone(), volumes });
        Ok(self.bus.ask(&question, RESOLVER_PATIENCE).await?.into_result()?.addresses)
    }

    fn node_ips(&self, pod: &PodFacts, options: &Options) -> Result<Arc<Vec<IpAddr>>, Notice> {
        if !options.scopes.contains(&Scope::Node) {
            return Ok(Arc::default());
        }
        self.node_ips.get(&Key::global(&pod.node)).filter(|ips| !ips.is_empty()).ok_or_else(|| {
            Notice::new(
                "WaitingForNode",
                format_args!("waiting for Node {} to list an IP address in its status", pod.node),
            )
        })
    }
}

fn issue(
    question: &Issue,
    options: &Options,
    class: &Class,
    authorities: &[Authority],
    whereabouts: &Whereabouts<'_>,
) -> Result<Content, Verdict> {
    let now = Timestamp::now();
    let signer = signing::signer(authorities, class, options.lifetime.wanted(), now)
        .ok_or_else(|| Verdict::Waiting(ca_notice(class, NO_SIGNER)))?;
    let lifetime =
        options.lifetime.grant(&signer.cap, fastrand::f64()).map_err(|fault| Verdict::Refused(fault.into()))?;
    let mut chain = Vec::new();
    if options.private_parts {
        let key_type = if question.pod_is_deleting { KeyType::P256 } else { class.ca.key_type };
        let public_key = question.public_key.as_ref().filter(|key| key.key_type() == Some(key_type));
        let leaf = Leaf {
            public_key: public_key.ok_or(Verdict::NeedsKey(key_type))?,
            common_name: COMMON_NAME,
            domain_components: &if options.domain_components { whereabouts.domain_components() } else { Vec::new() },
            addresses: &whereabouts.addresses(&options.scopes),
            usage: Usage::Both,
            now,
            not_after: now + lifetime.valid_for,
        };
        chain
            .push(signer.authority.sign(&leaf).map_err(|fault| Verdict::Refused(Notice::new("SigningFailed", fault)))?);
    }
    let running_out = signer.is_running_out.then(|| {
        let expiry = signer.authority.certificate().not_after();
        let (secret, name) = (&class.ca.secret, &class.name);
        let message = format!("the certificate is cut short, as the CA of SecretClass {name} expires at {expiry}: add a successor to Secret {secret}");
        Notice::new("CaRunningOut", message)
    });
    Ok(Content {
        chain,
        trust: signing::trust_bundle(authorities, &class.ca, now),
        renewal: class.renewal,
        restart_at: (!question.pod_is_deleting).then(|| now + lifetime.restart_after),
        warnings: running_out.or(lifetime.cut).into_iter().collect(),
    })
}

fn forbidden(cause: &str) -> Verdict {
    Verdict::Refused(Notice::new("Forbidden", cause))
}
