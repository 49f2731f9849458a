//! Whether the API server calls the gate: it must reach it, and no edit may have switched it off.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::{
    admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
    core::v1::Namespace,
};
use keyrail_api::gate::{
    Expression,
    probe::{self, Obstacle, Outcome},
    webhooks::{CONFIGURATION, OWN_EXPRESSIONS, Selection},
};
use keyrail_kube::CallError;
use kube::{ResourceExt, api::ListParams};
use serde_json::{Value, json};

use crate::{
    cluster::Cluster,
    output::{Finding, State},
};

const GATE: &str = "cluster-gate";
const REACH: &str = "reach/cluster-gate";
const SELECTORS: &str = "selectors/cluster-gate";
const MAX_NAMED: usize = 5;
/// As in the base, for a webhook that has no Pod to tell its port.
const DEFAULT_PORT: u16 = 10250;

type Labels = BTreeMap<String, String>;

pub async fn calls(cluster: &Cluster) -> Result<Vec<Finding>, CallError> {
    let mutating = cluster.all::<MutatingWebhookConfiguration>();
    let validating = cluster.all::<ValidatingWebhookConfiguration>();
    let configurations = [
        json!(cluster.get(mutating, CONFIGURATION).await?),
        json!(cluster.get(validating, CONFIGURATION).await?),
    ];
    if configurations.iter().all(Value::is_null) {
        return Ok(Vec::new());
    }
    let mut findings = vec![reach(cluster).await];
    let edited = edited_webhooks(&configurations);
    if !edited.is_empty() {
        let namespaces = cluster.all::<Namespace>();
        let namespaces = cluster.list(namespaces, ListParams::default()).await?;
        let labelled = |it: &Namespace| (it.name_any(), it.labels().clone());
        let namespaces: Vec<_> = namespaces.iter().map(labelled).collect();
        findings.push(judge_edits(&edited, &namespaces));
    }
    Ok(findings)
}

async fn reach(cluster: &Cluster) -> Finding {
    let sent = cluster.call(probe::send(&cluster.client, &cluster.system));
    match Outcome::of(sent.await) {
        Outcome::Reached => Finding::new(REACH, State::Ok, "it answers the API server's calls"),
        Outcome::Unreachable { obstacle, error } => {
            let advice = advice(cluster, GATE, obstacle).await;
            Finding::stuck(
                REACH,
                format_args!("the API server cannot reach it: {advice} ({error})"),
                format_args!(
                    "kubectl -n {} get pods -o wide -l app.kubernetes.io/name={GATE}",
                    cluster.system
                ),
            )
        }
        // No fault, since a user who may only read cannot probe.
        Outcome::Inconclusive(cause) => {
            Finding::new(REACH, State::Warning, format_args!("not probed: {cause}"))
        }
    }
}

/// The cause and the fix for a webhook, with the port on which its Pods really listen.
pub async fn advice(cluster: &Cluster, component: &str, obstacle: Obstacle) -> String {
    let pods = cluster.pods_of(component, None).await.unwrap_or_default();
    let port = pods
        .into_iter()
        .flat_map(|pod| pod.spec.unwrap_or_default().containers)
        .flat_map(|container| container.ports.unwrap_or_default())
        .find(|port| port.name.as_deref() == Some("https"))
        .and_then(|port| port.container_port.try_into().ok());
    obstacle.advice(port.unwrap_or(DEFAULT_PORT))
}

/// A webhook to whose selectors someone has added.
struct Edited {
    own: Selection,
    added: Selection,
}

fn edited_webhooks(configurations: &[Value]) -> Vec<Edited> {
    let mut edited = Vec::new();
    for configuration in configurations {
        let own_expressions = configuration["metadata"]["annotations"][OWN_EXPRESSIONS].as_str();
        for webhook in configuration["webhooks"].as_array().into_iter().flatten() {
            if webhook["name"] != probe::WEBHOOK
                && let Some(own_expressions) = own_expressions
            {
                let (own, added) = Selection::of(webhook).split(own_expressions);
                if !(added.namespaces.is_empty() && added.objects.is_empty()) {
                    edited.push(Edited { own, added });
                }
            }
        }
    }
    edited
}

