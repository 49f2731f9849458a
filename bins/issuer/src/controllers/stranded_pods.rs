//! Warns the Pods whose `podCertificate` may outlast its CA in a hurried rotation.
//!
//! csi-node renews a volume early when it is told to. Nothing makes the kubelet do that.

use std::time::Duration;

use jiff::Timestamp;
use keyrail_api::{
    pod::{self, PodFacts},
    pod_certificate::Source,
};
use keyrail_issuance::pod_certificate::{KUBELET_DELAY, Validity};
use keyrail_kube::event::Event;
use keyrail_runtime::clock;
use keyrail_volume::Reason;
use tokio::time::sleep;

use crate::{
    backend::auto_tls::{AutoTls, ForcedRotation},
    context::Context,
};

/// While a rotation is under way, since Pods and their warnings come and go.
const LOOK_EVERY: Duration = Duration::from_secs(1);

pub async fn reconcile(context: &Context) {
    let mut changes = context.classes_changed.subscribe();
    loop {
        match warn(context) {
            true => sleep(LOOK_EVERY).await,
            false => changes.any().await,
        }
    }
}

/// Returns whether any signer's CA is being rotated.
fn warn(context: &Context) -> bool {
    let (now, mut is_rotating) = (clock::now(), false);
    for class in context.classes.usable() {
        let Ok(class) = class.as_signer() else {
            continue;
        };
        let Some(rotation) = class.forced_rotation().filter(|it| it.retires > now) else {
            continue;
        };
        is_rotating = true;
        for pod in context.pods.with_projected() {
            if let Some(message) = message(&pod, class, rotation) {
                let event = Event::warning(pod::reference(&pod.id), Reason::RestartNeeded, message);
                context.recorder.record(event);
            }
        }
    }
    is_rotating
}

fn message(pod: &PodFacts, class: &AutoTls, rotation: ForcedRotation) -> Option<String> {
    let source = source_kept_beyond(rotation.retires, pod, class, rotation)?;
    Some(format!(
        "volume {}: the CA of SecretClass {} goes at {:.0}, and the kubelet may not renew before: \
         restart the Pod after {:.0}",
        source.volume, class.name, rotation.retires, rotation.signs_from
    ))
}

/// A source that may still have a certificate of the old CA at `time`.
pub(super) fn source_kept_beyond<'a>(
    time: Timestamp,
    pod: &'a PodFacts,
    class: &AutoTls,
    rotation: ForcedRotation,
) -> Option<&'a Source> {
    // What has been signed since the rotation began is renewed before its CA goes.
    if pod.is_finished || pod.created_at > rotation.began {
        return None;
    }
    let longest = class.settings.rotation_policy.longest_certificate();
    let renew_after = class.kubelets?.renew_after;
    let time_left = time.duration_since(rotation.began).unsigned_abs();
    let mut sources = pod.certificate_sources().iter();
    sources.find(|it| {
        it.class == class.name && held_for(it.longest.min(longest), renew_after) > time_left
    })
}

/// The longest that the kubelet keeps a certificate of this lifetime.
fn held_for(lifetime: Duration, renew_after: Option<Duration>) -> Duration {
    Validity::renewal(lifetime, renew_after) + KUBELET_DELAY
}
