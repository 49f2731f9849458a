//! Counts the Pods and Certificates that still depend on the CA that a rotation on demand replaces.
//!
//! A Pod counts until its node says that it has dropped that CA, so silence never reads as success.
//! The count goes only into the status: it delays no step of the rotation.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};
use keyrail_api::secret_class::{RotationPhase, RotationStatus};
use keyrail_kube::Key;
use keyrail_runtime::clock;
use keyrail_volume::ObjectName;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{ca::map_classes_sharing_secret, stranded_pods::source_kept_beyond};
use crate::{
    backend::auto_tls::{AutoTls, ForcedRotation},
    context::Context,
    requesters::{Held, Kind, trust_digest},
};

/// This also bounds how often a status is written while Pods come and go.
pub const COUNT_EVERY: Duration = Duration::from_secs(2);
/// However short a rotation, nodes and programs need this long to follow its last step.
const LEAST_TIME: SignedDuration = SignedDuration::from_secs(30);

/// The last count of each rotation, by its class and the time of its withdrawal.
#[derive(Default)]
pub struct Counts(Mutex<HashMap<(ObjectName, Timestamp), (Instant, Dependents)>>);

#[derive(Clone, Default)]
struct Dependents {
    pods: Tally,
    certificates: Tally,
}

#[derive(Clone, Default)]
struct Tally {
    count: usize,
    first: Vec<String>,
}

impl Tally {
    fn of<T>(all: BTreeSet<T>, name: impl Fn(&T) -> String) -> Self {
        Self {
            count: all.len(),
            first: all
                .iter()
                .take(RotationStatus::MOST_LAGGING)
                .map(name)
                .collect(),
        }
    }
}

impl Counts {
    /// `by_clock` with its Pods counted. `last` is the stored status. `None` until Pods are known.
    pub fn add_to(
        &self,
        context: &Context,
        class: &AutoTls,
        by_clock: RotationStatus,
        last: Option<&RotationStatus>,
    ) -> Option<RotationStatus> {
        let is_done = |it: &&RotationStatus| {
            it.request == by_clock.request && it.phase == RotationPhase::Complete
        };
        let rotation = match (
            by_clock.phase,
            last.filter(is_done),
            class.forced_rotation(),
        ) {
            (RotationPhase::Complete, Some(done), _) => return Some(done.clone()),
            (RotationPhase::Requested | RotationPhase::Refused, ..) | (.., None) => {
                return Some(by_clock);
            }
            (.., Some(rotation)) => rotation,
        };
        let mut counts = self.0.lock();
        counts.retain(|_, (at, _)| at.elapsed() < COUNT_EVERY);
        let key = (class.name.clone(), rotation.retires);
        let counted = match counts.get(&key) {
            Some(counted) => counted.clone(),
            None => (Instant::now(), dependents(context, class, rotation)?),
        };
        counts.insert(key, counted.clone());
        Some(with_dependents(by_clock, rotation, counted.1, clock::now()))
    }
}

fn dependents(context: &Context, class: &AutoTls, rotation: ForcedRotation) -> Option<Dependents> {
    let time = clock::now().max(rotation.retires);
    let of_class = |class: &AutoTls| {
        let mut pods = context.pods.yet_to_drop(&class.name, rotation.retires)?;
        let projected = context.pods.with_projected();
        pods.extend(projected.filter(|it| source_kept_beyond(time, it, class, rotation).is_some()));
        Some(pods)
    };
    let pods = map_classes_sharing_secret(context, class, of_class);
    let pods: Vec<_> = pods.into_iter().collect::<Option<_>>()?;
    let ids = pods.iter().flatten().map(|pod| &pod.id);
    let mut pods = BTreeSet::from_iter(ids.map(|id| Key::new(&id.namespace, &id.name)));
    let mut certificates = BTreeSet::new();
    for requested in
        map_classes_sharing_secret(context, class, |it| requested(context, it, rotation))
    {
        for (kind, key) in requested? {
            match kind {
                Kind::Pod => pods.insert(key),
                _ => certificates.insert((kind, key)),
            };
        }
    }
    Some(Dependents {
        pods: Tally::of(pods, Key::to_string),
        certificates: Tally::of(certificates, |(kind, key)| format!("{kind} {key}")),
    })
}

