//! Says on each SecretClass whether it can serve volumes.

use std::fmt;

use keyrail_api::{
    condition::Condition,
    pod_certificate,
    secret_class::{BundleEndpoint, RotationPhase, SecretClass, SecretClassStatus},
};
use keyrail_kube::{call, event::Event, run_work_queue};
use keyrail_runtime::clock;
use keyrail_volume::{Notice, Reason};
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::time::sleep;

use super::dependents::{COUNT_EVERY, Counts};
use crate::{backend::CaStatus, classes::Entry, context::Context};

#[derive(Clone, PartialEq, Eq, Hash)]
struct Update(String, SecretClassStatus);

impl fmt::Display for Update {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "write the status of SecretClass {}", self.0)
    }
}

pub async fn reconcile(context: &Context) {
    let counts = Counts::default();
    let update = |entry: &Entry| {
        status(context, entry, &counts)
            .filter(|status| *status != entry.status)
            .map(|status| Update(entry.name.clone(), status))
    };
    let write = async |Update(name, status): &Update| {
        let (api, mut status) = (
            Api::<SecretClass>::all(context.client.clone()),
            status.clone(),
        );
        status
            .conditions
            .iter_mut()
            .for_each(|condition| condition.stamp(clock::now()));
        if let Some(entry) = context.classes.entry(name) {
            for warning in warnings(&entry, &status) {
                warn_of_class(context, &entry, &warning);
            }
        }
        call(api.patch_status(
            name,
            &PatchParams::default(),
            &Patch::Merge(json!({"status": status})),
        ))
        .await
        .map(drop)
    };
    let mut changes = context.classes_changed.subscribe();
    run_work_queue(
        || {
            context
                .classes
                .entries()
                .iter()
                .filter_map(|entry| update(entry))
                .collect()
        },
        async || {
            // No change of a class tells of a Pod that has dropped a CA.
            let is_counting = context.classes.entries().iter().any(|it| is_rotating(it));
            tokio::select! {
                () = changes.any() => {}
                () = sleep(COUNT_EVERY), if is_counting => {}
            }
        },
        write,
    )
    .await;
}

fn is_rotating(entry: &Entry) -> bool {
    let phase = entry.status.rotation.as_ref().map(|it| it.phase);
    matches!(
        phase,
        Some(RotationPhase::Publishing | RotationPhase::Replacing)
    )
}

/// What the change from the status of `entry` to `new` must not pass over in silence.
fn warnings(entry: &Entry, new: &SecretClassStatus) -> Vec<Notice> {
    let losses = new
        .conditions
        .iter()
        .filter(|it| it.has_reason(Reason::CaLost));
    let losses = losses.map(|loss| Notice::new(Reason::CaLost, &loss.message));
    let was_retired = |ca: &&String| entry.status.cas.iter().any(|it| it.retired.contains(ca));
    let returned = new.cas.iter().flat_map(|it| &it.current).filter(was_retired).map(|ca| {
        let message = format_args!(
            "the Secret of SecretClass {} again holds a CA that had been retired, whose SHA-256 fingerprint begins with {ca}: \
             remove it, unless you meant to trust it again",
            entry.name
        );
        Notice::new(Reason::RetiredCaReturned, message)
    });
    losses.take(1).chain(returned).collect()
}

/// Puts a warning about a class in the log, and in an Event.
pub fn warn_of_class(
    context: &Context,
    entry: &Entry,
    Notice {
        reason, message, ..
    }: &Notice,
) {
    tracing::error!(reason, "{message}");
    let event = Event::warning(entry.reference.clone(), reason, message);
    // The same words about other CAs are news.
    let cas = entry.status.cas.iter().flat_map(|it| it.current.clone());
    context
        .recorder
        .record(event.of_part(String::from_iter(cas)));
}

/// `None` while it is not known.
fn status(context: &Context, entry: &Entry, counts: &Counts) -> Option<SecretClassStatus> {
    let health = entry.class.clone().and_then(|class| class.health());
    if health
        .as_ref()
        .is_err_and(|cause| cause.is(Reason::Starting))
    {
        return None;
    }
    let before = &entry.status.conditions;
    let ca = entry.class.as_ref().ok().and_then(|class| class.ca());
    let is_unheard = ca.is_some_and(|it| it.published.is_some()) && !context.has_bundle_endpoint;
    let health = health.map(|serving| match is_unheard && serving.is(Reason::Serving) {
        true => Notice::new(
            Reason::BundleNotPublished,
            "the class can serve volumes, but nobody can fetch its bundle: add the component bundle-endpoint",
        ),
        false => serving,
    });
    let mut conditions = vec![Condition::ready(health, entry.generation, before)];
    if entry.is_signer {
        let served = context.certificates_api.served()?;
        let health = entry
            .class
            .clone()
            .and_then(|it| it.signer_health(Some(&served)));
        conditions.push(Condition::of(
            pod_certificate::CONDITION,
            health,
            entry.generation,
            before,
        ));
    }
    if let Some(health) = ca.and_then(|it| it.bundles_health()) {
        let kind = BundleEndpoint::CONDITION;
        conditions.push(Condition::of(kind, health, entry.generation, before));
    }
    let CaStatus {
        secret,
        history,
        rotation,
        vaults,
    } = match (ca, &entry.class) {
        (Some(ca), _) => ca.status(&entry.status),
        // A class that is invalid for a while must not forget that it had a CA.
        (None, Err(_)) => CaStatus {
            secret: entry.status.ca_secret.clone(),
            history: entry.status.cas.clone(),
            rotation: entry.status.rotation.clone(),
            vaults: entry.status.vaults.clone(),
        },
        (None, Ok(_)) => CaStatus::default(),
    };
    let last = entry.status.rotation.as_ref();
    let rotation = match (ca, rotation) {
        (Some(ca), Some(by_clock)) => Some(counts.add_to(context, ca, by_clock, last)?),
        (_, rotation) => rotation,
    };
    Some(SecretClassStatus {
        // The status of an unreadable class is unreadable too, and would be written for ever.
        backend: Some(entry.backend?.to_owned()),
        conditions,
        ca_expires_at: ca
            .and_then(|ca| ca.expires_at())
            .map(|time| time.to_string()),
        ca_secret: secret,
        cas: history,
        rotation,
        vaults,
    })
}
