//! The steps of a projected volume with a `podCertificate` that Keyrail signs.

use k8s_openapi::api::core::v1::Pod;
use keyrail_api::{pod_certificate::CONDITION, secret_class::SecretClass};
use keyrail_volume::ObjectName;
use kube::ResourceExt;

use super::{
    class, files,
    pod::{Case, given_mount},
    steps::{self, Checked},
};
use crate::{
    cluster::Cluster,
    events::Reported,
    output::{Finding, State},
};

pub async fn steps(case: &Case<'_>, volume: &str, class: &ObjectName) -> Vec<Finding> {
    let (cluster, pod) = (case.cluster, case.pod);
    let is_mounted = files::is_mounted(pod);
    let files = match case.events.trouble(volume).filter(|_| is_mounted) {
        Some(event) => Finding::stuck("files", &event.message, case.describe()),
        None => files::mounted(pod),
    };
    if is_mounted && !case.is_thorough {
        return vec![files];
    }
    // A namespace's user may not list the issuers.
    let down = steps::down(cluster, "signer", "issuer")
        .await
        .ok()
        .flatten();
    let obstacle = case.events.obstacle(volume).filter(|_| !is_mounted);
    let class = Finding::or_unknown("class", class_step(cluster, pod, class, obstacle).await);
    let checked = down.into_iter().chain([class]);
    checked
        .map(|step| given_mount(step, is_mounted))
        .chain([files])
        .collect()
}

/// Whether the class can sign for the Pod's namespace.
pub async fn class_step(
    cluster: &Cluster,
    pod: &Pod,
    name: &ObjectName,
    obstacle: Option<&Reported>,
) -> Checked {
    let serves = class::for_pod(cluster, pod, name, obstacle).await?;
    // For a user who may not read classes, the Pod's Events have to do.
    let class = cluster
        .get(cluster.all::<SecretClass>(), name.as_str())
        .await;
    let class = class.ok().flatten().filter(|_| serves.state == State::Ok);
    Ok(class.as_ref().and_then(no_signer).unwrap_or(serves))
}

fn no_signer(class: &SecretClass) -> Option<Finding> {
    let name = class.name_any();
    if class.spec.signer().is_none() {
        let patch = r#"{"spec":{"podCertificates":{"enabled":true}}}"#;
        return Some(Finding::stuck(
            "class",
            format_args!("SecretClass {name} signs no Pod certificates"),
            format_args!("kubectl patch secretclass {name} --type=merge -p '{patch}'"),
        ));
    }
    let mut conditions = class.status.iter().flat_map(|status| &status.conditions);
    let fault = conditions.find(|it| it.kind == CONDITION && it.status != "True")?;
    Some(Finding::stuck(
        "class",
        &fault.message,
        format_args!("kubectl edit secretclass {name}"),
    ))
}
