//! Whether a volume's class can give it what it asks for.

use k8s_openapi::api::core::v1::{Pod, Secret};
use keyrail_api::{
    node::NodeView,
    pod::PodFacts,
    policy::Policy,
    search::{self, Query},
    secret_class::{Backend, K8sSearch, SearchNamespace, SecretClass},
};
use keyrail_kube::CallError;
use keyrail_volume::{
    ObjectName,
    address::Address,
    options::{Format, Options, PasswordSource},
    scope::Scope,
};
use kube::{ResourceExt, api::ListParams};

use super::steps::{Looked, edit};
use crate::{
    cluster::Cluster,
    output::{Finding, State},
};

pub async fn step(cluster: &Cluster, pod: &Pod, facts: &PodFacts, options: &Options) -> Looked {
    let name = &options.class;
    let Some(class) = cluster
        .get(cluster.all::<SecretClass>(), name.as_str())
        .await?
    else {
        return Ok(Finding::stuck(
            "class",
            format_args!("SecretClass {name} does not exist"),
            "kubectl get secretclasses",
        ));
    };
    let edit_class = format!("kubectl edit secretclass {name}");
    let ready = class
        .status
        .iter()
        .flat_map(|status| &status.conditions)
        .find(|condition| condition.kind == "Ready");
    if let Some(unready) = ready.filter(|ready| ready.status != "True") {
        let fix = match &class.spec.backend {
            Backend::AutoTls(it) if unready.reason == "WaitingForCa" => {
                let (namespace, secret) = (&it.ca.secret.namespace, &it.ca.secret.name);
                match (
                    cluster
                        .call(cluster.within::<Secret>(namespace).get_metadata_opt(secret))
                        .await,
                    it.ca.auto_generate,
                ) {
                    (Ok(None), false) => {
                        format!(
                            "kubectl -n {namespace} create secret tls {secret} --cert=CA.crt --key=CA.key"
                        )
                    }
                    (Ok(None), true) => format!("kubectl create namespace {namespace}"),
                    _ => format!("kubectl -n {namespace} edit secret {secret}"),
                }
            }
            _ => edit_class,
        };
        return Ok(Finding::stuck("class", &unready.message, fix));
    }
    if let Some(cause) = against_policy(cluster, &class, facts, options).await? {
        return Ok(Finding::stuck("class", cause, edit_class));
    }
    let fault = match &class.spec.backend {
        Backend::AutoTls(_) if options.output.format == Some(Format::Kerberos) => {
            Some(Finding::stuck(
                "class",
                format_args!(
                    "SecretClass {name} gives certificates, and the volume's format is kerberos"
                ),
                edit(pod),
            ))
        }
        Backend::K8sSearch(search) => unmatched(cluster, search, facts, options).await?,
        _ => None,
    };
    let serves = || {
        Finding::new(
            "class",
            State::Ok,
            format_args!("{name} ({}) can serve it", class.spec.backend.name()),
        )
    };
    Ok(fault
        .or(without_password(cluster, facts, options).await?)
        .unwrap_or_else(serves))
}

async fn against_policy(
    cluster: &Cluster,
    class: &SecretClass,
    pod: &PodFacts,
    options: &Options,
) -> Result<Option<String>, CallError> {
    let policy = match Policy::parse(class.spec.policy.clone().unwrap_or_default()) {
        Ok(policy) => policy,
        Err(fault) => return Ok(Some(fault.to_string())),
    };
    let admitted = policy
        .admit(&options.class, &pod.id.namespace)
        .map_err(|cause| cause.message);
    if let Err(cause) = admitted.and(
        policy
            .extra_names(options, pod)
            .map_err(|fault| fault.to_string()),
    ) {
        return Ok(Some(cause));
    }
    let Some(node) = pod
        .node
        .as_ref()
        .filter(|_| class.spec.policy.is_some() && options.scopes.contains(&Scope::Node))
    else {
        return Ok(None);
    };
    let ips = cluster
        .get(cluster.all::<NodeView>(), node.as_str())
        .await?
        .map(|node| node.ips())
        .unwrap_or_default();
    let outside = ips.into_iter().find(|ip| !policy.allows(&Address::Ip(*ip)));
    Ok(outside.map(|ip| {
        format!(
            "the node's address {ip} is outside policy.ipRanges of SecretClass {}",
            class.name_any()
        )
    }))
}

async fn unmatched(
    cluster: &Cluster,
    search: &K8sSearch,
    pod: &PodFacts,
    options: &Options,
) -> Result<Option<Finding>, CallError> {
    let namespace = match &search.search_namespace {
        SearchNamespace::Name(name) => ObjectName::typed(name).unwrap_or(pod.id.namespace.clone()),
        SearchNamespace::Pod {} => pod.id.namespace.clone(),
    };
    // Without its listeners' labels, this finds too much rather than too little.
    let mut query = Query::new(&namespace, &pod.id.name, options, &[]);
    if let Some(node) = &pod.node {
        query.pin_to(node);
    }
    let of_class = ListParams::default().labels(&format!("{}={}", search::CLASS, options.class));
    let secrets = cluster
        .call(
            cluster
                .within::<Secret>(namespace.as_str())
                .list_metadata(&of_class),
        )
        .await?;
    let fits = |secret: &kube::api::ObjectMeta| {
        query.matches(secret)
            && (!query.is_node_scoped || search::label(secret, search::NODE).is_some())
    };
    let labels = query
        .selector()
        .split(',')
        .map(|term| {
            if term.contains('=') {
                term.to_owned()
            } else {
                format!("{term}=NODE")
            }
        })
        .collect::<Vec<_>>();
    let fix = format!(
        "kubectl -n {namespace} label secret SECRET {}",
        labels.join(" ")
    );
    Ok((!secrets.iter().any(|secret| fits(&secret.metadata)))
        .then(|| Finding::stuck("class", query.no_match(), fix)))
}

async fn without_password(
    cluster: &Cluster,
    pod: &PodFacts,
    options: &Options,
) -> Result<Option<Finding>, CallError> {
    let (PasswordSource::Secret { name, key }, Some(Format::TlsPkcs12)) =
        (&options.output.password, options.output.format)
    else {
        return Ok(None);
    };
    let namespace = pod.id.namespace.as_str();
    let secret = cluster
        .get(cluster.within::<Secret>(namespace), name.as_str())
        .await?;
    let fix = format!(
        "kubectl -n {namespace} create secret generic {name} --from-literal={key}=PASSWORD"
    );
    let has_key = secret
        .and_then(|secret| secret.data)
        .is_some_and(|data| data.contains_key(key));
    Ok((!has_key).then(|| {
        Finding::stuck(
            "class",
            format_args!("the password Secret {name} is missing, or lacks the key {key}"),
            fix,
        )
    }))
}
