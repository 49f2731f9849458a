//! Whether the API server trusts the webhooks, and how long the CAs last.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{
    ByteString,
    api::admissionregistration::v1::{
        MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use keyrail_api::{
    condition::Condition,
    gate::{probe::Obstacle, webhooks::CONFIGURATION},
    secret_class::{Backend, RotationPhase, RotationStatus, SecretClass},
};
use keyrail_kube::CallError;
use keyrail_pki::Certificate;
use keyrail_volume::Reason;
use kube::{
    Api, CustomResourceExt, ResourceExt,
    api::{ApiResource, DynamicObject, ListParams},
};

use super::gate::advice;
use crate::{
    cluster::{Cluster, RESTORE_CA},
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
    let mut conversion = judge_bundle(cluster, "conversion-webhook", bundle);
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
        let mut detail = format!("v1alpha1 cannot be read: {error}");
        // The API server waits longer for a conversion than we do for the API server.
        if error.is_outage() {
            let obstacle = Obstacle::of(&detail);
            let advice = advice(cluster, "conversion-webhook", obstacle).await;
            detail = format!("{detail}. It seems that {advice}");
        }
        conversion = Finding::stuck(
            conversion.subject,
            detail,
            logs(cluster, "conversion-webhook"),
        );
    }
    let mutating = cluster
        .get(cluster.all::<MutatingWebhookConfiguration>(), CONFIGURATION)
        .await?
        .and_then(|it| it.webhooks);
    let validating = cluster
        .get(
            cluster.all::<ValidatingWebhookConfiguration>(),
            CONFIGURATION,
        )
        .await?
        .and_then(|it| it.webhooks);
    let configs = mutating
        .into_iter()
        .flatten()
        .map(|it| it.client_config)
        .chain(validating.into_iter().flatten().map(|it| it.client_config));
    let gate = configs
        .map(|config| judge_bundle(cluster, "cluster-gate", config.ca_bundle))
        .max_by_key(|finding| finding.state == State::Stuck);
    Ok([conversion].into_iter().chain(gate).collect())
}

fn judge_bundle(cluster: &Cluster, component: &str, bundle: Option<ByteString>) -> Finding {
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
    let classes = cluster.list(cluster.all(), ListParams::default()).await?;
    Ok(classes
        .iter()
        .map(|class| judge_class(class, Timestamp::now()))
        .collect())
}

