//! The rules of the exchange with a node: what it says of a Pod, and how an outcome is put on the
//! wire.

use keyrail_api::pod::PodFacts;
use keyrail_messages::issue::{Issue, Verdict};
use keyrail_volume::{Notice, Reason};

use super::authorize::{Claimed, forbidden};
use crate::backend::{NotServed, Outcome};

pub fn claimed(question: &Issue) -> Claimed {
    Claimed {
        is_deleting: question.pod_is_deleting,
        has_ips: question.pod_has_ips,
        is_first_mount: !question.is_renewal,
    }
}

/// False if the node is first to be told that the Pod is being deleted.
pub fn node_knows_state(pod: &PodFacts, question: &Issue) -> Result<bool, NotServed> {
    match (pod.is_deleting, question.pod_is_deleting) {
        // A Pod that drains must stay valid. Only its node knows whether the volume is in use,
        // so it is believed.
        (true, false) => Ok(question.is_renewal),
        (false, true) => Err(forbidden("the Pod is not being deleted")),
        _ => Ok(true),
    }
}

/// The answer to `question`, from a class whose backend signs the node's key or else gives files.
pub fn of(
    outcome: Result<Outcome, NotServed>,
    question: &Issue,
    signs_callers_key: bool,
) -> Verdict {
    let waiting = if signs_callers_key {
        Verdict::Waiting
    } else {
        Verdict::WaitingForFiles
    };
    match outcome {
        Ok(Outcome::Issued(content, _)) => Verdict::Issued(content),
        Ok(Outcome::NeedsKey(key_type)) => Verdict::NeedsKey(key_type),
        Ok(Outcome::Unchanged) => Verdict::Unchanged,
        Ok(Outcome::Current {
            sources,
            password,
            mode,
        }) => Verdict::Current {
            sources,
            password,
            mode,
        },
        Ok(Outcome::Changed { by }) => Verdict::Changed { by },
        // A running Pod has its files. With a transient reason, its node asks again and writes
        // no Event.
        Err(NotServed::InProgress(cause)) if question.check.is_some() => {
            waiting(Notice::new(Reason::KeyrailUnavailable, cause))
        }
        Err(NotServed::InProgress(cause) | NotServed::Waiting(cause)) => waiting(cause),
        // After a refusal, the node would put a self-signed certificate where these files
        // belong.
        Err(NotServed::Refused(cause)) if question.pod_is_deleting && !signs_callers_key => {
            waiting(cause)
        }
        Err(NotServed::Refused(cause)) => Verdict::Refused(cause),
    }
}

#[cfg(test)]
mod tests {
    use keyrail_api::pod::PodView;
    use keyrail_messages::issue::Revision;
    use serde_json::{from_value, json};

    use super::*;
    use crate::front::authorize::check_can_have_secrets;

    fn question(pod_is_deleting: bool) -> Issue {
        let pod = json!({"namespace": "ns", "name": "web", "uid": "1"});
        from_value(
            json!({"token": "t", "pod": pod, "volume": "tls", "podIsDeleting": pod_is_deleting}),
        )
        .unwrap()
    }

    #[test]
    fn a_pod_is_served_only_in_the_state_that_its_node_says() {
        let volume = json!({"name": "tls", "csi": {"driver": keyrail_volume::DRIVER}});
        let pod = json!({"metadata": {"namespace": "ns", "name": "web", "uid": "1"}, "spec": {"volumes": [volume]}});
        let live = from_value::<PodView>(pod).unwrap().facts().unwrap();
        let deleting = PodFacts {
            is_deleting: true,
            ..live.clone()
        };
        let renewal = Issue {
            is_renewal: true,
            ..question(false)
        };
        for (pod, question, expected) in [
            (live.clone(), question(false), "Ok(true)"),
            (live.clone(), question(true), "not being deleted"),
            (
                PodFacts {
                    is_mirror: true,
                    ..live.clone()
                },
                question(false),
                "static Pod",
            ),
            (
                PodFacts {
                    is_mirror: true,
                    ..deleting.clone()
                },
                question(true),
                "static Pod",
            ),
            (
                PodFacts {
                    is_finished: true,
                    ..live
                },
                renewal.clone(),
                "has finished",
            ),
            (deleting.clone(), question(false), "Ok(false)"),
            (deleting.clone(), question(true), "Ok(true)"),
            (deleting.clone(), renewal, "Ok(true)"),
            (
                PodFacts {
                    is_finished: true,
                    ..deleting
                },
                question(true),
                "Ok(true)",
            ),
        ] {
            let outcome = check_can_have_secrets(&pod, claimed(&question))
                .and_then(|()| node_knows_state(&pod, &question));
            let outcome = format!("{outcome:?}");
            assert!(
                outcome.contains(expected),
                "{outcome} for {pod:?} and {question:?}"
            );
        }
    }

    #[test]
    fn a_node_is_told_whether_a_certificate_could_stand_in_and_whether_to_tell_the_pod() {
        let (mount, deleting) = (&question(false), &question(true));
        let check = &Issue {
            check: Some(Revision::default()),
            ..question(false)
        };
        let cause = || Notice::new(Reason::Forbidden, "because");
        for (not_served, question, signs_callers_key, variant, reason) in [
            (
                NotServed::Waiting(cause()),
                mount,
                true,
                "waiting",
                "Forbidden",
            ),
            (
                NotServed::Waiting(cause()),
                check,
                false,
                "waitingForFiles",
                "Forbidden",
            ),
            (
                NotServed::InProgress(cause()),
                mount,
                false,
                "waitingForFiles",
                "Forbidden",
            ),
            (
                NotServed::InProgress(cause()),
                check,
                false,
                "waitingForFiles",
                "KeyrailUnavailable",
            ),
            (
                NotServed::Refused(cause()),
                mount,
                false,
                "refused",
                "Forbidden",
            ),
            (
                NotServed::Refused(cause()),
                deleting,
                true,
                "refused",
                "Forbidden",
            ),
            (
                NotServed::Refused(cause()),
                deleting,
                false,
                "waitingForFiles",
                "Forbidden",
            ),
        ] {
            let verdict = of(Err(not_served), question, signs_callers_key);
            assert_eq!(
                json!(verdict),
                json!({variant: {"reason": reason, "message": "because"}})
            );
        }
    }
}
