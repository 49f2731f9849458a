//! Keyrail's workloads, their connections to the bus, and their Leases.

use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, StatefulSet},
    coordination::v1::Lease,
    core::v1::{Pod, PodTemplateSpec},
};
use keyrail_kube::CallError;
use kube::{ResourceExt, api::ListParams};

use crate::{
    cluster::{Cluster, PAGE_NEEDS, REINSTALL, is_ready, is_running},
    output::{self, Finding, State},
};

const REQUIRED: [&str; 6] = [
    "csi-node",
    "issuer",
    "listener-resolver",
    "provisioner",
    "restarter",
    "conversion-webhook",
];
/// Those of them that the component `signer-only` leaves.
const REQUIRED_BY_SIGNER: [&str; 2] = ["issuer", "conversion-webhook"];
/// In a large cluster, a sample of the nodes says as much as all.
const MAX_ASKED: usize = 60;
/// Long enough for a takeover, and for the user's clock to be a little off.
const STALE_LEASE: SignedDuration = SignedDuration::from_secs(45);

type Findings = Result<Vec<Finding>, CallError>;

struct Workload {
    kind: &'static str,
    name: String,
    ready: i32,
    wanted: i32,
    template: PodTemplateSpec,
}

pub async fn workloads(cluster: &Cluster, has_driver: bool) -> Findings {
    let (system, ours) = (&cluster.system, || {
        ListParams::default().labels("app.kubernetes.io/part-of=keyrail")
    });
    let mut found = Vec::new();
    for it in cluster
        .list(cluster.within::<DaemonSet>(system), ours())
        .await?
    {
        let (name, spec, status) = (
            it.name_any(),
            it.spec.unwrap_or_default(),
            it.status.unwrap_or_default(),
        );
        found.push(Workload {
            kind: "daemonset",
            name,
            ready: status.number_ready,
            wanted: status.desired_number_scheduled,
            template: spec.template,
        });
    }
    for it in cluster
        .list(cluster.within::<Deployment>(system), ours())
        .await?
    {
        let (name, spec, ready) = (
            it.name_any(),
            it.spec.unwrap_or_default(),
            it.status.and_then(|it| it.ready_replicas),
        );
        found.push(Workload {
            kind: "deployment",
            name,
            ready: ready.unwrap_or(0),
            wanted: spec.replicas.unwrap_or(1),
            template: spec.template,
        });
    }
    for it in cluster
        .list(cluster.within::<StatefulSet>(system), ours())
        .await?
    {
        let (name, spec, ready) = (
            it.name_any(),
            it.spec.unwrap_or_default(),
            it.status.and_then(|it| it.ready_replicas),
        );
        found.push(Workload {
            kind: "statefulset",
            name,
            ready: ready.unwrap_or(0),
            wanted: spec.replicas.unwrap_or(1),
            template: spec.template,
        });
    }
    let missing = REQUIRED
        .into_iter()
        .filter(|name| has_driver || REQUIRED_BY_SIGNER.contains(name))
        .filter(|name| found.iter().all(|it| it.name != *name));
    let missing = missing.map(|name| {
        Finding::stuck(
            name,
            format_args!("it is not installed in {system}: check --keyrail-namespace"),
            REINSTALL,
        )
    });
    let mut findings: Vec<_> = missing.collect();
    findings.extend(
        futures::future::join_all(found.iter().map(|workload| judge(cluster, workload))).await,
    );
    Ok(findings)
}

