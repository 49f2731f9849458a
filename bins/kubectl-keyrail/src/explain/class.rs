//! Whether a volume's class can give it what it asks for.

mod catalog;

use k8s_openapi::api::core::v1::{Pod, Secret};
use keyrail_api::{
    class_catalog::ClassSummary,
    condition::Condition,
    node::NodeView,
    pod::PodFacts,
    search::{self, Query},
    secret_class::{Backend, SearchNamespace, SecretClass},
};
use keyrail_issuance::AsWorkload;
use keyrail_kube::CallError;
use keyrail_volume::{
    ObjectName, Reason,
    address::Address,
    options::{Format, Options, PasswordSource},
    scope::Scope,
};
use kube::{ResourceExt, api::ListParams, core::PartialObjectMeta};

use super::steps::{Checked, edit};
use crate::{
    cluster::{Cluster, RESTORE_CA, is_forbidden},
    events::Reported,
    output::{Finding, State, quoted},
    policy::ClassPolicy,
};

/// `obstacle` is what the volume's Events last said.
pub async fn step(
    cluster: &Cluster,
    pod: &Pod,
    facts: &PodFacts,
    options: &Options,
    obstacle: Option<&Reported>,
) -> Checked {
    let (name, namespace) = (&options.class, &facts.id.namespace);
    let (summary, searched) = match cluster
        .get(cluster.all::<SecretClass>(), name.as_str())
        .await
    {
        Ok(None) => return Ok(absent(name, "kubectl get secretclasses")),
        Ok(Some(class)) => {
            if let Some(fault) = unusable(cluster, &class, Some(namespace)).await? {
                return Ok(fault);
            }
            if let Some(cause) = against_policy(cluster, &class, facts, options).await? {
                return Ok(Finding::stuck("class", cause, edit_class(&class)));
            }
            (
                ClassSummary::from(&class),
                search_namespace(&class, namespace),
            )
        }
        Err(error) if is_forbidden(&error) => {
            let said = catalog::Said::of(pod, name, obstacle);
            match catalog::look_up(cluster, name, namespace.as_str(), &said).await? {
                Ok(summary) => {
                    let searched = summary.searches_pod_namespace.then(|| namespace.clone());
                    (summary, searched)
                }
                Err(fault) => return Ok(fault),
            }
        }
        Err(error) => return Err(error),
    };
    if summary.backend == "autoTls" && options.output.format == Some(Format::Kerberos) {
        let cause =
            format!("SecretClass {name} gives certificates, and the volume's format is kerberos");
        return Ok(Finding::stuck("class", cause, edit(pod)));
    }
    let unmatched = match searched {
        Some(namespace) => unmatched(cluster, &namespace, facts, options).await,
        None => Ok(None),
    };
    for checked in [unmatched, without_password(cluster, facts, options).await] {
        match checked {
            Ok(Some(fault)) => return Ok(fault),
            // For a user who may not read Secrets, the Pod's Events have to do.
            Err(error) if !is_forbidden(&error) => return Err(error),
            _ => {}
        }
    }
    let backend = summary.backend;
    Ok(Finding::new(
        "class",
        State::Ok,
        format_args!("{name} ({backend}) can serve it"),
    ))
}

/// Whether a class can serve `namespace`, or with `None`, any at all.
pub async fn alone(cluster: &Cluster, name: &ObjectName, namespace: Option<&str>) -> Checked {
    state(cluster, name, namespace, &catalog::Said::Nothing).await
}

/// Like [`alone`], for a Pod's namespace. `obstacle` is what the volume's Events last said.
pub async fn for_pod(
    cluster: &Cluster,
    pod: &Pod,
    name: &ObjectName,
    obstacle: Option<&Reported>,
) -> Checked {
    let said = catalog::Said::of(pod, name, obstacle);
    state(cluster, name, pod.namespace().as_deref(), &said).await
}

async fn state(
    cluster: &Cluster,
    name: &ObjectName,
    namespace: Option<&str>,
    said: &catalog::Said<'_>,
) -> Checked {
    let summary = match (
        cluster
            .get(cluster.all::<SecretClass>(), name.as_str())
            .await,
        namespace,
    ) {
        (Ok(None), _) => Err(absent(name, "kubectl get secretclasses")),
        (Ok(Some(class)), _) => {
            let namespace = namespace.and_then(|it| it.parse().ok());
            let fault = unusable(cluster, &class, namespace.as_ref()).await?;
            fault.map_or_else(|| Ok(ClassSummary::from(&class)), Err)
        }
        (Err(error), Some(namespace)) if is_forbidden(&error) => {
            catalog::look_up(cluster, name, namespace, said).await?
        }
        (Err(error), _) => return Err(error),
    };
    let serves = |it: ClassSummary| {
        Finding::new(
            "class",
            State::Ok,
            format_args!("its backend {} can serve", it.backend),
        )
    };
    Ok(summary.map_or_else(|fault| fault, serves))
}

fn absent(name: &ObjectName, fix: &str) -> Finding {
    Finding::stuck(
        "class",
        format_args!("SecretClass {name} does not exist"),
        fix,
    )
}

fn edit_class(class: &SecretClass) -> String {
    format!("kubectl edit secretclass {}", class.name_any())
}

