//! Whether the API server trusts the webhooks, and how long the CAs last.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{
    ByteString,
    api::admissionregistration::v1::{
        MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use keyrail_api::secret_class::{Backend, SecretClass};
use keyrail_kube::CallError;
use keyrail_pki::Certificate;
use kube::{
    Api, CustomResourceExt, ResourceExt,
    api::{ApiResource, DynamicObject, ListParams},
};

use crate::{
    cluster::Cluster,
    output::{self, Finding, State},
};

const SOON: SignedDuration = SignedDuration::from_hours(30 * 24);

pub async fn webhooks(cluster: &Cluster) -> Result<Vec<Finding>, CallError> {
    let crd = cluster
        .get(
            cluster.all::<CustomResourceDefinition>(),
            SecretClass::crd_name(),
        )
        .await?;
    let bundle = crd.and_then(|crd| crd.spec.conversion?.webhook?.client_config?.ca_bundle);
    let mut conversion = judge(cluster, "conversion-webhook", bundle);
    let old = ApiResource {
        version: "v1alpha1".to_owned(),
        api_version: "secrets.stackable.tech/v1alpha1".to_owned(),
        ..SecretClass::api_resource()
    };
    let through_it = cluster
        .call(
            Api::<DynamicObject>::all_with(cluster.client.clone(), &old)
                .list(&ListParams::default().limit(1)),
        )
        .await;
    if let (Err(error), State::Ok) = (through_it, conversion.state) {
        conversion = Finding::stuck(
            conversion.subject,
            format_args!("v1alpha1 cannot be read: {error}"),
            logs(cluster, "conversion-webhook"),
        );
    }
    let mutating = cluster
        .get(
            cluster.all::<MutatingWebhookConfiguration>(),
            "keyrail-gate",
        )
        .await?
        .and_then(|it| it.webhooks);
    let validating = cluster
        .get(
            cluster.all::<ValidatingWebhookConfiguration>(),
            "keyrail-gate",
        )
        .await?
        .and_then(|it| it.webhooks);
    let configs = mutating
        .into_iter()
        .flatten()
        .map(|it| it.client_config)
        .chain(validating.into_iter().flatten().map(|it| it.client_config));
    let gate = configs
        .map(|config| judge(cluster, "cluster-gate", config.ca_bundle))
        .max_by_key(|finding| finding.state == State::Stuck);
    Ok([conversion].into_iter().chain(gate).collect())
}

fn judge(cluster: &Cluster, component: &str, bundle: Option<ByteString>) -> Finding {
    let (subject, cas) = (
        format!("trust/{component}"),
        Certificate::all_from_pem(&bundle.unwrap_or_default().0).unwrap_or_default(),
    );
    match cas.iter().map(Certificate::not_after).max() {
        Some(expiry) if expiry > Timestamp::now() => Finding::new(
            subject,
            State::Ok,
            format_args!("its CA expires {}", output::relative(expiry)),
        ),
        _ => Finding::stuck(
            subject,
            "its caBundle has no valid CA. The Lease holder writes one",
            logs(cluster, component),
        ),
    }
}

fn logs(cluster: &Cluster, component: &str) -> String {
    format!("kubectl -n {} logs deployment/{component}", cluster.system)
}

pub async fn classes(cluster: &Cluster) -> Result<Vec<Finding>, CallError> {
    let judge = |class: SecretClass| {
        let (subject, status) = (
            format!("secretclass/{}", class.name_any()),
            class.status.clone().unwrap_or_default(),
        );
        let is_generated =
            matches!(&class.spec.backend, Backend::AutoTls(it) if it.ca.auto_generate);
        let expiry = status
            .ca_expires_at
            .and_then(|time| time.parse::<Timestamp>().ok());
        let (expires, fix) = (
            expiry.map(|time| format!("its CA expires {}", output::relative(time))),
            format!("kubectl describe {subject}"),
        );
        match status
            .conditions
            .iter()
            .find(|condition| condition.kind == "Ready")
        {
            None => Finding::new(subject, State::Warning, "no issuer has looked at it yet"),
            Some(ready) if ready.status != "True" => Finding::stuck(subject, &ready.message, fix),
            Some(_) if expiry.is_some_and(|time| time < Timestamp::now()) => {
                Finding::stuck(subject, expires.unwrap_or_default(), fix)
            }
            Some(_)
                if !is_generated && expiry.is_some_and(|time| time < Timestamp::now() + SOON) =>
            {
                Finding::new(
                    subject,
                    State::Warning,
                    expires.unwrap_or_default() + ": supply its successor",
                )
            }
            Some(ready) => {
                Finding::new(subject, State::Ok, expires.unwrap_or(ready.message.clone()))
            }
        }
    };
    Ok(cluster
        .list(cluster.all(), ListParams::default())
        .await?
        .into_iter()
        .map(judge)
        .collect())
}
