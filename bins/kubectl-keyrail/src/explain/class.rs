//! Whether a volume's class can give it what it asks for.

use k8s_openapi::api::core::v1::{Pod, Secret};
use keyrail_api::{
    condition::Condition,
    node::NodeView,
    pod::PodFacts,
    search::{self, Query},
    secret_class::{Backend, K8sSearch, SearchNamespace, SecretClass},
};
use keyrail_issuance::{AsWorkload, ClassRules, policy::Policy};
use keyrail_kube::CallError;
use keyrail_volume::{
    ObjectName, Reason,
    address::Address,
    options::{Format, Options, PasswordSource},
    scope::Scope,
};
use kube::{ResourceExt, api::ListParams};

use super::steps::{Checked, edit};
use crate::{
    cluster::Cluster,
    doctor::RESTORE_CA,
    output::{Finding, State},
};

pub async fn step(cluster: &Cluster, pod: &Pod, facts: &PodFacts, options: &Options) -> Checked {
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
        let is_ca_missing = match &class.spec.backend {
            Backend::AutoTls(it) if unready.has_reason(Reason::WaitingForCa) => {
                let secrets = cluster.within::<Secret>(&it.ca.secret.namespace);
                matches!(
                    cluster
                        .call(secrets.get_metadata_opt(&it.ca.secret.name))
                        .await,
                    Ok(None)
                )
            }
            _ => false,
        };
        let fix = fix_for_unready(&class.spec.backend, unready, is_ca_missing);
        return Ok(Finding::stuck(
            "class",
            &unready.message,
            fix.unwrap_or(edit_class),
        ));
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

/// The command that makes an unready class ready, if there is a better one than to edit the class.
fn fix_for_unready(backend: &Backend, unready: &Condition, is_ca_missing: bool) -> Option<String> {
    match backend {
        Backend::AutoTls(it) if unready.has_reason(Reason::WaitingForCa) => {
            let (namespace, secret) = (&it.ca.secret.namespace, &it.ca.secret.name);
            Some(match (is_ca_missing, it.ca.auto_generate) {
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
    let policy = match Policy::parse(class.spec.policy.clone().unwrap_or_default()) {
        Ok(policy) => policy,
        Err(fault) => return Ok(Some(fault.to_string())),
    };
    let rules = ClassRules {
        name: &options.class,
        policy: &policy,
        names_pod_ips: true,
        vouches_for_names: true,
        certificates: None,
    };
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