/// The fault, if the class refuses the namespace or is not ready. The issuer checks in that order.
async fn unusable(
    cluster: &Cluster,
    class: &SecretClass,
    namespace: Option<&ObjectName>,
) -> Result<Option<Finding>, CallError> {
    if let (Ok(policy), Some(namespace)) = (ClassPolicy::of(class), namespace)
        && let Some(refusal) = policy.refusal(cluster, namespace).await?
    {
        let (cause, fix) = (
            refusal.notice(&policy.name),
            refusal.addition.command(&policy.name),
        );
        return Ok(Some(Finding::stuck("class", cause, fix)));
    }
    let mut conditions = class.status.iter().flat_map(|status| &status.conditions);
    let Some(unready) = conditions.find(|it| it.kind == "Ready" && it.status != "True") else {
        return Ok(None);
    };
    let is_ca_missing = match &class.spec.backend {
        Backend::AutoTls(it) if unready.has_reason(Reason::WaitingForCa) => {
            let secrets = cluster.within::<PartialObjectMeta<Secret>>(&it.ca.secret.namespace);
            matches!(cluster.get(secrets, &it.ca.secret.name).await, Ok(None))
        }
        _ => false,
    };
    let fix = fix_for_unready(&class.spec.backend, unready, is_ca_missing);
    Ok(Some(Finding::stuck(
        "class",
        &unready.message,
        fix.unwrap_or_else(|| edit_class(class)),
    )))
}

/// Where a k8sSearch class looks for the Secrets of a Pod in `own`.
fn search_namespace(class: &SecretClass, own: &ObjectName) -> Option<ObjectName> {
    match &class.spec.backend {
        Backend::K8sSearch(search) => match &search.search_namespace {
            SearchNamespace::Name(name) => ObjectName::typed(name).ok(),
            SearchNamespace::Pod {} => Some(own.clone()),
        },
        _ => None,
    }
}

/// The command that makes an unready class ready, if there is a better one than to edit the class.
fn fix_for_unready(backend: &Backend, unready: &Condition, is_ca_missing: bool) -> Option<String> {
    match backend {
        Backend::AutoTls(it) if unready.has_reason(Reason::WaitingForCa) => {
            let (namespace, secret) = (&it.ca.secret.namespace, &it.ca.secret.name);
            let is_ours = it.ca.auto_generate || it.ca.vault.is_some();
            Some(match (is_ca_missing, is_ours) {
                (true, false) => format!(
                    "kubectl -n {namespace} create secret tls {secret} --cert=CA.crt --key=CA.key"
                ),
                (true, true) => format!("kubectl create namespace {namespace}"),
                (false, _) => format!("kubectl -n {namespace} edit secret {secret}"),
            })
        }
        _ => unready
            .has_reason(Reason::CaLost)
            .then(|| RESTORE_CA.to_owned()),
    }
}

async fn against_policy(
    cluster: &Cluster,
    class: &SecretClass,
    pod: &PodFacts,
    options: &Options,
) -> Result<Option<String>, CallError> {
    let policy = match ClassPolicy::of(class) {
        Ok(policy) => policy,
        Err(fault) => return Ok(Some(fault.to_string())),
    };
    let labels = policy.labels(cluster, &pod.id.namespace).await?;
    let rules = policy.rules(labels.as_ref());
    if let Err(denial) = keyrail_issuance::screen(&pod.as_workload(), &options.into(), &rules) {
        return Ok(Some(denial.to_string()));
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
    let outside = ips
        .into_iter()
        .find(|ip| !rules.policy.allows(&Address::Ip(*ip)));
    Ok(outside.map(|ip| {
        format!(
            "the node's address {ip} is outside policy.ipRanges of SecretClass {}",
            class.name_any()
        )
    }))
}

async fn unmatched(
    cluster: &Cluster,
    namespace: &ObjectName,
    pod: &PodFacts,
    options: &Options,
) -> Result<Option<Finding>, CallError> {
    // Without its listeners' labels, this finds too much rather than too little.
    let mut query = Query::new(namespace, &pod.id, options, &[]);
    if let Some(node) = &pod.node {
        query.pin_to(node);
    }
    let of_class = ListParams::default().labels(&format!("{}={}", search::CLASS, options.class));
    let secrets = cluster.within::<PartialObjectMeta<Secret>>(namespace.as_str());
    let secrets = cluster.list(secrets, of_class).await?;
    let fits = |secret: &kube::api::ObjectMeta| {
        query.matches(secret)
            && (!query.is_node_scoped || search::label(secret, search::NODE).is_some())
    };
    let labels = query
        .selector()
        .split(',')
        .map(|term| {
            let (key, value) = term.split_once('=').unwrap_or((term, "NODE"));
            format!("{}={}", quoted(key), quoted(value))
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
        "kubectl -n {namespace} create secret generic {name} --from-literal={}=PASSWORD",
        quoted(key)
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::object;

    #[test]
    fn the_fix_for_an_unready_class_follows_from_its_reason_and_its_ca() {
        let create = "kubectl -n pki create secret tls ca --cert=CA.crt --key=CA.key";
        for (reason, is_generated, is_ca_missing, fix) in [
            ("WaitingForCa", false, true, Some(create)),
            (
                "WaitingForCa",
                true,
                true,
                Some("kubectl create namespace pki"),
            ),
            (
                "WaitingForCa",
                false,
                false,
                Some("kubectl -n pki edit secret ca"),
            ),
            ("CaLost", true, true, Some(RESTORE_CA)),
            ("InvalidSpec", true, false, None),
        ] {
            let ca =
                json!({"secret": {"namespace": "pki", "name": "ca"}, "autoGenerate": is_generated});
            let backend = object(json!({"autoTls": {"ca": ca}}));
            let unready = object(
                json!({"type": "Ready", "status": "False", "reason": reason, "message": ""}),
            );
            assert_eq!(
                fix_for_unready(&backend, &unready, is_ca_missing).as_deref(),
                fix,
                "{reason}"
            );
        }
    }
}
