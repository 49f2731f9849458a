//! The one path from a request to a grant: its node, its Pod, its class, and the class's policy.
//!
//! Each step notes what it has established, so a refusal's audit record says how far it got.

use std::sync::Arc;

use keyrail_api::pod::PodFacts;
use keyrail_caller::Callers;
use keyrail_issuance::{ClassRules, Grant};
use keyrail_volume::{Notice, ObjectName, Reason, options::Options};
use secrecy::SecretString;

use super::name_facts::NameFacts;
use crate::{
    audit,
    backend::{Material, NotServed},
    class::Class,
    context::Context,
    digest::digest,
    rate_limit::{Meter, RateLimits},
};

/// Authorizes the requests of one kind of caller, which has a ServiceAccount and limits of its own.
pub struct Authorizer {
    pub context: Arc<Context>,
    pub callers: Callers,
    pub limits: Arc<RateLimits>,
    pub name_facts: Arc<NameFacts>,
}

/// One request on its way.
pub struct Authorization<'a> {
    by: &'a Authorizer,
    pub request: audit::Request<'a>,
}

/// A Pod that its node may ask for. Only an [`Authorization`] makes one, and a grant needs one.
pub struct NodesPod {
    pub facts: Arc<PodFacts>,
    node: ObjectName,
}

/// What a front knows of a Pod's state, beside what the issuer's watch shows.
#[derive(Clone, Copy, Default)]
pub struct Claimed {
    pub is_deleting: bool,
    pub has_ips: bool,
    /// Not a renewal. A finished Pod that is being deleted may still need that mount to end.
    pub is_first_mount: bool,
}

impl NodesPod {
    pub fn node(&self) -> &ObjectName {
        &self.node
    }
}

impl Authorizer {
    pub fn begin<'a>(&'a self, request: audit::Request<'a>) -> Authorization<'a> {
        Authorization { by: self, request }
    }
}

impl<'a> Authorization<'a> {
    /// The node that the token speaks for.
    pub async fn node(&mut self, token: &SecretString) -> Result<ObjectName, NotServed> {
        let node = self.by.callers.node_of(token).await;
        let node = node.map_err(|cause| NotServed::Waiting(cause.into()))?;
        let charged = self.by.limits.charge_node(&node);
        charged.map_err(NotServed::Waiting)?;
        self.request.node = Some(node.clone());
        Ok(node)
    }

    /// The request's Pod, if `node` may ask for it.
    pub async fn pod(&mut self, node: ObjectName, claimed: Claimed) -> Result<NodesPod, NotServed> {
        // The node may have seen a change that our watch has not shown yet.
        let is_current = |pod: &PodFacts| {
            (pod.is_deleting || !claimed.is_deleting) && !(pod.ips.is_empty() && claimed.has_ips)
        };
        let found = self.by.context.pods.find(self.request.pod, is_current);
        let found = found.await.map_err(|error| {
            let cause = format_args!("the issuer cannot read the Pod: {error}");
            NotServed::Waiting(Notice::new(Reason::KeyrailUnavailable, cause))
        })?;
        self.found_pod(found, node, claimed)
    }

    /// The same, for a front that has looked the Pod up itself.
    pub fn found_pod(
        &mut self,
        found: Option<Arc<PodFacts>>,
        node: ObjectName,
        claimed: Claimed,
    ) -> Result<NodesPod, NotServed> {
        let facts = on_node(found, &node)?;
        let account = &mut self.request.service_account;
        account.get_or_insert_with(|| facts.service_account.clone());
        check_can_have_secrets(&facts, claimed)?;
        Ok(NodesPod { facts, node })
    }

    /// The class, if the Pod's namespace may use it. `or_else` is a fix for a class that does not
    /// exist, where the usual one would blame a volume's option.
    pub fn class(
        &mut self,
        name: &ObjectName,
        or_else: Option<&str>,
    ) -> Result<Arc<Class>, NotServed> {
        let classes = &self.by.context.classes;
        let entry = classes.entry(name.as_str());
        self.request.class = Some(name.clone());
        self.request.backend = entry.as_ref().and_then(|it| it.backend);
        let class = classes.get_for(name, &self.request.pod.namespace);
        class.map_err(|cause| {
            NotServed::Waiting(match (classes.is_loaded(), entry, or_else) {
                // A replica that has listed no class yet must not tell a running Pod that its class
                // is missing, nor any Pod that the default is.
                (false, ..) if self.request.is_renewal || or_else.is_some() => {
                    Notice::new(Reason::KeyrailUnavailable, cause)
                }
                (true, None, Some(fix)) => Notice::new(
                    Reason::WaitingForClass,
                    format_args!("SecretClass {name} does not exist: create it, or {fix}"),
                ),
                _ => cause,
            })
        })
    }

    /// Changes with anything that `class` makes the volumes of the Pod's namespace and node from,
    /// apart from trust. Call it before the content is made, so that no change falls between.
    pub fn sources(&self, pod: &NodesPod, class: &Class) -> Option<String> {
        let of_backend = class.backend.sources(&pod.facts.id.namespace).ok()?;
        let of_node = self.by.name_facts.version(&pod.node);
        Some(digest([
            class.name.as_str(),
            &class.digest,
            &of_backend,
            &of_node,
        ]))
    }

    /// Counts work against the namespace's rate limit.
    pub fn meter(&self) -> Meter<'a> {
        self.by.limits.meter(&self.request.pod.namespace)
    }

    /// The names that the class's policy gives the Pod for these options.
    pub async fn grant(
        &self,
        pod: &NodesPod,
        class: &Class,
        options: &Options,
        meter: &Meter<'_>,
    ) -> Result<Grant, NotServed> {
        let namespaces = &self.by.context.namespaces;
        let labels = namespaces.labels(pod.facts.id.namespace.as_str());
        let rules = class.rules(labels.as_deref());
        let rules = ClassRules {
            // A Pod has none before its first certificate, and the kubelet does not ask again when
            // it gets them.
            names_pod_ips: rules.names_pod_ips && self.request.pod_certificate_request.is_none(),
            ..rules
        };
        let facts = &self.by.name_facts;
        facts
            .grant(&pod.facts, &pod.node, options, &rules, meter)
            .await
    }

    pub fn record(&self, outcome: Result<Option<&Material>, &NotServed>) -> Result<(), NotServed> {
        self.by.context.audit.record(&self.request, outcome)
    }
}

/// One answer for "absent" and "elsewhere", so that a node learns nothing about other nodes.
pub(super) fn on_node(
    pod: Option<Arc<PodFacts>>,
    node: &ObjectName,
) -> Result<Arc<PodFacts>, NotServed> {
    pod.filter(|pod| pod.node.as_ref() == Some(node))
        .ok_or_else(|| forbidden(&format!("no such Pod is on node {node}")))
}

pub(super) fn check_can_have_secrets(pod: &PodFacts, claimed: Claimed) -> Result<(), NotServed> {
    if pod.is_mirror {
        let cause = "a static Pod gets nothing from Keyrail, since any node can make one up";
        return Err(forbidden(cause));
    }
    if pod.is_finished && !(pod.is_deleting && claimed.is_first_mount) {
        return Err(forbidden("the Pod has finished"));
    }
    Ok(())
}

pub fn forbidden(cause: &str) -> NotServed {
    NotServed::Refused(Notice::new(Reason::Forbidden, cause))
}
