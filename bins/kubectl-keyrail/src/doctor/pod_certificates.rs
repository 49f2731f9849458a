//! The running Pods whose `podCertificate` is not being renewed. The kubelet keeps those, so no
//! driver knows of them.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::Pod;
use keyrail_kube::CallError;
use keyrail_volume::{Effect, ObjectName, Reason};

use super::newest_events;
use crate::{
    cluster::{Cluster, is_running},
    events::Events,
    explain::signer_troubles,
    output::Finding,
};

/// Of the Pods that were last warned.
const MOST_LOOKED_AT: usize = 50;

pub async fn troubles(cluster: &Cluster) -> Result<Vec<Finding>, CallError> {
    let cluster = &cluster.snapshot();
    let events = newest_events(
        cluster,
        "source=keyrail-issuer,involvedObject.kind=Pod,type=Warning",
    )
    .await?;
    let mut seen = HashSet::new();
    let warned = events.into_iter().filter_map(|event| {
        let reason = Reason::named(event.reason.as_ref()?)?;
        let name = ObjectName::typed(event.involved_object.name.as_ref()?).ok()?;
        let pod = (event.metadata.namespace?, name);
        (reason.effect() == Effect::Trouble && seen.insert(pod.clone())).then_some(pod)
    });
    let mut findings = Vec::new();
    for (namespace, name) in warned.take(MOST_LOOKED_AT) {
        let pod = cluster
            .get(cluster.within::<Pod>(&namespace), name.as_str())
            .await?;
        let Some(pod) = pod.filter(is_running) else {
            continue;
        };
        let fix = format!("kubectl keyrail explain -n {namespace} {name}");
        let troubles = signer_troubles(&pod, &Events::of(cluster, &namespace).await?);
        let stuck = |it| Finding::stuck(format_args!("pod/{namespace}/{name}"), it, &fix);
        findings.extend(troubles.into_iter().map(stuck));
    }
    Ok(findings)
}
