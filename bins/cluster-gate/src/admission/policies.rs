//! Applies the CreationGates that deny or warn, and checks CreationGates themselves.

use futures::future::join_all;
use keyrail_api::gate::{Action, CreationGate};
use keyrail_kube::Key;
use serde::Deserialize;

use super::{Answer, Request};
use crate::{
    gate::Gate,
    jobs::{Job, Tell},
    pods,
    policy::{BadPolicy, Policy},
    status,
    verdict::Verdict,
};

/// Judges by every policy that covers the object, because the API server shows only one webhook's denial.
pub(super) async fn review(gate: &Gate, request: &Request) -> Answer {
    let Request {
        subject,
        called_for,
        ..
    } = request;
    let mut policies = gate.covering(subject, called_for.as_deref());
    policies.retain(|policy| policy.action != Action::Hold);
    let own = (subject.about.kind == "Pod")
        .then(|| pods::references(&subject.object["spec"]))
        .flatten();
    let providers = &own.unwrap_or_default().providers;
    let verdicts = join_all(policies.iter().map(|policy| async move {
        gate.inventory
            .judge_now(
                &subject.about.namespace,
                &policy.needs(&subject.object),
                providers,
            )
            .await
    }))
    .await;

    let (mut denied, mut warned) = (Verdict::default(), Verdict::default());
    for (policy, verdict) in policies.iter().zip(&verdicts) {
        if policy.action == Action::Deny {
            &mut denied
        } else {
            &mut warned
        }
        .0
        .extend(verdict.0.iter().cloned());
        if !request.is_dry_run && called_for.as_ref() == Some(&policy.name) {
            note(gate, policy, request, verdict);
        }
    }
    let answer = Answer::warn(warned.lines());
    let (answer, about, fate, verdict) = match denied.is_met() {
        true => (
            answer,
            subject.about.clone(),
            "was admitted, though",
            warned,
        ),
        false => (
            answer.deny(&denied),
            subject.as_attempt(),
            "was denied:",
            denied,
        ),
    };
    if !verdict.is_met() && !request.is_dry_run {
        let message = format!(
            "{} {} {fate} {verdict}",
            about.kind,
            subject.as_attempt().name
        );
        for about in [about].into_iter().chain(subject.owner.clone()) {
            gate.outbox.post(Job::Tell(Tell::new(
                about,
                verdict.reason(),
                message.clone(),
            )));
        }
    }
    answer
}

/// Has the attempt listed in the policy's status, or an earlier one taken out.
fn note(gate: &Gate, policy: &Policy, request: &Request, verdict: &Verdict) {
    let attempt = status::blocked(policy, &request.subject.as_attempt(), verdict);
    let entry = gate.policies.get(&Key::global(&policy.name));
    if entry.is_some_and(|entry| {
        status::with_attempt(&entry.status, &attempt, jiff::Timestamp::now()).is_some()
    }) {
        gate.outbox.post(Job::Note {
            policy: policy.name.clone(),
            attempt,
        });
    }
}

pub(super) fn validate(Request { subject, old, .. }: &Request) -> Answer {
    // Removing a finalizer is an update too.
    if subject.object["spec"] == old["spec"] {
        return Answer::default();
    }
    let parsed = CreationGate::deserialize(&subject.object)
        .map_err(|_| BadPolicy::unreadable())
        .and_then(Policy::parse);
    Answer {
        denial: parsed.err().map(|faults| (400, faults.to_string())),
        ..Answer::default()
    }
}
