//! The list of blocked objects in a CreationGate's status. A denied object is never stored, so this
//! list is its only record.

use jiff::{SignedDuration, Timestamp};
use keyrail_api::gate::{Blocked, CreationGateStatus};

use crate::{policy::GatePolicy, subject::ObjectId, verdict::Verdict};

/// These limits keep a status far below the largest object that etcd accepts.
pub const MAX_LISTED: usize = 50;
const MAX_NEEDS: usize = 20;
const MAX_MESSAGE_LEN: usize = 2048;
/// One more than the longest valid name, so that truncating cannot make a name valid.
const MAX_NAME_LEN: usize = 254;

const REMEMBERED_FOR: SignedDuration = SignedDuration::from_hours(1);
const REFRESHED_AFTER: SignedDuration = SignedDuration::from_mins(10);

pub fn blocked(policy: &GatePolicy, id: &ObjectId, verdict: &Verdict) -> Blocked {
    let mut missing: Vec<_> = verdict.needs().take(MAX_NEEDS).cloned().collect();
    missing.iter_mut().for_each(|need| {
        need.name
            .truncate(need.name.ceil_char_boundary(MAX_NAME_LEN))
    });
    Blocked {
        kind: id.kind.clone(),
        namespace: id.namespace.clone(),
        name: id.name.clone(),
        message: message(verdict),
        missing,
        tried_at: None,
        observed_generation: policy.generation,
    }
}

fn message(verdict: &Verdict) -> String {
    let text = verdict.to_string();
    text[..text.floor_char_boundary(MAX_MESSAGE_LEN)].to_owned()
}

fn is_younger(entry: &Blocked, limit: SignedDuration, now: Timestamp) -> bool {
    let tried_at = entry.tried_at.as_ref().and_then(|text| text.parse().ok());
    tried_at.is_some_and(|tried_at| now.duration_since(tried_at) < limit)
}

/// The status with `attempt` recorded, or `None` if nothing changes. An attempt that lacked nothing
/// removes the object's earlier entry.
pub fn with_attempt(
    status: &CreationGateStatus,
    attempt: &Blocked,
    now: Timestamp,
) -> Option<CreationGateStatus> {
    let is_same = |it: &Blocked| {
        (&it.kind, &it.namespace, &it.name) == (&attempt.kind, &attempt.namespace, &attempt.name)
    };
    let has_changed = match status.blocked.iter().find(|it| is_same(it)) {
        Some(old) => {
            *attempt
                != Blocked {
                    tried_at: None,
                    ..old.clone()
                }
                || !is_younger(old, REFRESHED_AFTER, now)
        }
        None => !attempt.missing.is_empty(),
    };
    has_changed.then(|| {
        let new = (!attempt.missing.is_empty()).then(|| Blocked {
            tried_at: Some(format!("{now:.0}")),
            ..attempt.clone()
        });
        let others = status.blocked.iter().filter(|it| !is_same(it)).cloned();
        let blocked: Vec<_> = new.into_iter().chain(others).take(MAX_LISTED).collect();
        CreationGateStatus {
            blocked_count: count(blocked.len()),
            blocked,
            conditions: status.conditions.clone(),
        }
    })
}

pub fn count(number: usize) -> i32 {
    number.try_into().unwrap_or(i32::MAX)
}

/// Whether a listed attempt is recent, and was judged by the policy as it is now.
pub fn is_current(entry: &Blocked, policy: &GatePolicy, now: Timestamp) -> bool {
    entry.observed_generation >= policy.generation && is_younger(entry, REMEMBERED_FOR, now)
}

/// Updates a listed attempt from a new verdict: `None` once its needs are met, and unchanged if
/// some could not be checked.
pub fn revised(entry: &Blocked, verdict: &Verdict) -> Option<Blocked> {
    match verdict.is_complete() {
        _ if verdict.is_met() => None,
        true if verdict.needs().count() < entry.missing.len() => Some(Blocked {
            message: message(verdict),
            missing: verdict.needs().cloned().collect(),
            ..entry.clone()
        }),
        _ => Some(entry.clone()),
    }
}

#[cfg(test)]
mod tests {
    use keyrail_api::gate::{Kind, Need};

    use super::*;
    use crate::verdict::{Dependency, Unmet, judge};

    fn attempt(name: &str, missing: &[&str]) -> Blocked {
        Blocked {
            kind: "Widget".into(),
            namespace: "ns".into(),
            name: name.into(),
            message: String::new(),
            missing: missing
                .iter()
                .map(|name| Need::new(Kind::Secret, *name, "me"))
                .collect(),
            tried_at: None,
            observed_generation: 1,
        }
    }

    #[test]
    fn repeats_are_folded_and_a_success_clears_them() {
        let (empty, start) = (CreationGateStatus::default(), Timestamp::UNIX_EPOCH);
        assert_eq!(with_attempt(&empty, &attempt("a", &[]), start), None);
        let listed = with_attempt(&empty, &attempt("a", &["s"]), start).unwrap();
        for (again, minutes, count) in [
            (attempt("a", &["s"]), 9, None),
            (attempt("a", &["s"]), 10, Some(1)),
            (attempt("a", &["t"]), 0, Some(1)),
            (attempt("b", &["s"]), 0, Some(2)),
            (attempt("a", &[]), 0, Some(0)),
        ] {
            let after = with_attempt(&listed, &again, start + SignedDuration::from_mins(minutes));
            assert_eq!(after.map(|status| status.blocked_count), count, "{again:?}");
        }
    }

    #[test]
    fn the_newest_attempts_are_kept() {
        let add = |status, n: usize| {
            with_attempt(
                &status,
                &attempt(&n.to_string(), &["s"]),
                Timestamp::UNIX_EPOCH,
            )
            .unwrap()
        };
        let status = (0..60).fold(CreationGateStatus::default(), add);
        assert_eq!(
            (status.blocked.len(), status.blocked[0].name.as_str()),
            (MAX_LISTED, "59")
        );
    }

    #[test]
    fn an_attempt_is_listed_until_its_last_need_is_seen() {
        let entry = attempt("a", &["s", "t"]);
        for (t, left) in [
            (Err(Unmet::Absent), Some(1)),
            (Err(Unmet::Pending), Some(2)),
            (Ok(Default::default()), None),
        ] {
            let look_up = |dependency: &Dependency| {
                if dependency.name.as_str() == "t" {
                    t.clone()
                } else {
                    Ok(Default::default())
                }
            };
            assert_eq!(
                revised(&entry, &judge("ns", &entry.missing, &[], look_up))
                    .map(|it| it.missing.len()),
                left
            );
        }
    }
}
