//! Says on each SecretClass whether it can serve volumes.

use std::fmt;

use jiff::Timestamp;
use keyrail_api::{
    condition::Condition,
    secret_class::{RotationPhase, RotationStatus, SecretClass, SecretClassStatus},
};
use keyrail_kube::{call, work_off};
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::json;

use crate::{
    Knowledge,
    backend::auto_tls::{Rotation, store::Cas},
    class::Class,
    classes::Entry,
    watches::STARTING,
};

#[derive(Clone, PartialEq, Eq, Hash)]
struct Update(String, SecretClassStatus);

impl fmt::Display for Update {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "write the status of SecretClass {}", self.0)
    }
}

pub async fn keep(known: &Knowledge) {
    let update = |entry: &Entry| {
        status(known, entry)
            .filter(|status| *status != entry.status)
            .map(|status| Update(entry.name.clone(), status))
    };
    let write = async |Update(name, status): &Update| {
        let (api, mut status) = (
            Api::<SecretClass>::all(known.client.clone()),
            status.clone(),
        );
        status
            .conditions
            .iter_mut()
            .for_each(|condition| condition.stamp(Timestamp::now()));
        call(api.patch_status(
            name,
            &PatchParams::default(),
            &Patch::Merge(json!({"status": status})),
        ))
        .await
        .map(drop)
    };
    let mut changes = known.classes.changes();
    work_off(
        || {
            known
                .classes
                .entries()
                .iter()
                .filter_map(|entry| update(entry))
                .collect()
        },
        async || changes.any().await,
        write,
    )
    .await;
}

fn status(known: &Knowledge, entry: &Entry) -> Option<SecretClassStatus> {
    let health = entry
        .class
        .clone()
        .and_then(|class| known.backends.health(&class));
    if health.as_ref().is_err_and(|cause| cause.reason == STARTING) {
        return None;
    }
    let auto_tls = entry
        .class
        .as_deref()
        .ok()
        .and_then(|class| Some((class, class.auto_tls()?)));
    let cas =
        auto_tls.and_then(|(class, settings)| known.backends.signer.cas(class, settings).ok());
    Some(SecretClassStatus {
        // The status of an unreadable class is unreadable too, and would be written for ever.
        backend: Some(entry.backend?.to_owned()),
        conditions: vec![Condition::ready(
            health,
            entry.generation,
            &entry.status.conditions,
        )],
        ca_expires_at: cas
            .as_ref()
            .and_then(|cas| cas.terms.iter().map(|term| term.expires).max())
            .map(|it| it.to_string()),
        rotation: auto_tls.and_then(|(class, settings)| {
            Some(progress(class, settings.rotation.as_ref()?, cas.as_deref()))
        }),
    })
}

fn progress(
    class: &Class,
    Rotation { request, within }: &Rotation,
    cas: Option<&Cas>,
) -> RotationStatus {
    let ledger = cas
        .map(|cas| &cas.ledger)
        .filter(|ledger| ledger.requests.get(class.name.as_str()) == Some(request));
    let (times, now) = (
        ledger.iter().flat_map(|ledger| ledger.cas.values()),
        Timestamp::now(),
    );
    let signs_from = times.clone().filter_map(|times| times.signs_from).max();
    let (phase, message) = match (
        ledger,
        within,
        signs_from.zip(times.filter_map(|times| times.retires).max()),
    ) {
        (None, Err(cause), _) => (RotationPhase::Refused, cause.clone()),
        (None, ..) => (
            RotationPhase::Requested,
            "a successor is being made".to_owned(),
        ),
        (.., Some((signs, retires))) if now < signs => (
            RotationPhase::Publishing,
            format!(
                "the successor is trusted, and signs from {signs:.0}. The old CA goes at {retires:.0}"
            ),
        ),
        (.., Some((_, retires))) if now < retires => (
            RotationPhase::Replacing,
            format!("the successor signs. The old CA goes at {retires:.0}"),
        ),
        _ => (
            RotationPhase::Complete,
            "the old CA is no longer trusted".to_owned(),
        ),
    };
    RotationStatus {
        request: request.clone(),
        phase,
        message,
    }
}
