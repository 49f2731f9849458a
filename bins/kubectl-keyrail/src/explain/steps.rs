//! The steps of a volume's path that take only a request or two.

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Pod, Secret},
};
use keyrail_api::{
    gate::{self, Kind, Need, references::References},
    listeners::{POD_LISTENERS_PREFIX, PodListeners},
    pod::PodFacts,
};
use keyrail_kube::CallError;
use keyrail_volume::options::Options;
use kube::{CustomResourceExt, ResourceExt, core::PartialObjectMeta};

use crate::{
    cluster::{Cluster, condition, is_ready},
    output::{Finding, State, quoted},
    volumes::is_held,
    workload::{controller, deployment_of},
};

pub type Checked = Result<Finding, CallError>;

/// A Pod's volumes cannot be changed, so it is its owner that is edited.
pub fn edit(pod: &Pod) -> String {
    let (namespace, name) = (pod.namespace().unwrap_or_default(), pod.name_any());
    let owner = match deployment_of(pod) {
        Some(deployment) => Some(format!("deployment/{deployment}")),
        None => {
            controller(&pod.metadata).map(|it| format!("{}/{}", it.kind.to_lowercase(), it.name))
        }
    };
    match owner {
        Some(owner) => format!("kubectl -n {namespace} edit {}", quoted(&owner)),
        None => format!(
            "kubectl -n {namespace} get pod {name} -o yaml >pod.yaml && $EDITOR pod.yaml && kubectl replace --force -f pod.yaml"
        ),
    }
}

/// The fault, if no Pod of one of Keyrail's components is ready.
pub async fn down(
    cluster: &Cluster,
    step: &str,
    component: &str,
) -> Result<Option<Finding>, CallError> {
    let (pods, system) = (cluster.pods_of(component, None).await?, &cluster.system);
    if pods.iter().any(is_ready) {
        return Ok(None);
    }
    let kind = if component == "nats" {
        "statefulset"
    } else {
        "deployment"
    };
    Ok(Some(
        match pods
            .iter()
            .find(|pod| pod.metadata.deletion_timestamp.is_none())
        {
            Some(pod) => Finding::stuck(
                step,
                format_args!("no {component} is ready"),
                format_args!("kubectl -n {system} logs {}", pod.name_any()),
            ),
            None => Finding::stuck(
                step,
                format_args!("no {component} runs"),
                format_args!("kubectl -n {system} scale {kind}/{component} --replicas=2"),
            ),
        },
    ))
}

pub async fn gate(cluster: &Cluster, pod: &Pod) -> Checked {
    if let Some(wait) = super::sync::awaited(cluster, pod).await {
        return Ok(wait);
    }
    let Some(spec) = pod.spec.as_ref().filter(|_| is_held(pod)) else {
        return Ok(Finding::new("gate", State::Ok, "not held"));
    };
    let namespace = pod.namespace().unwrap_or_default();
    let references = References::of(spec);
    // A Secret may be one that the Pod's own provider volume will sync, which the gate's message
    // takes into account.
    let said = condition(pod, gate::POD_CONDITION).unwrap_or_default().1;
    let counts = |need: &&Need| {
        references.providers.is_empty()
            || need.kind != Kind::Secret
            || said.contains(&format!("{namespace}/{} ", need.name))
    };
    for need in references.needs.iter().filter(counts) {
        // For a user who may not read Secrets, the gate's message has to do.
        if let Ok(Some(fault)) = unmet(cluster, &namespace, need).await {
            return Ok(fault);
        }
    }
    // What is left is a class, which has its own step, or a CreationGate's need, which only the
    // gate knows.
    let held = || match said {
        "" => Finding::new(
            "gate",
            State::Waiting,
            "held: the gate has not said why yet",
        ),
        said => Finding::new("gate", State::Waiting, format_args!("held: {said}")),
    };
    Ok(down(cluster, "gate", "cluster-gate")
        .await
        .ok()
        .flatten()
        .unwrap_or_else(held))
}

async fn unmet(
    cluster: &Cluster,
    namespace: &str,
    need: &Need,
) -> Result<Option<Finding>, CallError> {
    let keys: Option<Vec<String>> = match need.kind {
        Kind::Secret => {
            let secret = cluster
                .get(cluster.within::<Secret>(namespace), &need.name)
                .await?;
            secret.map(|it| it.data.unwrap_or_default().into_keys().collect())
        }
        Kind::ConfigMap => {
            let map = cluster
                .get(cluster.within::<ConfigMap>(namespace), &need.name)
                .await?;
            let keys = |it: ConfigMap| {
                it.data.unwrap_or_default().into_keys().chain(
                    it.binary_data
                        .into_iter()
                        .flatten()
                        .map(|(key, _)| gate::binary_key(&key)),
                )
            };
            map.map(|it| keys(it).collect())
        }
        _ => return Ok(None),
    };
    Ok(judge_need(namespace, need, keys.as_deref()))
}

/// `keys` are those of the needed Secret or ConfigMap, if it exists.
fn judge_need(namespace: &str, need: &Need, keys: Option<&[String]>) -> Option<Finding> {
    let (resource, create) = match need.kind {
        Kind::Secret => ("secret", "secret generic"),
        _ => ("configmap", "configmap"),
    };
    let name = quoted(&need.name);
    let what = format!("{} {}, for {},", need.kind, need.name, need.needed_by);
    let Some(keys) = keys else {
        let key = quoted(need.key.as_deref().unwrap_or("KEY"));
        let fix =
            format!("kubectl -n {namespace} create {create} {name} --from-literal={key}=VALUE");
        return Some(Finding::stuck(
            "gate",
            format_args!("{what} does not exist"),
            fix,
        ));
    };
    let key = need.missing_key(|key| keys.iter().any(|it| it == key))?;
    let fix = format!("kubectl -n {namespace} edit {resource} {name}");
    Some(Finding::stuck(
        "gate",
        format_args!("{what} lacks the key {key}"),
        fix,
    ))
}