async fn judge(
    cluster: &Cluster,
    Workload {
        kind,
        name,
        ready,
        wanted,
        template,
    }: &Workload,
) -> Finding {
    let image = template
        .spec
        .as_ref()
        .and_then(|spec| spec.containers.first()?.image.as_deref())
        .unwrap_or_default();
    let (summary, system) = (
        format!(
            "{ready}/{wanted} ready, {}",
            image.rsplit('/').next().unwrap_or(image)
        ),
        &cluster.system,
    );
    if ready >= wanted {
        let idle = || {
            Finding::stuck(
                name,
                &summary,
                format_args!("kubectl -n {system} scale {kind}/{name} --replicas=2"),
            )
        };
        return if *ready == 0 {
            idle()
        } else {
            Finding::new(name, State::Ok, &summary)
        };
    }
    let pods = cluster.pods_of(name, None).await.unwrap_or_default();
    let Some(pod) = pods.iter().find(|pod| !is_ready(pod)) else {
        return Finding::stuck(
            name,
            summary,
            format_args!("kubectl -n {system} describe {kind}/{name}"),
        );
    };
    let said = cluster
        .page(pod, "readyz")
        .await
        .map(|said| format!(". {} says: {}", pod.name_any(), said.trim()))
        .unwrap_or_default();
    Finding::stuck(
        name,
        summary + &said,
        format_args!("kubectl -n {system} describe pod {}", pod.name_any()),
    )
}

pub async fn bus(cluster: &Cluster) -> Findings {
    let mut pods = cluster
        .list(
            cluster.within::<Pod>(&cluster.system),
            ListParams::default().labels("keyrail.dev/bus-identity"),
        )
        .await?;
    pods.retain(is_running);
    pods.sort_by_key(|pod| ["csi-node", "workload-api"].map(|it| pod.name_any().starts_with(it)));
    let ask = async |pod: &Pod| {
        cluster
            .page(pod, "metrics")
            .await
            .map(|page| (pod.name_any(), page.contains("keyrail_bus_connected 0")))
    };
    let answers: Vec<_> = stream::iter(pods.iter().take(MAX_ASKED))
        .map(ask)
        .buffered(16)
        .collect()
        .await;
    let cut_off: Vec<_> = answers
        .iter()
        .flatten()
        .filter(|(_, is_cut_off)| *is_cut_off)
        .map(|(name, _)| name.as_str())
        .collect();
    let finding = match (cut_off.first(), answers.iter().flatten().count()) {
        (Some(first), _) => Finding::stuck(
            "bus",
            format_args!("not connected: {}", cut_off.join(", ")),
            format_args!("kubectl -n {} logs {first}", cluster.system),
        ),
        (None, 0) => Finding::new(
            "bus",
            State::Warning,
            format_args!("no Pod could be asked: {PAGE_NEEDS}"),
        ),
        (None, asked) => Finding::new(
            "bus",
            State::Ok,
            format_args!("the {asked} Pods that were asked are connected"),
        ),
    };
    Ok(vec![finding])
}

pub async fn leases(cluster: &Cluster) -> Findings {
    let leases = cluster
        .list(cluster.within(&cluster.system), ListParams::default())
        .await?;
    Ok(leases
        .into_iter()
        .map(|lease| judge_lease(&cluster.system, lease, Timestamp::now()))
        .collect())
}

fn judge_lease(namespace: &str, lease: Lease, now: Timestamp) -> Finding {
    let name = lease.name_any();
    let spec = lease.spec.unwrap_or_default();
    let subject = format!("lease/{name}");
    let fix = format!("kubectl -n {namespace} logs deployment/{name}");
    match (spec.holder_identity, spec.renew_time.map(|time| time.0)) {
        (Some(holder), Some(renewed)) if renewed.duration_until(now) < STALE_LEASE => {
            Finding::new(subject, State::Ok, format_args!("held by {holder}"))
        }
        (Some(holder), Some(renewed)) => Finding::stuck(
            subject,
            format_args!("{holder} last renewed it {}", output::relative(renewed)),
            fix,
        ),
        _ => Finding::stuck(subject, "nobody holds it", fix),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{NOW, at, object};

    #[test]
    fn a_lease_is_well_while_its_holder_renews_it() {
        for (holder, renewed, state) in [
            (Some("a"), -44, State::Ok),
            (Some("a"), 30, State::Ok),
            (Some("a"), -45, State::Stuck),
            (None, 0, State::Stuck),
        ] {
            let spec = json!({"holderIdentity": holder, "renewTime": at(renewed)});
            let lease = object(json!({"metadata": {"name": "issuer"}, "spec": spec}));
            assert_eq!(
                judge_lease("keyrail", lease, NOW).state,
                state,
                "{holder:?} {renewed}"
            );
        }
    }
}
