//! Whether trust-distributor keeps its ConfigMaps and `caBundle`s current.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::Event;
use keyrail_api::cluster_trust_store::ClusterTrustStore;
use keyrail_kube::CallError;
use kube::{ResourceExt, api::ListParams};

use super::{newest_events, sum_of};
use crate::{
    cluster::{Cluster, is_running},
    output::{self, Finding, State, counted, quoted},
};

const LONGEST_MESSAGE: usize = 800;

pub async fn check(cluster: &Cluster) -> Result<Vec<Finding>, CallError> {
    let stores = match cluster.list(cluster.all(), ListParams::default()).await {
        // The component is optional.
        Err(error) if error.is_not_found() => return Ok(Vec::new()),
        stores => stores?,
    };
    let mut findings = Vec::from_iter(stores.iter().map(judge_store));
    findings.extend(bundles(cluster).await?);
    Ok(findings)
}

fn judge_store(store: &ClusterTrustStore) -> Finding {
    let subject = format!("clustertruststore/{}", store.name_any());
    let mut conditions = store.status.iter().flat_map(|it| &it.conditions);
    match conditions.find(|it| it.kind == "Ready") {
        Some(ready) if ready.status == "True" => Finding::new(subject, State::Ok, &ready.message),
        Some(ready) => Finding::stuck(
            &subject,
            &ready.message,
            format_args!("kubectl describe {subject}"),
        ),
        None => Finding::new(
            subject,
            State::Warning,
            "trust-distributor has not looked at it yet",
        ),
    }
}

/// The metrics say which are not current now. The Events say why, and outlive their cause.
async fn bundles(cluster: &Cluster) -> Result<Vec<Finding>, CallError> {
    let (mut count, mut metrics) = (0, String::new());
    let pods = cluster.pods_of("trust-distributor", None).await?;
    for pod in pods.iter().filter(|it| is_running(it)) {
        let Ok(page) = cluster.page(pod, "metrics").await else {
            let detail = format_args!("{} cannot be asked about them", pod.name_any());
            return Ok(vec![Finding::new("caBundles", State::Warning, detail)]);
        };
        let of_stores = r#"trust_not_current{kind="ClusterTrustStore""#;
        count += sum_of(&page, "trust_not_current") - sum_of(&page, of_stores);
        metrics += &page;
    }
    if count == 0 {
        return Ok(Vec::new());
    }
    let events = newest_events(cluster, "source=keyrail-trust-distributor,type=Warning").await?;
    let mut seen = HashSet::new();
    let name = |event: &Event| {
        let object = event.involved_object.clone();
        let (kind, name) = (object.kind?, object.name?);
        let series = format!(r#"ca_bundle_not_current{{kind="{kind}",name="{name}"}}"#);
        let subject = format!("{}/{name}", kind.to_lowercase());
        let detail = output::cut(event.message.as_ref()?, LONGEST_MESSAGE);
        let is_new = sum_of(&metrics, &series) > 0 && seen.insert(subject.clone());
        is_new.then(|| {
            Finding::stuck(
                &subject,
                detail,
                format_args!("kubectl describe {}", quoted(&subject)),
            )
        })
    };
    let mut findings = Vec::from_iter(events.iter().filter_map(name).take(count));
    if findings.len() < count {
        let detail = format!(
            "{} not kept current",
            counted(count - findings.len(), "further caBundle")
        );
        let fix = format_args!(
            "kubectl -n {} logs deployment/trust-distributor",
            cluster.system
        );
        findings.push(Finding::stuck("caBundles", detail, fix));
    }
    Ok(findings)
}
