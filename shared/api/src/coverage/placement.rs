//! The scheduler's rules for selectors, required node affinity and taints.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    NodeAffinity, NodeSelectorRequirement, NodeSelectorTerm, Taint, Toleration,
};
use kube::ResourceExt;

use super::is_startup_taint;
use crate::node::NodeView;

/// What the placement rules read of a Node.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeFacts {
    /// The node's name.
    pub name: String,
    /// Its labels, for selectors and affinity.
    pub labels: BTreeMap<String, String>,
    /// Its taints, for tolerations.
    pub taints: Vec<Taint>,
}

impl From<&NodeView> for NodeFacts {
    fn from(node: &NodeView) -> Self {
        Self {
            name: node.name_any(),
            labels: node.labels().clone(),
            taints: node.taints().to_vec(),
        }
    }
}

/// Where a Pod may run.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    selector: BTreeMap<String, String>,
    /// One of these must hold.
    terms: Option<Vec<NodeSelectorTerm>>,
    tolerations: Vec<Toleration>,
}

impl Placement {
    /// From a Pod spec's `nodeSelector`, `nodeAffinity` and `tolerations`. Preferences are ignored.
    pub fn new(
        selector: BTreeMap<String, String>,
        affinity: Option<NodeAffinity>,
        tolerations: Vec<Toleration>,
    ) -> Self {
        let required = affinity
            .and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution);
        Self {
            selector,
            terms: required.map(|required| required.node_selector_terms),
            tolerations,
        }
    }

    /// About how many bytes it takes.
    pub fn weight(&self) -> usize {
        keyrail_fair::weight::of_json(&(&self.selector, &self.terms, &self.tolerations))
    }

    /// Whether the Pod may run on `node`: it selects the node and tolerates its taints.
    pub fn admits(&self, node: &NodeFacts) -> bool {
        self.selects(node) && self.untolerated(node).next().is_none()
    }

    /// Whether `node` matches the selector and the required affinity, whatever its taints.
    pub fn selects(&self, node: &NodeFacts) -> bool {
        let fits = |term: &NodeSelectorTerm| {
            let labels = term
                .match_expressions
                .iter()
                .flatten()
                .map(|it| holds(it, node.labels.get(&it.key)));
            // The only field that may be named is the node's name.
            let fields = term
                .match_fields
                .iter()
                .flatten()
                .map(|it| holds(it, Some(&node.name)));
            labels
                .chain(fields)
                .reduce(|one, other| one && other)
                .unwrap_or(false)
        };
        self.selector
            .iter()
            .all(|(key, value)| node.labels.get(key) == Some(value))
            && self
                .terms
                .as_ref()
                .is_none_or(|terms| terms.iter().any(fits))
    }

    /// The taints that keep the Pod off `node`, apart from the start-up taints, which pass.
    pub fn untolerated<'a>(&'a self, node: &'a NodeFacts) -> impl Iterator<Item = &'a Taint> {
        let binding = node
            .taints
            .iter()
            .filter(|it| it.effect != "PreferNoSchedule" && !is_startup_taint(it));
        binding.filter(|taint| {
            !self
                .tolerations
                .iter()
                .any(|toleration| tolerates(toleration, taint))
        })
    }
}

fn holds(requirement: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let listed = requirement.values.as_deref().unwrap_or_default();
    let numbers = || {
        Some((
            value?.parse::<i64>().ok()?,
            listed.first()?.parse::<i64>().ok()?,
        ))
    };
    match requirement.operator.as_str() {
        "In" => value.is_some_and(|value| listed.contains(value)),
        "NotIn" => value.is_none_or(|value| !listed.contains(value)),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers().is_some_and(|(value, bound)| value > bound),
        "Lt" => numbers().is_some_and(|(value, bound)| value < bound),
        _ => false,
    }
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    fn text(field: &Option<String>) -> &str {
        field.as_deref().unwrap_or_default()
    }
    ["", &taint.effect].contains(&text(&toleration.effect))
        && ["", &taint.key].contains(&text(&toleration.key))
        && (text(&toleration.operator) == "Exists" || text(&toleration.value) == text(&taint.value))
}
