//! Applies the CreationGates that deny or warn, and checks CreationGates themselves.

use futures::future::join_all;
use keyrail_api::gate::{Action, CreationGate};
use keyrail_kube::Key;
use serde::Deserialize;

use super::{Request, Response};
use crate::{
    gate::Gate,
    jobs::{Job, WarningEvent},
    pods,
    policy::{BadPolicy, GatePolicy},
    status,
    verdict::Verdict,
};

/// Judges by every policy that covers the object, because the API server shows only one webhook's
/// denial.
pub(super) async fn review(gate: &Gate, request: &Request) -> Response {
    let Request {
        subject,
        webhook_policy,
        ..
    } = request;
    let mut policies = gate.covering(subject, webhook_policy.as_deref());
    policies.retain(|policy| policy.action != Action::Hold);
    let references = (subject.id.kind == "Pod")
        .then(|| pods::references(&subject.object["spec"]))
        .flatten();
    let providers = &references.unwrap_or_default().providers;
    let verdicts = join_all(policies.iter().map(|policy| async move {
        gate.inventory
            .judge_now(
                &subject.id.namespace,
                &policy.needs(&subject.object),
                providers,
            )
            .await
    }))
    .await;

    let (mut denied, mut warned) = (Verdict::default(), Verdict::default());
    for (policy, verdict) in policies.iter().zip(&verdicts) {
        let combined = if policy.action == Action::Deny {
            &mut denied
        } else {
            &mut warned
        };
        combined.0.extend(verdict.0.iter().cloned());
        if !request.is_dry_run && webhook_policy.as_ref() == Some(&policy.name) {
            record_attempt(gate, policy, request, verdict);
        }
    }
    let response = Response::warn(warned.lines());
    let (response, id, consequence, verdict) = match denied.is_met() {
        true => (response, subject.id.clone(), "admitted, though", warned),
        false => (
            response.deny(&denied),
            subject.as_attempt(),
            "denied:",
            denied,
        ),
    };
    if !verdict.is_met() && !request.is_dry_run {
        let name = subject.as_attempt().name;
        let message = format!("{} {name} was {consequence} {verdict}", id.kind);
        if let Some(owner) = subject.owner.clone() {
            // It names no Pod, so that all the replicas make one Event.
            let message = match id.kind.as_str() {
                "Pod" => format!("Its Pods are {consequence} {verdict}"),
                _ => message.clone(),
            };
            let event = WarningEvent::new(owner, verdict.reason(), message);
            gate.outbox.post(Job::WarnOwner(event));
        }
        let event = WarningEvent::new(id, verdict.reason(), message);
        gate.outbox.post(Job::Warn(event));
    }
    response
}

/// Queues a status update that lists this attempt, or removes an earlier one if this one passed.
fn record_attempt(gate: &Gate, policy: &GatePolicy, request: &Request, verdict: &Verdict) {
    let attempt = status::blocked(policy, &request.subject.as_attempt(), verdict);
    let entry = gate.policies.get(&Key::global(&policy.name));
    if entry.is_some_and(|entry| {
        status::with_attempt(&entry.status, &attempt, jiff::Timestamp::now()).is_some()
    }) {
        gate.outbox.post(Job::RecordAttempt {
            policy: policy.name.clone(),
            attempt,
        });
    }
}

/// Denies a CreationGate whose spec is invalid.
pub(super) fn validate(Request { subject, old, .. }: &Request) -> Response {
    // Allow updates that leave the spec alone, such as removing a finalizer from an invalid gate.
    if subject.object["spec"] == old["spec"] {
        return Response::default();
    }
    let parsed = CreationGate::deserialize(&subject.object)
        .map_err(|_| BadPolicy::unreadable())
        .and_then(GatePolicy::parse);
    Response {
        denial: parsed.err().map(|faults| (400, faults.to_string())),
        ..Response::default()
    }
}