fn judge_class(class: &SecretClass, now: Timestamp) -> Finding {
    let subject = format!("secretclass/{}", class.name_any());
    let fix = format!("kubectl describe {subject}");
    let status = class.status.clone().unwrap_or_default();
    let Some(ready) = status
        .conditions
        .iter()
        .find(|condition| condition.kind == "Ready")
    else {
        return Finding::new(subject, State::Warning, "no issuer has looked at it yet");
    };
    if ready.has_reason(Reason::CaLost) {
        return Finding::stuck(subject, &ready.message, RESTORE_CA);
    }
    if ready.status != "True" {
        return Finding::stuck(subject, &ready.message, fix);
    }
    let rotation = status
        .rotation
        .filter(|it| it.phase != RotationPhase::Complete);
    if let Some(late) = rotation.as_ref().filter(|it| it.is_late()) {
        let (message, lagging) = (&late.message, late.lagging().0.join(", "));
        return Finding::stuck(subject, format_args!("{message}: {lagging}"), fix);
    }
    // The class serves, but its Pods and their peers no longer get each other's new CAs.
    let is_trust_stuck =
        |it: &&Condition| it.has_reason(Reason::BundleStale) || it.has_reason(Reason::WriteFailed);
    if let Some(fault) = status.conditions.iter().find(is_trust_stuck) {
        return Finding::stuck(subject, &fault.message, fix);
    }
    // It serves, and its condition says what is amiss, and for a fault of Vault's how long it can.
    let is_amiss = Reason::named(&ready.reason)
        .is_some_and(|it| ![Reason::Serving, Reason::CaChanging].contains(&it));
    if is_amiss {
        return Finding {
            fix: Some(fix),
            ..Finding::new(subject, State::Warning, &ready.message)
        };
    }
    if let Some(RotationStatus { phase, message, .. }) = rotation {
        let state = if phase == RotationPhase::Refused {
            State::Warning
        } else {
            State::Ok
        };
        return Finding::new(
            subject,
            state,
            format_args!("its rotation is {phase:?}: {message}"),
        );
    }
    if ready.has_reason(Reason::CaChanging) {
        return Finding::new(subject, State::Ok, &ready.message);
    }
    let Some(expiry) = status
        .ca_expires_at
        .and_then(|time| time.parse::<Timestamp>().ok())
    else {
        return Finding::new(subject, State::Ok, &ready.message);
    };
    let expires = format!("its CA expires {}", output::relative(expiry));
    let is_rotated_by_keyrail = matches!(&class.spec.backend, Backend::AutoTls(it) if it.ca.auto_generate && it.ca.vault.is_none());
    if expiry < now {
        Finding::stuck(subject, expires, fix)
    } else if expiry < now + SOON && !is_rotated_by_keyrail {
        Finding::new(subject, State::Warning, expires + ": supply its successor")
    } else {
        Finding::new(subject, State::Ok, expires)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::{NOW, at, object};

    const DAY: i64 = 86_400;

    fn class(is_generated: bool, status: Value) -> SecretClass {
        let ca =
            json!({"secret": {"namespace": "pki", "name": "ca"}, "autoGenerate": is_generated});
        object(
            json!({"metadata": {"name": "tls"}, "spec": {"backend": {"autoTls": {"ca": ca}}}, "status": status}),
        )
    }

    fn ready(status: &str, reason: &str) -> Value {
        json!([{"type": "Ready", "status": status, "reason": reason, "message": "why"}])
    }

    #[test]
    fn only_a_supplied_ca_warns_before_it_expires() {
        for (is_generated, expires_in, state) in [
            (false, 31 * DAY, State::Ok),
            (false, 29 * DAY, State::Warning),
            (true, 29 * DAY, State::Ok),
            (false, -1, State::Stuck),
            (true, -1, State::Stuck),
        ] {
            let status =
                json!({"conditions": ready("True", "Ready"), "caExpiresAt": at(expires_in)});
            assert_eq!(
                judge_class(&class(is_generated, status), NOW).state,
                state,
                "{is_generated} {expires_in}"
            );
        }
    }

    #[test]
    fn a_rotation_shows_and_is_a_fault_once_pods_lag() {
        for (lagging, state, words) in [
            (json!(null), State::Ok, "rotation is Replacing: soon"),
            (json!(["shop/web"]), State::Stuck, "shop/web"),
        ] {
            let rotation = json!({"request": "1", "phase": "Replacing", "message": "soon", "laggingPods": lagging});
            let status = json!({"conditions": ready("True", "Serving"), "rotation": rotation});
            let finding = judge_class(&class(true, status), NOW);
            assert!(
                finding.state == state && finding.detail.contains(words),
                "{finding:?}"
            );
        }
    }

    #[test]
    fn an_unready_class_is_stuck_and_a_lost_ca_is_to_be_restored() {
        for (conditions, state, fix) in [
            (json!([]), State::Warning, None),
            (ready("True", "Ready"), State::Ok, None),
            (
                ready("False", "WaitingForCa"),
                State::Stuck,
                Some("kubectl describe secretclass/tls"),
            ),
            (
                ready("True", "VaultSealed"),
                State::Warning,
                Some("kubectl describe secretclass/tls"),
            ),
            (
                ready("True", "CaKeyLeft"),
                State::Warning,
                Some("kubectl describe secretclass/tls"),
            ),
            (ready("False", "CaLost"), State::Stuck, Some(RESTORE_CA)),
        ] {
            let finding = judge_class(&class(true, json!({"conditions": conditions})), NOW);
            assert_eq!(
                (finding.state, finding.fix.as_deref()),
                (state, fix),
                "{conditions}"
            );
        }
    }
}
