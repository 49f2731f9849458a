//! What a Pod's owner is told of a program that holds old files.

use jiff::Timestamp;
use keyrail_api::pod::PodFacts;
use keyrail_node::watchdog::is_overdue;
use keyrail_volume::{Detail, Notice, Reason, keys};

use super::doubt::Doubt;
use crate::volumes::{Cause, Deadline, Record};

fn cause(Deadline { cause, by, .. }: &Deadline) -> String {
    match cause {
        Cause::Expiry => format!("its certificate expires at {by:.0}"),
        Cause::SignerGoes => format!("its certificate's CA is not trusted after {by:.0}"),
        Cause::NewCa => format!("a new CA signs from {by:.0}"),
        Cause::RootWithdrawn => "it trusts a CA that has been withdrawn".to_owned(),
        Cause::Source => "what its files are made from has changed".to_owned(),
    }
}

/// For a Pod that is replaced whatever it reads.
pub fn restart_set(deadline: &Deadline) -> Notice {
    let (time, cause) = (deadline.act_at, cause(deadline));
    let message = format_args!("the restart time is brought forward to {time:.0}, because {cause}");
    Notice::new(Reason::RestartHastened, message)
}

pub fn restart_planned(deadline: &Deadline, doubt: Option<Doubt<'_>>) -> Notice {
    let (renewal, signal) = (keys::RENEWAL, keys::RELOAD_SIGNAL);
    let vouch = format!("set {renewal} to in-place if all read them again, or set {signal}");
    let (finding, fix) = match doubt {
        None => (
            "the program was not seen to read its new files".to_owned(),
            format!("have it read them again, as with {signal}"),
        ),
        Some(Doubt::SubPath(name)) => (
            format!("container {name} mounts it by subPath, and cannot see its new files"),
            "mount the whole volume".to_owned(),
        ),
        Some(Doubt::Shared) => (
            "several containers mount it, and not all are known to have read its new files"
                .to_owned(),
            vouch,
        ),
        Some(Doubt::Probed(name)) => (
            format!("a probe of container {name} may be all that reads its new files"),
            vouch,
        ),
    };
    let (cause, time) = (cause(deadline), deadline.act_at);
    Notice::new(
        Reason::RestartPlanned,
        format_args!(
            "{finding}, and {cause}. So the Pod is due for a restart at {time:.0}. To avoid that, {fix}"
        ),
    )
}

pub fn files_changed() -> Notice {
    let fix = format!(
        "restart the Pod if it reads them only once, or set {} to restart",
        keys::RENEWAL
    );
    Notice::new(
        Reason::FilesChanged,
        format_args!("its files have changed, and the program may still hold the old ones: {fix}"),
    )
}

/// Set once a program has kept old files beyond the time at which that should have ended.
pub fn trouble(record: &Record, pod: &PodFacts, now: Timestamp) -> Option<Notice> {
    let deadline = record.holding.deadline?;
    let fix = match deadline.restarts {
        true => format!(
            "restart the Pod, which has been due for that since {:.0}. Its other Events may say why it is still there",
            deadline.act_at
        ),
        false => format!("restart the Pod, or set {} to auto", keys::RENEWAL),
    };
    let older = record.holding.key.older.as_ref();
    if let Some(expiry) = older.and_then(|it| it.expires_at).filter(|it| *it < now) {
        let message = format_args!(
            "its files are new, but the certificate that the program last read expired at {expiry:.0}: {fix}"
        );
        return Some(Notice::new(Reason::CertificateExpired, message));
    }
    let is_late = match deadline.restarts {
        true => is_overdue(deadline.act_at, deadline.by.max(deadline.act_at), now),
        false => deadline.act_at <= now,
    };
    let message = format!(
        "the program still holds old files, and {}: {fix}",
        cause(&deadline)
    );
    is_late.then(|| match pod.sub_path_container(&record.volume) {
        Some(it) => {
            let message = format_args!("container {} mounts it by subPath, so {message}", it.name);
            Notice::new(Reason::SubPathMount, message).with(Detail::Overdue)
        }
        None if pod.reload(&record.volume).is_some() => Notice::new(
            Reason::ReloadFailed,
            format_args!("in spite of its signal, {message}"),
        ),
        None => Notice::new(Reason::ProgramOutdated, message),
    })
}
