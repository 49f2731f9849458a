//! The Listeners behind a volume's listener scopes. Only k8sSearch needs them, and seldom, so they
//! are fetched.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use keyrail_api::{
    listeners::{
        self as api, CLASS_ANNOTATION as CLASS, ListenerClass, NAME_ANNOTATION as NAME, ServiceType,
    },
    pod::PodFacts,
    search::Listener,
};
use keyrail_kube::{CallError, call};
use keyrail_volume::{Notice, ObjectName, Reason, options::Options};
use kube::{Api, Client, ResourceExt};

use crate::rate_limit::Meter;

pub async fn describe(
    client: &Client,
    pod: &PodFacts,
    options: &Options,
    meter: &Meter<'_>,
) -> Result<Vec<Listener>, Notice> {
    let claims: Vec<_> = options
        .listener_volumes()
        .filter_map(|volume| pod.claims.get(volume))
        .collect();
    let mut listeners = Vec::new();
    if !claims.is_empty() {
        let _permit = meter.charge_reads(claims.len(), 0).await?;
        for claim in claims {
            listeners.push(behind(client, pod.id.namespace.as_str(), claim).await?);
        }
    }
    Ok(listeners)
}

async fn behind(client: &Client, namespace: &str, claim: &str) -> Result<Listener, Notice> {
    let waiting = |cause: String| {
        Notice::new(
            Reason::WaitingForListener,
            format_args!("waiting for the listener of claim {claim}: {cause}"),
        )
    };
    let unread = |error: CallError| waiting(error.to_string());
    let checked = |name: &str| {
        name.parse::<ObjectName>()
            .map_err(|fix| waiting(format!("{name:?} is no name: {fix}")))
    };
    let claims = Api::<PersistentVolumeClaim>::namespaced(client.clone(), namespace);
    let found = call(claims.get_metadata(checked(claim)?.as_str()))
        .await
        .map_err(unread)?;
    let (name, mut class) = (
        found.annotations().get(NAME),
        found.annotations().get(CLASS).cloned(),
    );
    if let (Some(name), None) = (name, &class) {
        let listeners = Api::<api::Listener>::namespaced(client.clone(), namespace);
        class = call(listeners.get(checked(name)?.as_str()))
            .await
            .map_err(unread)?
            .spec
            .class_name;
    }
    let class =
        checked(&class.ok_or_else(|| {
            waiting(format!("it has no ListenerClass: annotate it with {CLASS}"))
        })?)?;
    let class = call(Api::<ListenerClass>::all(client.clone()).get(class.as_str()))
        .await
        .map_err(unread)?;
    Ok(Listener {
        name: name.map_or(claim, String::as_str).to_owned(),
        is_node_port: class.spec.service_type == ServiceType::NodePort,
    })
}