fn judge_edits(edited: &[Edited], namespaces: &[(String, Labels)]) -> Finding {
    let passes = |all: &[Expression], labels: &Labels| all.iter().all(|it| it.matches(labels));
    let (mut off, mut left_out, mut keys) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    for Edited { own, added } in edited {
        keys.extend(
            added
                .namespaces
                .iter()
                .chain(&added.objects)
                .map(|it| &it.key),
        );
        let is_kept = |(_, labels): &&(String, Labels)| passes(&added.namespaces, labels);
        let covered = namespaces
            .iter()
            .filter(|it| passes(&own.namespaces, &it.1));
        let (kept, lost): (Vec<_>, Vec<_>) = covered.partition(is_kept);
        let has_lost_all = kept.is_empty() && !lost.is_empty();
        let can_cover_none = !namespaces.iter().any(|it| is_kept(&it));
        let needs_a_label = !passes(&added.objects, &Labels::new());
        if has_lost_all || can_cover_none || needs_a_label {
            off.insert(&own.webhook);
        }
        left_out.extend(lost.into_iter().map(|(name, _)| name));
    }
    let edit = format!("someone has added {} to its selectors", some_of(&keys));
    let spares_objects = edited.iter().any(|it| !it.added.objects.is_empty());
    let (state, effect) = if !off.is_empty() {
        (State::Stuck, format!("switches off {}", some_of(&off)))
    } else if !left_out.is_empty() {
        let effect = format!("leaves out the namespaces {}", some_of(&left_out));
        (State::Warning, effect)
    } else if spares_objects {
        (State::Warning, "lets objects opt out by a label".to_owned())
    } else {
        (State::Ok, "leaves out no gated namespace".to_owned())
    };
    let rewrite = format!(
        "kubectl annotate mutatingwebhookconfiguration,validatingwebhookconfiguration {CONFIGURATION} {OWN_EXPRESSIONS}-"
    );
    Finding {
        fix: (state == State::Stuck).then_some(rewrite),
        ..Finding::new(SELECTORS, state, format_args!("{edit}, which {effect}"))
    }
}

fn some_of(names: &BTreeSet<&String>) -> String {
    let named: Vec<_> = names.iter().take(MAX_NAMED).map(|it| it.as_str()).collect();
    match names.len() - named.len() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use keyrail_api::gate::webhooks::own_expressions;

    use super::*;

    #[test]
    fn an_addition_is_judged_by_what_it_leaves_out() {
        let namespaces = [
            ("shop", json!({"gate": "on", "team": "a"})),
            ("bank", json!({"gate": "on"})),
            ("aks", json!({"managedby": "aks"})),
        ]
        .map(|(name, labels)| (name.to_owned(), serde_json::from_value(labels).unwrap()));
        let (ns, object) = ("namespaceSelector", "objectSelector");
        for (selector, key, operator, state, words) in [
            (ns, "managedby", "DoesNotExist", State::Ok, "no gated"),
            (
                ns,
                "team",
                "DoesNotExist",
                State::Warning,
                "namespaces shop",
            ),
            (ns, "managedby", "Exists", State::Stuck, "off pods"),
            (ns, "nowhere", "Exists", State::Stuck, "off pods"),
            (object, "skip", "DoesNotExist", State::Warning, "opt out"),
            (object, "only", "Exists", State::Stuck, "off pods"),
        ] {
            let mut webhooks = [
                json!({"name": "pods", ns: {"matchLabels": {"gate": "on"}}}),
                json!({"name": probe::WEBHOOK}),
            ];
            let metadata = json!({"annotations": {OWN_EXPRESSIONS: own_expressions(&webhooks)}});
            let edits = |webhooks: &[Value]| {
                edited_webhooks(&[json!({"metadata": metadata, "webhooks": webhooks})])
            };
            assert!(edits(&webhooks).is_empty());
            webhooks[0][selector]["matchExpressions"] = json!([{"key": key, "operator": operator}]);
            let finding = judge_edits(&edits(&webhooks), &namespaces);
            assert!(
                finding.state == state && finding.detail.contains(words),
                "{finding:?}"
            );
        }
    }
}
