//! Has cert-manager issue a Certificate again when its class's trust has changed, or when a rotation
//! on demand has passed the signing on. By itself, cert-manager writes `ca.crt` only as it renews.

use std::{fmt, time::Duration};

use jiff::{RoundMode, Timestamp, TimestampRound, Unit};
use keyrail_api::cert_manager::{Certificate, Condition};
use keyrail_kube::{CallError, Key, call, run_fair_work_queue};
use keyrail_runtime::clock;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::time::sleep;

use crate::{
    class::Class,
    context::Context,
    requesters::{Dependent, Held, Kind, Requesters, trust_digest},
};

/// Each look is at every Certificate, so a burst of changes shares one.
const BETWEEN_LOOKS: Duration = Duration::from_millis(250);

#[derive(Clone, PartialEq, Eq, Hash)]
struct Job {
    key: Key,
    /// So that the next step of a rotation is a new job.
    version: Option<String>,
    cause: &'static str,
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "have Certificate {} issued again", self.key)
    }
}

pub async fn reconcile(context: &Context) {
    let requesters = context.until_requesters().await;
    let due = || {
        let classes = context.classes.usable();
        classes
            .iter()
            .filter_map(|it| jobs(requesters, it))
            .flatten()
            .collect()
    };
    let (mut classes, mut certificates, mut requests) = (
        context.classes_changed.subscribe(),
        requesters.certificates.changes(),
        requesters.requests.changes(),
    );
    let changed = async || {
        tokio::select! {
            // Until the turn that this may announce has come, also when rounded up.
            () = classes.any() => sleep(Duration::from_secs(1)).await,
            () = certificates.any() => {}
            () = requests.any() => {}
        }
        sleep(BETWEEN_LOOKS).await;
    };
    let perform = async |job: &Job| trigger(context, requesters, job).await;
    run_fair_work_queue(due, |job| &job.key.namespace, changed, perform).await;
}

fn jobs(requesters: &Requesters, class: &Class) -> Option<Vec<Job>> {
    let (backend, now) = (
        class.ca().filter(|_| class.requests.is_some())?,
        clock::now(),
    );
    let trust = trust_digest(keyrail_pki::bundle(&backend.bundle(now).ok()?));
    let turn = backend
        .forced_rotation()
        .map(|it| rounded_up(it.signs_from));
    let job = |Dependent { kind, key, held }| {
        let cause = cause(held.as_ref(), &trust, turn.filter(|it| *it <= now))?;
        let certificate = requesters
            .certificates
            .get(&key)
            .filter(|_| kind == Kind::Certificate)?;
        // With `Issuing`, it is under way, or has failed and would only fail again. One that is not
        // ready is cert-manager's to judge: it may share its Secret with another.
        let status = &certificate.status;
        let is_settled =
            status.any_condition("Issuing").is_none() && status.condition("Ready", true).is_some();
        is_settled.then(|| Job {
            version: certificate.metadata.resource_version.clone(),
            key,
            cause,
        })
    };
    let dependents = requesters.dependents(class.name.as_str(), now)?;
    Some(dependents.into_iter().filter_map(job).collect())
}

/// A request's time is in whole seconds. One from the second of the turn would seem to be from before
/// it, and be issued yet again.
fn rounded_up(turn: Timestamp) -> Timestamp {
    let up = TimestampRound::new()
        .smallest(Unit::Second)
        .mode(RoundMode::Ceil);
    turn.round(up).unwrap_or(turn)
}

/// `turn` is when a successor began to sign.
fn cause(held: Option<&Held>, trust: &str, turn: Option<Timestamp>) -> Option<&'static str> {
    match held {
        None => Some("Its CertificateRequest is gone, so its ca.crt may be out of date"),
        Some(it) if it.trust != trust => Some("The trust bundle of its SecretClass has changed"),
        Some(it) if turn.is_some_and(|turn| it.issued < turn) => {
            Some("The CA of its SecretClass is being replaced")
        }
        Some(_) => None,
    }
}

/// As `cmctl renew` does.
async fn trigger(context: &Context, requesters: &Requesters, job: &Job) -> Result<(), CallError> {
    let Job {
        key,
        version,
        cause,
    } = job;
    let Some(certificate) = requesters.certificates.get(key) else {
        return Ok(());
    };
    let conditions = certificate.status.conditions_with(Condition {
        kind: "Issuing".to_owned(),
        status: "True".to_owned(),
        reason: "SecretClassChanged".to_owned(),
        message: (*cause).to_owned(),
        observed_generation: certificate.metadata.generation,
        last_transition_time: Some(format!("{:.0}", clock::now())),
    });
    let patch =
        json!({"metadata": {"resourceVersion": version}, "status": {"conditions": conditions}});
    let api = Api::<Certificate>::namespaced(context.client.clone(), &key.namespace);
    match call(api.patch_status(&key.name, &PatchParams::default(), &Patch::Merge(patch))).await {
        Ok(_) => tracing::info!(certificate = %key, cause, "asked cert-manager to issue it again"),
        Err(error) if error.is_not_found() || error.is_conflict() => {}
        Err(error) => return Err(error),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_that_is_asked_for_at_the_turn_is_not_asked_for_again() {
        for (turn, wanted) in [(10_000, 10), (10_001, 11), (10_999, 11)] {
            let turn = rounded_up(Timestamp::from_millisecond(turn).unwrap());
            assert_eq!(turn, Timestamp::from_second(wanted).unwrap());
        }
    }
}
