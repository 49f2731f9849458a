//! inotify cannot say who opened a file. This says when it need not have been the program.

use keyrail_api::pod::{Container, PodFacts};

use crate::volumes::Record;

/// Why a container may hold old files, though the new ones have been opened.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Doubt<'a> {
    /// This container keeps the file that it was started with.
    SubPath(&'a str),
    /// Another container may have opened them.
    Shared,
    /// A probe of this container may have.
    Probed(&'a str),
}

pub fn of<'a>(record: &Record, pod: &'a PodFacts, sends_signals: bool) -> Option<Doubt<'a>> {
    let (volume, swap) = (&record.volume, record.swap.as_ref()?);
    let mounting = || {
        pod.containers
            .iter()
            .filter(|it| it.mounts_of(volume).next().is_some())
    };
    // One that is not shown as running may run all the same.
    let is_old = |it: &&Container| it.run.as_ref().is_none_or(|run| run.started_at <= swap.at);
    let old = || mounting().filter(is_old);
    if let Some(container) = old().find(|it| it.has_sub_path_of(volume)) {
        return Some(Doubt::SubPath(&container.name));
    }
    let all_have_been_told = pod.reload(volume).is_some_and(|reload| {
        // Whoever names the containers to signal vouches for the others.
        let is_meant = |it: &&Container| it.is_signalled(volume, &reload);
        let can_tell = sends_signals && mounting().any(|it| is_meant(&it));
        can_tell && old().filter(is_meant).all(|it| swap.has_reached(&it.name))
    });
    let first = old().next().filter(|_| !all_have_been_told)?;
    match mounting().count() {
        1 if first.mounts_of(volume).any(|it| it.is_probed) => Some(Doubt::Probed(&first.name)),
        1 => None,
        _ => Some(Doubt::Shared),
    }
}
