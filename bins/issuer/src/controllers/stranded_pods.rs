//! Warns the Pods whose `podCertificate` may outlast its CA in a hurried rotation.
//!
//! csi-node renews a volume early when it is told to. Nothing makes the kubelet do that.

use std::{collections::HashSet, fmt, time::Duration};

use keyrail_api::pod::{self, PodFacts};
use keyrail_issuance::pod_certificate::{KUBELET_DELAY, Validity};
use keyrail_kube::run_fair_work_queue;
use keyrail_runtime::clock;
use keyrail_volume::{PodId, Reason};
use parking_lot::Mutex;

use crate::{
    backend::auto_tls::{AutoTls, ForcedRotation},
    context::Context,
};

/// Well within the hour for which Events are kept.
const REPEAT_EVERY_SECONDS: u64 = 600;

#[derive(Clone, PartialEq, Eq, Hash)]
struct Warning {
    pod: PodId,
    message: String,
    occasion: u64,
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "warn Pod {} of a CA rotation", self.pod)
    }
}

pub async fn reconcile(context: &Context) {
    let written = Mutex::new(HashSet::new());
    let due = || {
        let (mut warnings, mut written) = (warnings(context), written.lock());
        written.retain(|it| warnings.contains(it));
        warnings.retain(|it| !written.contains(it));
        Vec::from_iter(warnings)
    };
    let write = async |warning: &Warning| {
        let (pod, reporter) = (pod::reference(&warning.pod), &context.reporter);
        let event = reporter.warn_on(
            warning.occasion,
            &pod,
            Reason::RestartNeeded.name(),
            &warning.message,
        );
        event
            .await
            .map(|()| written.lock().insert(warning.clone()))
            .map(drop)
    };
    let never = async || std::future::pending().await;
    run_fair_work_queue(due, |it| it.pod.namespace.as_str(), never, write).await;
}

fn warnings(context: &Context) -> HashSet<Warning> {
    let (now, mut warnings) = (clock::now(), HashSet::new());
    let occasion = now.as_second().unsigned_abs() / REPEAT_EVERY_SECONDS;
    for class in context.classes.usable() {
        let Ok(class) = class.as_signer() else {
            continue;
        };
        let Some(rotation) = class.forced_rotation(now) else {
            continue;
        };
        for pod in context.pods.with_projected() {
            warnings.extend(message(&pod, class, rotation).map(|message| Warning {
                pod: pod.id.clone(),
                message,
                occasion,
            }));
        }
    }
    warnings
}

fn message(pod: &PodFacts, class: &AutoTls, rotation: ForcedRotation) -> Option<String> {
    let projected = pod.projected.as_ref().filter(|_| !pod.is_finished)?;
    // What has been signed since the rotation began is renewed before its CA goes.
    if projected.created > rotation.began.as_second() {
        return None;
    }
    let longest = class.settings.rotation_policy.longest_certificate();
    let renew_after = class.kubelets?.renew_after;
    let time_left = rotation
        .retires
        .duration_since(rotation.began)
        .unsigned_abs();
    let mut own = projected.sources.iter().filter(|it| it.class == class.name);
    let source = own.find(|it| held_for(it.longest.min(longest), renew_after) > time_left)?;
    Some(format!(
        "volume {}: the CA of SecretClass {} goes at {:.0}, and the kubelet may not renew before: \
         restart the Pod after {:.0}",
        source.volume, class.name, rotation.retires, rotation.signs_from
    ))
}

/// The longest that the kubelet keeps a certificate of this lifetime.
fn held_for(lifetime: Duration, renew_after: Option<Duration>) -> Duration {
    Validity::renewal(lifetime, renew_after) + KUBELET_DELAY
}
