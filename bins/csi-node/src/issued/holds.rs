//! What the restarter and the issuer are told of a Pod's programs.

use std::sync::Arc;

use jiff::Timestamp;
use keyrail_api::pod::{Holds, PodFacts, RESTART_ANNOTATION};
use keyrail_messages::follow::Trust;
use keyrail_node::{classes::Sources, issuer::IssuerClient};
use keyrail_volume::{Effect, Notice, Reason, Step, options::Renewal};

use super::trouble::Examiner;
use crate::volumes::{Cause, Record};

/// `records` are those of the Pod's volumes. `None` if nobody needs to know anything.
pub fn of(
    issuer: &IssuerClient,
    examiner: &Examiner,
    pod: &PodFacts,
    records: &[Arc<Record>],
) -> Option<Holds> {
    let state = |record: &Record| {
        Some(
            issuer
                .classes
                .state(record.class.as_ref()?, &pod.id.namespace),
        )
    };
    let mut holds = from_records(records, |record| state(record)?.trust);
    let is_timed = records.iter().any(|it| it.restart_at().is_some())
        || pod
            .annotations
            .keys()
            .any(|key| key.starts_with(RESTART_ANNOTATION));
    if !is_timed {
        let dropped = holds.dropped;
        return (!dropped.is_empty()).then(|| Holds {
            dropped,
            ..Holds::default()
        });
    }
    let failures = records.iter().filter_map(|it| examiner.failure(&it.target));
    holds.obstacle = failures.filter(stops_a_mount).map(|it| it.reason).min();
    // After a start of csi-node, an obstacle has not gone just because nobody has met it yet.
    let is_served =
        |it: &Arc<Record>| state(it).is_some_and(|it| matches!(it.sources, Sources::Known(_)));
    if holds.obstacle.is_none() && !records.iter().all(is_served) {
        holds.obstacle = Holds::of(&pod.annotations).and_then(|it| it.obstacle);
    }
    Some(holds)
}

/// Other failures are of this Pod or node alone. A reason of a newer release may stop a mount.
fn stops_a_mount(failure: &Notice) -> bool {
    let effect = Reason::named(&failure.reason).map(Reason::effect);
    matches!(effect, None | Some(Effect::Blocks(Step::Class | Step::Bus)))
}

/// When the certificate that the program holds expires, or loses its CA.
fn valid_until(record: &Record, trust: Option<&Trust>) -> Option<Timestamp> {
    let signer = match &record.holding.key.older {
        Some(older) => older.signer.as_deref(),
        None => record.revision.signer(),
    };
    let ca_goes = trust
        .zip(signer)
        .and_then(|(trust, it)| match trust.ca(it) {
            Some(ca) => Some(ca.retires),
            None => trust.last_withdrawal().map(|it| it.at),
        });
    // While the class is unknown, only the record has that time.
    let noted = record
        .holding
        .deadline
        .filter(|it| it.cause == Cause::SignerGoes);
    let times = [record.held_expiry(), ca_goes, noted.map(|it| it.by)];
    times.into_iter().flatten().min()
}

fn from_records(records: &[Arc<Record>], trust: impl Fn(&Record) -> Option<Arc<Trust>>) -> Holds {
    let restarts = |it: &&Arc<Record>| it.renewal == Renewal::Restart || it.restart_at().is_some();
    let ends = records.iter().filter(restarts);
    let valid_until = ends
        .filter_map(|it| valid_until(it, trust(it).as_deref()))
        .min();
    let mut dropped = std::collections::BTreeMap::<_, Option<Timestamp>>::new();
    for record in records {
        let (class, own) = (record.class.as_ref(), record.holding.dropped);
        let all = dropped.entry(class).or_insert(own);
        *all = own.min(*all);
    }
    let dropped = dropped.into_iter();
    Holds {
        valid_until,
        obstacle: None,
        dropped: dropped
            .filter_map(|(class, time)| Some((class?.to_string(), time?)))
            .collect(),
    }
}
