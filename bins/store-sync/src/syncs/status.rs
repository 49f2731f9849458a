//! The status of a SecretSync. `Ready` has Keyrail's reasons, and the other two conditions those that
//! Kubernetes' own sync controller gives.

use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use k8s_openapi::jiff::Timestamp;
use keyrail_api::{
    condition::Condition,
    secrets_store::{Class, REFRESH_ANNOTATION, SecretSync, SecretSyncStatus},
};
use keyrail_provider::is_same_fault;
use keyrail_volume::{Effect, Notice, Reason, Step};
use kube::ResourceExt;
use serde_json::json;

const LONGEST_MESSAGE: usize = 2000;

pub struct Synced {
    pub hash: String,
    pub is_written: bool,
    pub warning: Option<Notice>,
}

/// Of all the settings whose change is a reason to ask the store.
pub fn hash(sync: &SecretSync, class: &Class) -> String {
    let asked = [
        sync.annotations().get(REFRESH_ANNOTATION),
        class.refresh.as_ref(),
    ];
    let warnings = Vec::from_iter(class.warnings.iter().map(|it| &it.reason));
    let settings = json!([
        sync.metadata.uid,
        sync.metadata.generation,
        class.version,
        asked,
        warnings
    ]);
    hex::encode(&digest(&SHA256, settings.to_string().as_bytes()).as_ref()[..16])
}

pub fn is_current(sync: &SecretSync, hash: &str) -> bool {
    sync.fault().is_none()
        && sync
            .status
            .as_ref()
            .is_some_and(|it| it.sync_hash.as_deref() == Some(hash))
}

/// How long ago its Secret last changed.
pub fn age(sync: &SecretSync, now: Timestamp) -> Duration {
    let time = sync
        .status
        .as_ref()
        .and_then(|it| it.last_successful_sync_time.as_ref()?.parse().ok());
    time.map_or(Duration::MAX, |it| now.duration_since(it).unsigned_abs())
}

/// The status to write. `None` if it would say nothing new. `exists` is about the Secret.
pub fn after(
    sync: &SecretSync,
    outcome: Result<Synced, Notice>,
    exists: bool,
    now: Timestamp,
) -> Option<SecretSyncStatus> {
    let (before, generation) = (
        sync.status.clone().unwrap_or_default(),
        sync.metadata.generation,
    );
    let mut status = before.clone();
    let state = match outcome {
        Ok(Synced {
            hash,
            is_written,
            warning,
        }) => {
            if is_written || !is_current(sync, &hash) {
                status.last_successful_sync_time = Some(format!("{now:.0}"));
            }
            status.sync_hash = Some(hash);
            Ok(warning.unwrap_or_else(|| Notice::new(Reason::Written, "the Secret is current")))
        }
        Err(mut cause) => {
            cause
                .message
                .truncate(cause.message.floor_char_boundary(LONGEST_MESSAGE));
            let is_repeat = |it: &&Condition| {
                it.observed_generation == generation
                    && cause.is(Reason::ProviderFailed)
                    && is_same_fault(&it.message, &cause.message)
            };
            if let Some(last) = sync.fault().filter(is_repeat) {
                cause.message.clone_from(&last.message);
            }
            Err(cause)
        }
    };
    let theirs = |kind, success: &'static str| Condition {
        reason: state
            .as_ref()
            .err()
            .map_or(success, their_reason)
            .to_owned(),
        ..Condition::of(kind, state.clone(), generation, &before.conditions)
    };
    let created = sync
        .condition(SecretSyncStatus::CREATED)
        .filter(|it| it.status == "True" && (exists || state.is_ok()));
    status.conditions = vec![
        Condition::ready(state.clone(), generation, &before.conditions),
        created.map_or_else(
            || theirs(SecretSyncStatus::CREATED, "CreateSuccessful"),
            |it| Condition {
                observed_generation: generation,
                ..it.clone()
            },
        ),
        theirs("SecretUpdated", "SecretUpToDate"),
    ];
    status.conditions.iter_mut().for_each(|it| it.stamp(now));
    (status != before).then_some(status)
}

fn their_reason(cause: &Notice) -> &'static str {
    match Reason::named(&cause.reason) {
        Some(Reason::InvalidClass | Reason::WaitingForClass | Reason::TemplateFailed) => {
            "SecretProviderClassMisconfigured"
        }
        Some(Reason::WriteFailed | Reason::NotOwned) => "ControllerPatchError",
        Some(it) if it != Reason::TokenRefused && it.effect() == Effect::Blocks(Step::Provider) => {
            "ProviderError"
        }
        _ => "ControllerSyncError",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_news_is_written_and_a_secret_that_exists_stays_created() {
        let spec =
            json!({"secretProviderClassName": "a", "serviceAccountName": "b", "secretObject": {}});
        let mut sync: SecretSync =
            serde_json::from_value(json!({"metadata": {}, "spec": spec})).unwrap();
        let synced = |is_written| {
            Ok(Synced {
                hash: "1".to_owned(),
                is_written,
                warning: None,
            })
        };
        let failed = |id| {
            Err(Notice::new(
                Reason::ProviderFailed,
                format_args!("denied, request {id}"),
            ))
        };
        for (second, (outcome, wanted)) in (0..).zip([
            (
                failed(1),
                Some("False/ProviderFailed False/ProviderError False/ProviderError"),
            ),
            (failed(2), None),
            (
                synced(true),
                Some("True/Written True/CreateSuccessful True/SecretUpToDate"),
            ),
            (synced(false), None),
            (
                synced(true),
                Some("True/Written True/CreateSuccessful True/SecretUpToDate"),
            ),
            (
                failed(3),
                Some("False/ProviderFailed True/CreateSuccessful False/ProviderError"),
            ),
            (
                failed(4),
                Some("False/ProviderFailed False/ProviderError False/ProviderError"),
            ),
        ]) {
            let status = after(
                &sync,
                outcome,
                second < 6,
                Timestamp::from_second(second).unwrap(),
            );
            let words = |it: &SecretSyncStatus| {
                Vec::from_iter(
                    it.conditions
                        .iter()
                        .map(|it| format!("{}/{}", it.status, it.reason)),
                )
                .join(" ")
            };
            assert_eq!(status.as_ref().map(words).as_deref(), wanted, "{second}");
            sync.status = status.or(sync.status);
        }
    }
}
