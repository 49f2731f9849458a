//! Answers a node's question for a volume's content. Nothing that the node claims is believed.

use std::{net::IpAddr, num::NonZero, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Secret;
use keyrail_api::{node::NodeView, pod::PodFacts};
use keyrail_bus::{
    Bus, UNAVAILABLE,
    issue::{Content, Issue, Verdict},
    listeners::{ListenerVolumes, WhichAddresses},
};
use keyrail_caller::Callers;
use keyrail_kube::{Key, Mirror, call};
use keyrail_runtime::Server;
use keyrail_volume::{
    Notice, ObjectName,
    address::{ClusterDomain, ListenerAddresses, Whereabouts},
    keys,
    options::{Format, Options, Password, PasswordSource, Renewal},
    scope::Scope,
};
use kube::{Api, runtime::watcher};
use prometheus_client::metrics::{counter::Counter, family::Family};

use crate::{
    Knowledge,
    class::{Backend, Class},
    fairness::Allowance,
    order::Order,
    watches::Contents,
};

/// Shorter than the node's own patience, so that the node hears who is silent.
const RESOLVER_PATIENCE: Duration = Duration::from_secs(1);

/// Far above any real use, and within what TLS libraries accept.
const MAX_NAMES: usize = 1024;

#[derive(clap::Args)]
pub struct Rates {
    /// Questions a second that each replica answers for one node, after a burst of four seconds' worth
    #[arg(long, env = "KEYRAIL_NODE_RATE", default_value = "300")]
    node_rate: NonZero<u32>,

    /// The same for the mounts and renewals of one namespace
    #[arg(long, env = "KEYRAIL_NAMESPACE_RATE", default_value = "300")]
    namespace_rate: NonZero<u32>,
}

pub struct Desk {
    per_node: Allowance,
    per_namespace: Allowance,
    known: Arc<Knowledge>,
    callers: Callers,
    node_ips: Mirror<Vec<IpAddr>>,
    bus: Bus,
    domain: ClusterDomain,
    verdicts: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Desk {
    pub fn start(
        server: &Server,
        known: Arc<Knowledge>,
        bus: Bus,
        callers: Callers,
        domain: ClusterDomain,
        rates: &Rates,
    ) -> Self {
        let nodes = Api::<NodeView>::all(known.client.clone());
        let node_ips = Mirror::start("Nodes", nodes, watcher::Config::default(), |node| {
            Some(node.ips())
        });
        server.readiness.require(node_ips.loaded());
        let verdicts = server.metrics.add(
            "issuer_verdicts",
            "Questions from nodes, by answer",
            Family::default(),
        );
        let (per_node, per_namespace) = (
            Allowance::per_second(rates.node_rate),
            Allowance::per_second(rates.namespace_rate),
        );
        Self {
            per_node,
            per_namespace,
            known,
            callers,
            node_ips,
            bus,
            domain,
            verdicts,
        }
    }

    pub async fn answer(self: Arc<Self>, question: Issue) -> Verdict {
        let verdict = self
            .decide(&question)
            .await
            .map_or_else(|verdict| verdict, |content| Verdict::Issued(content.into()));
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
            Verdict::Waiting(cause) | Verdict::WaitingForFiles(cause) => {
                tracing::debug!(%pod, %volume, %cause, "not yet");
                "waiting"
            }
            Verdict::NeedsKey(_) | Verdict::PodIsDeleting => "ask_again",
            Verdict::Unchanged | Verdict::Changed { .. } => "checked",
        };
        self.verdicts.get_or_create(&[("verdict", outcome)]).inc();
        verdict
    }

    async fn decide(&self, question: &Issue) -> Result<Content, Verdict> {
        let (pod, node) = self.callers_pod(question).await?;
        let volume = pod
            .volume(&question.volume)
            .ok_or_else(|| forbidden("the Pod has no such Keyrail volume"))?;
        let mut options = pod
            .options(volume)
            .map_err(|faults| Verdict::Refused(faults.into()))?;
        let class = self
            .known
            .classes
            .get_for(&options.class, &pod.id.namespace)
            .map_err(Verdict::Waiting)?;
        let is_certificate = class.auto_tls().is_some();
        if question.pod_is_deleting && is_certificate {
            options
                .scopes
                .retain(|scope| !matches!(scope, Scope::ListenerVolume(_)));
        }
        // A check is cheap, and a deleting Pod never waits.
        let is_rationed = question.check.is_none() && !question.pod_is_deleting;
        let waits_for_free = is_rationed && waits_in_memory(&class, &options);
        let fulfilled = async {
            let extra_names = class
                .policy
                .extra_names(&options, &pod)
                .map_err(|fault| Verdict::Refused(fault.into()))?;
            let listeners = self
                .listener_addresses(&pod, &options)
                .await
                .map_err(Verdict::Waiting)?;
            let (password, password_version) = self
                .password(&pod, &options)
                .await
                .map_err(Verdict::Waiting)?;
            let whereabouts = Whereabouts {
                pod: &pod.id,
                subdomain: pod.subdomain.as_deref(),
                pod_ips: if class.names_pod_ips() { &pod.ips } else { &[] },
                node: &node,
                node_ips: &self.node_ips(&node, &options).map_err(Verdict::Waiting)?,
                listeners: &listeners,
                domain: &self.domain,
            };
            let mut names = whereabouts.addresses(&options.scopes);
            names.extend(Vec::from_iter(
                extra_names.into_iter().filter(|name| !names.contains(name)),
            ));
            let mut order = Order {
                question,
                pod: &pod,
                node: &node,
                class: &class,
                renewal: options
                    .renewal
                    .or(class.renewal)
                    .unwrap_or(Renewal::by_default(volume.is_inline)),
                names,
                domain: &self.domain,
                domain_components: if options.domain_components {
                    whereabouts.domain_components()
                } else {
                    Vec::new()
                },
                options,
                password,
                password_version,
                warnings: Vec::new(),
            };
            let ranges = format!("policy.ipRanges of SecretClass {}", class.name);
            order
                .keep_allowed(|name| class.policy.allows(name), &ranges)
                .map_err(|name| {
                    Verdict::Refused(Notice::new(
                        "NotAllowed",
                        format_args!(
                            "{name} is outside {ranges}: remove the scope that asks for it"
                        ),
                    ))
                })?;
            if order.names.len() > MAX_NAMES {
                let cause = format_args!(
                    "its scopes come to {} names, and the most is {MAX_NAMES}: spread them over several volumes",
                    order.names.len()
                );
                return Err(Verdict::Refused(Notice::new("InvalidOption", cause)));
            }
            self.known.backends.fulfil(order).await
        };
        let outcome = match is_rationed
            .then(|| take_turn(&self.per_namespace, "namespace", &pod.id.namespace))
        {
            Some(Err(throttled)) => Err(throttled),
            // Or many Pods that lack a Secret would be told `Throttled`, and hold up their healthy neighbours.
            _ => fulfilled.await.inspect_err(|verdict| {
                if waits_for_free && matches!(verdict, Verdict::Waiting(_)) {
                    self.per_namespace.refund(&pod.id.namespace);
                }
            }),
        };
        outcome.map_err(|verdict| match verdict {
            Verdict::Waiting(cause) | Verdict::Refused(cause)
                if !is_certificate && question.pod_is_deleting =>
            {
                Verdict::WaitingForFiles(cause)
            }
            Verdict::Waiting(cause) if !is_certificate => Verdict::WaitingForFiles(cause),
            other => other,
        })
    }

    /// The Pod in question, provided that it is the caller's to ask for.
    async fn callers_pod(&self, question: &Issue) -> Result<(Arc<PodFacts>, ObjectName), Verdict> {
        let node = self.callers.node_of(&question.token).await;
        let node =
            node.map_err(|cause| Verdict::Waiting(Notice::new("NodeNotAuthenticated", cause)))?;
        take_turn(&self.per_node, "node", &node)?;
        let is_current = |pod: &PodFacts| {
            (pod.is_deleting || !question.pod_is_deleting)
                && !(pod.ips.is_empty() && question.pod_has_ips)
        };
        let pod = self
            .known
            .pods
            .find(&question.pod, is_current)
            .await
            .map_err(|cause| {
                Verdict::Waiting(Notice::new(
                    UNAVAILABLE,
                    format_args!("the issuer cannot read the Pod: {cause}"),
                ))
            })?;
        // One answer for "absent" and "elsewhere", so that a node learns nothing about other nodes.
        let pod = pod
            .filter(|pod| pod.node.as_ref() == Some(&node))
            .ok_or_else(|| forbidden(&format!("no such Pod is on node {node}")))?;
        match (pod.is_deleting, question.pod_is_deleting) {
            _ if pod.is_mirror => Err(forbidden(
                "a static Pod cannot have Keyrail volumes, since any node can make one up",
            )),
            (true, false) if !question.is_renewal => Err(Verdict::PodIsDeleting),
            (false, true) => Err(forbidden("the Pod is not being deleted")),
            (_, false) if pod.is_finished => Err(forbidden("the Pod has finished")),
            _ => Ok((pod, node)),
        }
    }

    async fn listener_addresses(
        &self,
        pod: &PodFacts,
        options: &Options,
    ) -> Result<ListenerAddresses, Notice> {
        let volumes: Vec<_> = options.listener_volumes().cloned().collect();
        if volumes.is_empty() {
            return Ok(ListenerAddresses::new());
        }
        let question = WhichAddresses(ListenerVolumes {
            pod: pod.id.clone(),
            volumes,
        });
        Ok(self
            .bus
            .ask(&question, RESOLVER_PATIENCE)
            .await?
            .into_result()?
            .addresses)
    }

    fn node_ips(&self, node: &ObjectName, options: &Options) -> Result<Arc<Vec<IpAddr>>, Notice> {
        if !options.scopes.contains(&Scope::Node) {
            return Ok(Arc::default());
        }
        let waiting = || {
            Notice::new(
                "WaitingForNode",
                format_args!("waiting for Node {node} to list an IP address in its status"),
            )
        };
        self.node_ips
            .get(&Key::global(node))
            .filter(|ips| !ips.is_empty())
            .ok_or_else(waiting)
    }

    /// The password and its version. The Pod's author could mount the Secret anyway.
    async fn password(
        &self,
        pod: &PodFacts,
        options: &Options,
    ) -> Result<(Password, String), Notice> {
        let (name, key) = match &options.output.password {
            _ if options.output.format != Some(Format::TlsPkcs12) => return Ok(Default::default()),
            PasswordSource::Typed(password) => return Ok((password.clone(), String::new())),
            PasswordSource::Secret { name, key } => (name, key),
        };
        let secrets =
            Api::<Secret>::namespaced(self.known.client.clone(), pod.id.namespace.as_str());
        let secret = call(secrets.get_opt(name.as_str())).await;
        let secret = secret.map_err(|error| {
            Notice::new(
                UNAVAILABLE,
                format_args!("the issuer cannot read Secret {name}: {error}"),
            )
        })?;
        let secret = secret.map(Contents::from).unwrap_or_default();
        let text = secret
            .data
            .get(key)
            .and_then(|bytes| str::from_utf8(bytes).ok())
            .ok_or_else(|| {
                let cause = format_args!(
                    "option {} names Secret {name}, which has no text in a key {key:?}: create it",
                    keys::PASSWORD_SECRET
                );
                Notice::new("WaitingForSecret", cause)
            })?;
        // `echo` and editors leave a line's end, which nobody means as part of a password.
        Ok((
            Password(text.trim_end_matches(['\r', '\n']).to_owned()),
            secret.version(),
        ))
    }
}

/// Whether "not yet" can be said of the volume without a call to anyone.
fn waits_in_memory(class: &Class, options: &Options) -> bool {
    matches!(class.backend, Backend::AutoTls(_) | Backend::Search(_))
        && options.listener_volumes().next().is_none()
        && matches!(options.output.password, PasswordSource::Typed(_))
}

fn take_turn(allowance: &Allowance, kind: &str, user: &ObjectName) -> Result<(), Verdict> {
    if allowance.admits(user, tokio::time::Instant::now()) {
        return Ok(());
    }
    let cause = format_args!(
        "{kind} {user} asks for more than its share, and waits its turn: see the issuer's --{kind}-rate"
    );
    Err(Verdict::Waiting(Notice::new("Throttled", cause)))
}

fn forbidden(cause: &str) -> Verdict {
    Verdict::Refused(Notice::new("Forbidden", cause))
}
