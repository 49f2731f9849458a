//! Tells a Pod what became of its requests. An open request has no field that could say why.
//!
//! The Events have the form and the reasons of csi-node's, so `explain` reads both alike.

use std::time::Duration;

use keyrail_api::pod;
use keyrail_kube::event::{Event, Kind, Recorder};
use keyrail_volume::{Notice, Reason};

use super::case::Case;

/// For a message that changes while its reason stays, as one with a time in it does.
const REWORD_AFTER: Duration = Duration::from_secs(30);

pub fn waiting(recorder: &Recorder, case: &Case<'_>, cause: &Notice) {
    if !cause.is(Reason::Starting) {
        let wait = event(Kind::Wait, case, reason(case, cause), &cause.message);
        let wait = wait
            .of_part(&case.request.name)
            .with_detail(cause.detail.clone());
        recorder.record(wait.reworded_after(REWORD_AFTER));
    }
}

pub fn issued(recorder: &Recorder, case: &Case<'_>, warnings: &[Notice]) {
    let (reason, message) = (Reason::VolumeRecovered, "its certificate is renewed");
    let recovery = event(Kind::Recovery, case, reason.name(), message).of_part(&case.request.name);
    if case.is_renewal() && recorder.has_waited(&recovery) {
        recorder.record(recovery);
    }
    for Notice {
        reason, message, ..
    } in warnings
    {
        recorder.record(event(Kind::Warning, case, reason, message).shared(0));
    }
}

pub fn denied(recorder: &Recorder, case: &Case<'_>, cause: &Notice) {
    // No kubelet that runs the Pod waits for any other request.
    if case.volume().is_some() {
        let message = format!("its request is denied, so the Pod must be replaced: {cause}");
        recorder.record(event(Kind::Warning, case, reason(case, cause), &message));
    }
}

fn reason<'a>(case: &Case<'_>, cause: &'a Notice) -> &'a str {
    match case.is_renewal() {
        true => Reason::RenewalFailed.name(),
        false => &cause.reason,
    }
}

fn event(kind: Kind, case: &Case<'_>, reason: &str, message: &str) -> Event {
    let message = match case.volume() {
        Some(volume) => format!("volume {volume}: {message}"),
        None => message.to_owned(),
    };
    Event::new(kind, pod::reference(&case.request.pod), reason, message)
}
