//! Tells a Pod's owner what happens to its volumes, in an Event and in the log.

use std::time::Duration;

use keyrail_api::pod;
use keyrail_kube::event::{Event, Kind, Recorder};
use keyrail_volume::{Notice, ObjectName, PodId};

/// No method waits, so none holds up a mount. Repeats are left out.
pub struct Events(pub(crate) Recorder);

impl Events {
    /// A warning that stands beside the volume's others.
    pub fn warn(&self, pod: &PodId, volume: &ObjectName, notice: &Notice) {
        self.record(Kind::Warning, None, pod, volume, notice);
    }

    /// For a lasting fault, whose words may keep changing. New words for the same reason are news
    /// only after `pause`.
    pub fn warn_of_lasting(
        &self,
        pause: Duration,
        pod: &PodId,
        volume: &ObjectName,
        notice: &Notice,
    ) {
        self.record(Kind::Warning, Some(pause), pod, volume, notice);
    }

    /// Says what the volume waits for now.
    pub fn warn_of_wait(&self, pod: &PodId, volume: &ObjectName, notice: &Notice) {
        self.record(Kind::Wait, None, pod, volume, notice);
    }

    /// Says that the volume's earlier warnings have ended.
    pub fn inform_of_recovery(&self, pod: &PodId, volume: &ObjectName, notice: &Notice) {
        self.record(Kind::Recovery, None, pod, volume, notice);
    }

    fn record(
        &self,
        kind: Kind,
        reworded_after: Option<Duration>,
        pod: &PodId,
        volume: &ObjectName,
        notice: &Notice,
    ) {
        let message = format!("volume {volume}: {notice}");
        let mut event = Event::new(kind, pod::reference(pod), &notice.reason, &message)
            .with_detail(notice.detail.clone());
        if let Some(pause) = reworded_after {
            event = event.reworded_after(pause);
        }
        if !self.0.record(event.of_part(volume)) {
            return;
        }
        match kind {
            Kind::Recovery => tracing::info!(%pod, "{message}"),
            _ => tracing::warn!(%pod, reason = notice.reason, "{message}"),
        }
    }
}
