//! Warns whoever creates a `postgresql`, and refuses its StatefulSet while something is missing.

use std::time::Duration;

use tokio::time::timeout;

use super::{Answer, Request};
use crate::{
    gate::Gate,
    jobs::{Job, Tell},
    postgres::{Cluster, Postgres},
    verdict::Verdict,
};

const TELLING_TIME: Duration = Duration::from_millis(1500);

pub(super) async fn review_cluster(gate: &Gate, request: Request) -> Answer {
    let cluster = Cluster::new(request.subject);
    let Some(postgres) = gate
        .postgres
        .as_ref()
        .filter(|postgres| postgres.manages(&cluster))
    else {
        return Answer::default();
    };
    let verdict = judge(gate, postgres, &cluster).await;
    let missing = verdict
        .lines()
        .into_iter()
        .map(|line| format!("its StatefulSet will be refused: {line}"));
    Answer::warn(
        cluster
            .own
            .mistakes
            .iter()
            .cloned()
            .chain(postgres.unconfigured())
            .chain(missing),
    )
}

pub(super) async fn review_stateful_set(
    gate: &Gate,
    Request {
        subject,
        is_dry_run,
        ..
    }: &Request,
) -> Answer {
    let is_named = |postgres: &&Postgres| {
        subject.labels.get(&postgres.name_label()) == Some(&subject.about.name)
    };
    let Some(postgres) = gate.postgres.as_ref().filter(is_named) else {
        return Answer::default();
    };
    let cluster = match postgres.read(&subject.about).await {
        Ok(Some(cluster)) if postgres.manages(&cluster) => cluster,
        Ok(_) => return Answer::default(),
        Err(error) => {
            // It may be a running cluster's, and nobody could tell that cluster of a refusal.
            return Answer::warn([format!(
                "postgresql {} could not be checked: {error}",
                subject.about.name
            )]);
        }
    };
    let verdict = judge(gate, postgres, &cluster).await;
    if verdict.is_met() {
        return Answer::default();
    }
    if !is_dry_run {
        gate.outbox
            .post(Job::Mark(cluster.about.clone(), cluster.has_run));
        let tell = |reason, fate: &str| Tell {
            occasion: cluster.occasion,
            ..Tell::new(cluster.about.clone(), reason, format!("{fate}: {verdict}"))
        };
        if cluster.has_run {
            let fate = "This cluster's StatefulSet was not created again, so a Pod that ends is not replaced";
            // The operator has deleted the old one. To leave a live cluster like that unsaid is the greater harm.
            if timeout(
                TELLING_TIME,
                gate.writer.say(&tell("RecreationRefused", fate)),
            )
            .await
                != Ok(Ok(()))
            {
                tracing::warn!(cluster = ?cluster.about, %verdict, "admitted a StatefulSet, as no Event could be written");
                return Answer::warn(verdict.lines());
            }
        } else {
            gate.outbox.post(Job::Tell(tell(
                "StatefulSetRefused",
                "Its StatefulSet was refused",
            )));
        }
    }
    Answer::default().deny(&verdict)
}

async fn judge(gate: &Gate, postgres: &Postgres, cluster: &Cluster) -> Verdict {
    let (needs, unknown) = postgres.needs(cluster);
    let mut verdict = gate
        .inventory
        .judge_now(&cluster.about.namespace, &needs, &cluster.own.providers)
        .await;
    verdict.0.extend(unknown);
    verdict
}
