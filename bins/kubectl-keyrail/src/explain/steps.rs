//! The steps of a volume's path that need only a look or two.

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, PersistentVolumeClaim, Pod, Secret},
    storage::v1::StorageClass,
};
use keyrail_api::{
    gate::{self, Kind, Need, references::References},
    listeners::{POD_LISTENERS_PREFIX, PodListeners},
    pod::{PodFacts, PodVolume},
};
use keyrail_kube::CallError;
use keyrail_volume::{DRIVER, options::Options};
use kube::{CustomResourceExt, ResourceExt, core::PartialObjectMeta};

use crate::{
    cluster::{Cluster, condition, is_ready},
    output::{Finding, State},
};

pub type Looked = Result<Finding, CallError>;

/// A Pod's volumes cannot be changed, so it is its owner that is edited.
pub fn edit(pod: &Pod) -> String {
    let (namespace, name) = (pod.namespace().unwrap_or_default(), pod.name_any());
    match pod
        .owner_references()
        .iter()
        .find(|owner| owner.controller == Some(true))
    {
        Some(owner) if owner.kind == "ReplicaSet" => {
            format!(
                "kubectl -n {namespace} edit deployment/{}",
                owner
                    .name
                    .rsplit_once('-')
                    .map_or(&*owner.name, |(stem, _)| stem)
            )
        }
        Some(owner) => format!(
            "kubectl -n {namespace} edit {}/{}",
            owner.kind.to_lowercase(),
            owner.name
        ),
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

pub async fn gate(cluster: &Cluster, pod: &Pod) -> Looked {
    let Some(spec) = pod.spec.as_ref().filter(|spec| {
        spec.scheduling_gates
            .iter()
            .flatten()
            .any(|it| it.name == gate::SCHEDULING_GATE)
    }) else {
        return Ok(Finding::new("gate", State::Ok, "not held"));
    };
    let namespace = pod.namespace().unwrap_or_default();
    let references = References::of(spec);
    // A Secret may be one that the Pod's own provider volume will sync, which the gate's message takes into account.
    let said = condition(pod, gate::POD_CONDITION).unwrap_or_default().1;
    let counts = |need: &&Need| {
        references.providers.is_empty()
            || need.kind != Kind::Secret
            || said.contains(&format!("{namespace}/{} ", need.name))
    };
    for need in references.needs.iter().filter(counts) {
        // For a user who may not read Secrets, that message is the answer too.
        if let Ok(Some(fault)) = unmet(cluster, &namespace, need).await {
            return Ok(fault);
        }
    }
    // What is left is a class, which has its own step, or a CreationGate's need, which only the gate knows.
    let held = || Finding::new("gate", State::Waiting, format_args!("held: {said}"));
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
    let (name, keys, create): (_, Option<Vec<String>>, _) = match need.kind {
        Kind::Secret => {
            let secret = cluster
                .get(cluster.within::<Secret>(namespace), &need.name)
                .await?;
            (
                "secret",
                secret.map(|it| it.data.unwrap_or_default().into_keys().collect()),
                "secret generic",
            )
        }
        Kind::ConfigMap => {
            let map = cluster
                .get(cluster.within::<ConfigMap>(namespace), &need.name)
                .await?;
            let keys = |it: ConfigMap| {
                it.data
                    .unwrap_or_default()
                    .into_keys()
                    .chain(it.binary_data.unwrap_or_default().into_keys())
            };
            ("configmap", map.map(|it| keys(it).collect()), "configmap")
        }
        _ => return Ok(None),
    };
    let (what, key) = (
        format!("{} {}, for {},", need.kind, need.name, need.needed_by),
        need.key.as_deref(),
    );
    Ok(match keys {
        None => {
            let fix = format!(
                "kubectl -n {namespace} create {create} {} --from-literal={}=VALUE",
                need.name,
                key.unwrap_or("KEY")
            );
            Some(Finding::stuck(
                "gate",
                format_args!("{what} does not exist"),
                fix,
            ))
        }
        Some(keys) => key
            .filter(|key| !keys.iter().any(|it| it == key))
            .map(|key| {
                Finding::stuck(
                    "gate",
                    format_args!("{what} lacks the key {key}"),
                    format_args!("kubectl -n {namespace} edit {name} {}", need.name),
                )
            }),
    })
}

pub async fn claim(cluster: &Cluster, object: &Pod, pod: &PodFacts, volume: &PodVolume) -> Looked {
    let Some(name) = pod.claims.get(&volume.name) else {
        return Ok(Finding::new(
            "claim",
            State::Ok,
            "an inline volume has none",
        ));
    };
    let namespace = pod.id.namespace.as_str();
    let Some(claim) = cluster
        .get(cluster.within::<PersistentVolumeClaim>(namespace), name)
        .await?
    else {
        let fix = format!("kubectl -n {namespace} describe resourcequota");
        return Ok(Finding::stuck(
            "claim",
            format_args!("Kubernetes has not made the claim {name}: a quota may forbid it"),
            fix,
        ));
    };
    let spec = claim.spec.clone().unwrap_or_default();
    if claim
        .owner_references()
        .iter()
        .all(|owner| owner.uid != pod.id.uid.as_str())
    {
        // Kubernetes removes a predecessor's claim by itself. Any other may hold someone's data.
        return Ok(
            match claim
                .owner_references()
                .iter()
                .any(|owner| owner.kind == "Pod" && owner.name == pod.id.name.as_str())
            {
                true => Finding::new(
                    "claim",
                    State::Waiting,
                    format_args!("the claim {name} of the Pod before is still going"),
                ),
                false => Finding::stuck(
                    "claim",
                    format_args!("another claim has the name {name}: rename the volume"),
                    edit(object),
                ),
            },
        );
    }
    let storage = spec.storage_class_name.unwrap_or_default();
    let class = if storage.is_empty() {
        None
    } else {
        cluster.get(cluster.all::<StorageClass>(), &storage).await?
    };
    match (class, spec.volume_name.filter(|bound| !bound.is_empty())) {
        (Some(class), _) if class.provisioner != DRIVER => {
            let cause = format_args!(
                "its StorageClass {storage} is another driver's, which gives it no secret: name {DRIVER}"
            );
            return Ok(Finding::stuck("claim", cause, edit(object)));
        }
        (_, Some(bound)) => {
            return Ok(Finding::new(
                "claim",
                State::Ok,
                format_args!("{name} is bound to {bound}"),
            ));
        }
        (None, None) => {
            return Ok(Finding::stuck(
                "claim",
                format_args!("its StorageClass {storage:?} does not exist: name {DRIVER}"),
                "kubectl get storageclasses",
            ));
        }
        (Some(_), None) => {}
    }
    let unbound = || {
        Finding::new(
            "claim",
            State::Waiting,
            format_args!("{name} is not bound yet"),
        )
    };
    Ok(down(cluster, "claim", "provisioner")
        .await?
        .unwrap_or_else(unbound))
}

pub async fn bus(cluster: &Cluster, options: &Options) -> Looked {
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
        options
            .listener_volumes()
            .next()
            .map(|_| "listener-resolver"),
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

pub async fn listener(cluster: &Cluster, pod: &PodFacts, options: &Options) -> Looked {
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

pub fn files(pod: &Pod) -> Finding {
    let has_started = pod.status.as_ref().is_some_and(|status| {
        status
            .phase
            .as_deref()
            .is_some_and(|phase| phase != "Pending")
    });
    if has_started
        || condition(pod, "PodReadyToStartContainers").is_some_and(|(is_true, _)| is_true)
    {
        return Finding::new("files", State::Ok, "mounted");
    }
    Finding::new(
        "files",
        State::Waiting,
        "not all of the Pod's volumes are mounted. After a failure, the kubelet tries again within 2m",
    )
}
