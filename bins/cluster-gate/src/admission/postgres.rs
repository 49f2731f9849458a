//! Holds a `postgresql` as it is created, and refuses its StatefulSet while something is missing.

use std::time::Duration;

use keyrail_api::gate::{HELD_LABEL, PROMPTED_ANNOTATION};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{Request, Response};
use crate::{
    gate::Gate,
    jobs::{Job, WarningEvent},
    postgres::{Cluster, Mark, Postgres, hold},
    verdict::Verdict,
};

const EVENT_TIMEOUT: Duration = Duration::from_millis(1500);

/// Reviews a new cluster, or an update of a marked one. Marking it during admission avoids a
/// separate write, which could make the operator abandon its work on the cluster.
pub(super) async fn review_cluster(gate: &Gate, Request { subject, old, .. }: Request) -> Response {
    let object = subject.object.clone();
    let cluster = Cluster::new(subject);
    let prompted_at = |of: &Value| of["metadata"]["annotations"][PROMPTED_ANNOTATION].clone();
    let is_prompt = !old.is_null()
        && !prompted_at(&object).is_null()
        && prompted_at(&object) != prompted_at(&old);
    let is_edit = old.is_null() || object["spec"] != old["spec"];
    let Some(postgres) = gate
        .postgres
        .as_ref()
        .filter(|it| it.manages(&cluster) && is_edit && !is_prompt)
    else {
        return Response::default();
    };
    let verdict = judge(gate, postgres, &cluster).await;
    let backups = gate
        .inventory
        .judge_now(
            &cluster.id.namespace,
            &postgres.needs_of_backups(&cluster),
            &[],
        )
        .await;
    let may_hold = old.is_null() || hold::is_held(&old["spec"]["clone"]);
    let is_held = may_hold && (verdict.is_certain() || cluster.state.is_held);

    let consequence = if is_held {
        "the cluster is held"
    } else {
        "its StatefulSet may be refused"
    };
    let mut response = Response::warn(
        cluster
            .references
            .mistakes
            .iter()
            .cloned()
            .chain(postgres.missing_config_warning()),
    );
    response.warnings.extend(
        verdict
            .lines()
            .iter()
            .map(|line| format!("{consequence}: {line}")),
    );
    response.warnings.extend(
        backups
            .lines()
            .iter()
            .map(|line| format!("its backup job will wait: {line}")),
    );
    // An edit that fixes a running cluster makes the operator act anyway, so no prompt is needed.
    let is_fixed =
        verdict.is_met() && cluster.state.mark == Some(Mark::Ran) && !cluster.state.is_held;
    response.patch = if is_held {
        Some(hold_patch(&object))
    } else {
        is_fixed.then(unmark_patch)
    };
    response
}

/// The JSON patch that holds a cluster. It keeps other labels, and is idempotent.
fn hold_patch(cluster: &Value) -> Value {
    let mut labels = cluster["metadata"]["labels"]
        .as_object()
        .cloned()
        .unwrap_or_default();
    labels.entry(HELD_LABEL).or_insert(Mark::New.label().into());
    let clone = hold::CloneSource::held(&cluster["spec"]["clone"]);
    let (path, value) = if cluster["spec"].is_object() {
        ("/spec/clone", json!(clone))
    } else {
        ("/spec", json!({"clone": clone}))
    };
    json!([{"op": "add", "path": "/metadata/labels", "value": labels}, {"op": "add", "path": path, "value": value}])
}

fn unmark_patch() -> Value {
    json!([{"op": "remove", "path": format!("/metadata/labels/{}", HELD_LABEL.replace('/', "~1"))}])
}

pub(super) async fn review_stateful_set(
    gate: &Gate,
    Request {
        subject,
        is_dry_run,
        ..
    }: &Request,
) -> Response {
    let is_named =
        |postgres: &&Postgres| subject.labels.get(&postgres.name_label()) == Some(&subject.id.name);
    let Some(postgres) = gate.postgres.as_ref().filter(is_named) else {
        return Response::default();
    };
    let cluster = match postgres.read(&subject.id).await {
        Ok(Some(cluster)) if postgres.manages(&cluster) => cluster,
        Ok(_) => return Response::default(),
        Err(error) => {
            // Admit it. The cluster may be running, and we could not report a refusal on it.
            return Response::warn([format!(
                "postgresql {} could not be checked: {error}",
                subject.id.name
            )]);
        }
    };
    let verdict = judge(gate, postgres, &cluster).await;
    let has_run = cluster.state.has_run;
    // After a refusal the operator restarts the database. For a running cluster, that is only worth
    // it if its Pods would otherwise gain a need that is not met.
    if !verdict.is_certain() || (has_run && !postgres.is_new_to_its_pods(&cluster, &verdict).await)
    {
        return Response::warn(verdict.lines());
    }
    if !is_dry_run {
        let event = |reason, consequence: &str| WarningEvent {
            occasion: cluster.occasion,
            ..WarningEvent::new(
                cluster.id.clone(),
                reason,
                format!("{consequence}: {verdict}"),
            )
        };
        if has_run {
            let consequence = "This cluster's StatefulSet was not created again, so a Pod that ends is not replaced";
            // The operator has already deleted the old StatefulSet. Refuse the new one only if the
            // Event is written, so that a live cluster never loses it silently.
            if timeout(
                EVENT_TIMEOUT,
                gate.writer
                    .write_event(&event("RecreationRefused", consequence)),
            )
            .await
                != Ok(Ok(()))
            {
                tracing::warn!(cluster = ?cluster.id, %verdict, "admitted a StatefulSet, as no Event could be written");
                return Response::warn(verdict.lines());
            }
        } else {
            gate.outbox.post(Job::Warn(event(
                "StatefulSetRefused",
                "Its StatefulSet was refused",
            )));
        }
        gate.outbox
            .post(Job::Mark(cluster.id.clone(), cluster.state.waiting_mark()));
    }
    Response::default().deny(&verdict)
}

async fn judge(gate: &Gate, postgres: &Postgres, cluster: &Cluster) -> Verdict {
    let (needs, unknown) = postgres.needs(cluster);
    let mut verdict = gate
        .inventory
        .judge_now(&cluster.id.namespace, &needs, &cluster.references.providers)
        .await;
    verdict.0.extend(unknown);
    verdict
}