pub async fn bus(cluster: &Cluster, options: &Options) -> Checked {
    servers(cluster, options.listener_volumes().next().is_some()).await
}

pub async fn servers(cluster: &Cluster, needs_resolver: bool) -> Checked {
    let issuer = cluster
        .get(cluster.within::<Deployment>(&cluster.system), "issuer")
        .await?;
    let containers = issuer
        .into_iter()
        .filter_map(|it| it.spec?.template.spec)
        .flat_map(|spec| spec.containers);
    let has_own_nats = !containers
        .flat_map(|it| it.env.unwrap_or_default())
        .any(|variable| variable.name == "KEYRAIL_BUS_URL");
    let needed = [
        has_own_nats.then_some("nats"),
        Some("issuer"),
        needs_resolver.then_some("listener-resolver"),
    ];
    for component in needed.into_iter().flatten() {
        if let Some(fault) = down(cluster, "bus", component).await? {
            return Ok(fault);
        }
    }
    Ok(Finding::new(
        "bus",
        State::Ok,
        "the servers that it needs are ready",
    ))
}

pub async fn listener(cluster: &Cluster, pod: &PodFacts, options: &Options) -> Checked {
    if options.listener_volumes().next().is_none() {
        return Ok(Finding::new("listener", State::Ok, "no listener scope"));
    }
    if pod.node.is_none() {
        return Ok(Finding::new(
            "listener",
            State::Waiting,
            "addresses come once the Pod is on a node",
        ));
    }
    let (namespace, name) = (
        pod.id.namespace.as_str(),
        format!("{POD_LISTENERS_PREFIX}{}", pod.id.uid),
    );
    let Some(listeners) = cluster
        .get(cluster.within::<PodListeners>(namespace), &name)
        .await?
    else {
        type Crd = k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
        let has_crd = !matches!(
            cluster
                .get(
                    cluster.all::<PartialObjectMeta<Crd>>(),
                    PodListeners::crd_name()
                )
                .await,
            Ok(None)
        );
        let cause = if has_crd {
            format!("listener-operator has not written PodListeners {name}")
        } else {
            "listener-operator is not installed".to_owned()
        };
        return Ok(Finding::stuck(
            "listener",
            cause,
            "kubectl get pods -A -l app.kubernetes.io/name=listener-operator",
        ));
    };
    let has_addresses = |volume: &str| {
        listeners
            .spec
            .listeners
            .get(volume)
            .is_some_and(|it| it.ingress_addresses.is_some())
    };
    Ok(
        match options
            .listener_volumes()
            .find(|volume| !has_addresses(volume.as_str()))
        {
            Some(volume) => {
                let fix =
                    format!("kubectl -n {namespace} describe listeners.listeners.stackable.tech");
                Finding::stuck(
                    "listener",
                    format_args!("PodListeners {name} has no addresses for {volume}"),
                    fix,
                )
            }
            None => Finding::new("listener", State::Ok, "its addresses are there"),
        },
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::object;

    #[test]
    fn the_owner_of_a_pod_is_what_gets_edited() {
        for (kind, owner, target) in [
            ("ReplicaSet", "web-5d9c", "deployment/web"),
            ("ReplicaSet", "web-alone", "replicaset/web-alone"),
            ("StatefulSet", "db-main", "statefulset/db-main"),
            ("Job", "a;id", "'job/a;id'"),
        ] {
            let owner = json!({"apiVersion": "apps/v1", "kind": kind, "name": owner, "uid": "1", "controller": true});
            let pod = object(
                json!({"metadata": {"namespace": "shop", "name": "a", "labels": {"pod-template-hash": "5d9c"}, "ownerReferences": [owner]}}),
            );
            assert_eq!(edit(&pod), format!("kubectl -n shop edit {target}"));
        }
        let bare = object(json!({"metadata": {"namespace": "shop", "name": "a"}}));
        assert!(edit(&bare).contains("kubectl replace --force"));
    }

    #[test]
    fn a_need_is_unmet_without_its_object_or_its_key() {
        let user = ["user".to_owned()];
        for (kind, key, keys, fix) in [
            (
                Kind::Secret,
                None,
                None,
                Some("create secret generic login --from-literal=KEY=VALUE"),
            ),
            (
                Kind::ConfigMap,
                Some("url"),
                None,
                Some("create configmap login --from-literal=url=VALUE"),
            ),
            (
                Kind::Secret,
                Some("password"),
                Some(&user[..]),
                Some("edit secret login"),
            ),
            (Kind::Secret, Some("user"), Some(&user[..]), None),
            (Kind::Secret, None, Some(&[][..]), None),
        ] {
            let key = key.map(str::to_owned);
            let need = Need {
                key,
                ..Need::new(kind, "login", "envFrom")
            };
            let found = judge_need("shop", &need, keys).and_then(|finding| finding.fix);
            assert_eq!(found, fix.map(|fix| format!("kubectl -n shop {fix}")));
        }
    }
}
