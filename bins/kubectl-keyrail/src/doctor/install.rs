//! The cluster-wide objects that Keyrail needs. Its Pods are ready without them, but volumes fail
//! or nodes are not restricted.

use k8s_openapi::{
    api::{
        admissionregistration::v1::{ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding},
        apps::v1::Deployment,
        storage::v1::{CSIDriver, StorageClass},
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use keyrail_api::{
    KEEP_POLICY,
    class_catalog::ClassCatalog,
    secret_class::{DEFAULT_CLASS, SecretClass},
    trust_store::TrustStore,
};
use keyrail_kube::CallError;
use keyrail_volume::DRIVER;
use kube::{CustomResourceExt, ResourceExt, core::PartialObjectMeta};

use crate::{
    cluster::{Cluster, Kind, REINSTALL},
    output::{Finding, State},
};

const OTHER_NODES: &str = "a csi-node can write about other nodes' Pods";
/// Each with what its absence allows.
const POLICIES: [(&str, &str); 4] = [
    ("keyrail-csi-node-pods", OTHER_NODES),
    ("keyrail-csi-node-events", OTHER_NODES),
    ("keyrail-csi-node-event-subjects", OTHER_NODES),
    (
        "keyrail-provisioner-nodes",
        "the provisioner can change any Node",
    ),
];

/// Those whose absence is only a warning, so that `doctor` can pass before an upgrade brings them.
const SAFEGUARDS: [(&str, &str); 5] = [
    (
        KEEP_POLICY,
        "deleting Keyrail's manifests or namespace destroys its CAs",
    ),
    (
        "keyrail-cluster-gate-pods",
        "cluster-gate can change any Pod",
    ),
    (
        "keyrail-cluster-gate-webhooks",
        "cluster-gate can see and change any request",
    ),
    ("keyrail-restarter-pods", "the restarter can change any Pod"),
    (
        "keyrail-issuer-tokens",
        "the issuer can make lasting tokens for the API server",
    ),
];

/// Whether Keyrail is installed with the component `signer-only`.
pub async fn is_signer_only(cluster: &Cluster) -> bool {
    let deployments = cluster.within::<PartialObjectMeta<Deployment>>(&cluster.system);
    let issuer = cluster.get(deployments, "issuer").await.ok().flatten();
    issuer.is_some_and(|it| it.labels().contains_key("keyrail.dev/signer-only"))
}

pub async fn objects(cluster: &Cluster, has_driver: bool) -> Result<Vec<Finding>, CallError> {
    let mut missing = vec![
        absent::<CustomResourceDefinition>(
            cluster,
            SecretClass::crd_name(),
            "there can be no class",
        )
        .await?,
        absent::<CustomResourceDefinition>(
            cluster,
            TrustStore::crd_name(),
            "there can be no TrustStore",
        )
        .await?,
        absent::<CustomResourceDefinition>(
            cluster,
            ClassCatalog::crd_name(),
            "a namespace's users cannot list their classes",
        )
        .await?,
    ];
    if has_driver {
        missing.push(absent::<CSIDriver>(cluster, DRIVER, "no volume can be mounted").await?);
        missing.push(absent::<StorageClass>(cluster, DRIVER, "no claim is bound").await?);
    }
    for (name, harm) in POLICIES.into_iter().filter(|_| has_driver) {
        missing.push(absent::<ValidatingAdmissionPolicy>(cluster, name, harm).await?);
        missing.push(absent::<ValidatingAdmissionPolicyBinding>(cluster, name, harm).await?);
    }
    for (name, harm) in SAFEGUARDS {
        let policy = absent::<ValidatingAdmissionPolicy>(cluster, name, harm).await?;
        let binding = absent::<ValidatingAdmissionPolicyBinding>(cluster, name, harm).await?;
        let fix = match name {
            KEEP_POLICY => format!(
                "kubectl -n {} rollout restart deployment/issuer",
                cluster.system
            ),
            _ => REINSTALL.to_owned(),
        };
        missing.push(policy.or(binding).map(|it| Finding {
            state: State::Warning,
            fix: Some(fix),
            ..it
        }));
    }
    if let Some(finding) =
        absent::<SecretClass>(cluster, DEFAULT_CLASS, "volumes that name it wait").await?
    {
        let issuer = cluster
            .get(cluster.within::<Deployment>(&cluster.system), "issuer")
            .await?;
        missing.push(Some(match creates_default_class(issuer) {
            true => Finding {
                fix: Some(format!(
                    "kubectl -n {} logs deployment/issuer",
                    cluster.system
                )),
                ..finding
            },
            false => Finding {
                state: State::Warning,
                fix: None,
                ..finding
            },
        }));
    }
    let mut findings: Vec<_> = missing.into_iter().flatten().collect();
    if findings.is_empty() {
        findings.push(Finding::new(
            "install",
            State::Ok,
            match has_driver {
                true => "the driver, its CRDs and its policies are there",
                false => "it signs Pod certificates only, and its CRDs are there",
            },
        ));
    }
    Ok(findings)
}

async fn absent<K: Kind>(
    cluster: &Cluster,
    name: &str,
    harm: &str,
) -> Result<Option<Finding>, CallError> {
    let (kind, found) = (
        K::kind(&()),
        cluster
            .get(cluster.all::<PartialObjectMeta<K>>(), name)
            .await?,
    );
    let subject = format!("{}/{name}", kind.to_lowercase());
    Ok(found.is_none().then(|| {
        Finding::stuck(
            subject,
            format_args!("{kind} {name} does not exist, so {harm}"),
            REINSTALL,
        )
    }))
}

fn creates_default_class(issuer: Option<Deployment>) -> bool {
    let mut containers = issuer
        .into_iter()
        .filter_map(|it| it.spec?.template.spec)
        .flat_map(|spec| spec.containers);
    let is_off = |value: &str| {
        ["false", "f", "no", "n", "off", "0"].contains(&value.to_ascii_lowercase().as_str())
    };
    !containers.any(|container| {
        let arguments = container.args.unwrap_or_default().join("=");
        let flag = arguments
            .split("--default-class=")
            .nth(1)
            .and_then(|rest| rest.split('=').next());
        let variable = container
            .env
            .iter()
            .flatten()
            .find(|it| it.name == "KEYRAIL_DEFAULT_CLASS");
        flag.or(variable.and_then(|it| it.value.as_deref()))
            .is_some_and(is_off)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::object;

    #[test]
    fn the_default_class_is_expected_unless_the_issuer_is_told_not_to_create_it() {
        let off = json!([{"name": "KEYRAIL_DEFAULT_CLASS", "value": "False"}]);
        for (args, env, is_created) in [
            (json!([]), json!([]), true),
            (json!(["--default-class=false"]), json!([]), false),
            (
                json!(["--default-class", "off", "--other"]),
                json!([]),
                false,
            ),
            (json!([]), off.clone(), false),
            (json!(["--default-class=true"]), off, true),
        ] {
            let pod =
                json!({"spec": {"containers": [{"name": "issuer", "args": args, "env": env}]}});
            let issuer = object(json!({"spec": {"selector": {}, "template": pod}}));
            assert_eq!(
                creates_default_class(Some(issuer)),
                is_created,
                "{args} {env}"
            );
        }
    }
}