/// Those that have got the old CA through cert-manager. `None` while that is not known.
fn requested(
    context: &Context,
    class: &AutoTls,
    rotation: ForcedRotation,
) -> Option<Vec<(Kind, Key)>> {
    let now = clock::now();
    let all = match context.requesters.get() {
        Some(requesters) => requesters.dependents(class.name.as_str(), now),
        None => None,
    };
    let all = all.or_else(|| (!class.signs_requests).then(Vec::new))?;
    let trust = class
        .bundle(now)
        .map(|it| trust_digest(keyrail_pki::bundle(&it)));
    // Its time has only whole seconds, so its trust decides within the second of the withdrawal.
    let has_dropped = |it: &Held| {
        it.issued >= rotation.retires
            || (now >= rotation.retires && trust.as_ref() == Ok(&it.trust))
    };
    let lagging = all
        .into_iter()
        .filter(|it| !it.held.as_ref().is_some_and(has_dropped));
    Some(lagging.map(|it| (it.kind, it.key)).collect())
}

fn with_dependents(
    mut status: RotationStatus,
    rotation: ForcedRotation,
    Dependents { pods, certificates }: Dependents,
    now: Timestamp,
) -> RotationStatus {
    let count = |it: &Tally| it.count.try_into().unwrap_or(u32::MAX);
    status.dependent_pods = Some(count(&pods));
    status.dependent_certificates = Some(count(&certificates)).filter(|it| *it > 0);
    if status.phase != RotationPhase::Complete {
        return status;
    }
    status.withdrawn_at = Some(format!("{:.0}", rotation.retires));
    let are = match pods.count + certificates.count {
        0 => return status,
        1 => "is",
        _ => "are",
    };
    let counted = [(pods.count, "Pod"), (certificates.count, "certificate")].into_iter();
    let counted = counted
        .filter(|it| it.0 > 0)
        .map(|(count, noun)| match count {
            1 => format!("1 {noun}"),
            _ => format!("{count} {noun}s"),
        });
    let counted = Vec::from_iter(counted).join(" and ");
    let due = rotation.dropped_by.max(rotation.retires + LEAST_TIME);
    let next = match (now < due, certificates.count) {
        (true, _) => format!("and {are} to drop it by {due:.0}"),
        (false, 0) => format!("though that was to end by {due:.0}: restart what lags"),
        (false, _) => format!("though that was to end by {due:.0}: restart or renew what lags"),
    };
    let lagging = |it: Tally| Some(it.first).filter(|first| now >= due && !first.is_empty());
    RotationStatus {
        phase: RotationPhase::Replacing,
        message: format!("the old CA is withdrawn. {counted} may still depend on it, {next}"),
        lagging_pods: lagging(pods),
        lagging_certificates: lagging(certificates),
        ..status
    }
}

#[cfg(test)]
mod tests {
    use RotationPhase::{Complete, Publishing, Replacing};

    use super::*;

    #[test]
    fn a_rotation_is_complete_only_with_no_pod_left_and_names_those_that_are_late() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let rotation = ForcedRotation {
            began: at(0),
            signs_from: at(100),
            retires: at(200),
            dropped_by: at(300),
        };
        for (by_clock, count, now, expected) in [
            (Publishing, 2, 50, (Publishing, true, false)),
            (Replacing, 0, 150, (Replacing, true, false)),
            (Complete, 0, 200, (Complete, false, false)),
            (Complete, 2, 299, (Replacing, false, false)),
            (Complete, 2, 300, (Replacing, false, true)),
        ] {
            let first = vec!["shop/web".to_owned()];
            let status = RotationStatus::new("1", by_clock, "");
            let (some, none) = (Tally { count, first }, Tally::default());
            let with = |pods: &Tally, certificates: &Tally| {
                let (pods, certificates) = (pods.clone(), certificates.clone());
                with_dependents(
                    status.clone(),
                    rotation,
                    Dependents { pods, certificates },
                    at(now),
                )
            };
            let it = with(&none, &some);
            assert_eq!((it.phase, it.is_under_way(), it.is_late()), expected);
            let it = with(&some, &none);
            assert_eq!(it.dependent_pods, count.try_into().ok());
            let found = (it.phase, it.is_under_way(), it.lagging_pods.is_some());
            assert_eq!(found, expected, "{count} at {now}");
        }
    }
}
