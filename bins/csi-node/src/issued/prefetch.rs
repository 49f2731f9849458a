//! Prefetches a new Pod's certificates before the kubelet asks for them.
//!
//! This is only an optimisation. It tries once and reports no failure. If its result may be stale,
//! the mount asks again.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use keyrail_api::pod::{PodFacts, PodVolume};
use keyrail_bus::TraceId;
use keyrail_fair::{Budget, Reservation};
use keyrail_messages::classes::SpreadChange;
use keyrail_node::issuer::{IssueRequest, Issued, IssuerClient};
use keyrail_pki::PrivateKey;
use keyrail_runtime::{Metrics, clock};
use keyrail_volume::{
    ObjectName, PodId,
    options::{Options, PasswordSource},
};
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tokio::sync::{
    broadcast::{self, error::TryRecvError},
    watch,
};
use tokio_util::task::AbortOnDropHandle;

use crate::context::Context;

/// The greatest age of a prefetched certificate, which bounds the harm of a lost notification. A
/// kubelet seldom needs a tenth of this.
const USABLE_FOR: Duration = Duration::from_secs(30);
/// A Pod can declare volumes that it never mounts, and must not use up the node's keys with them.
const MOST_FOR_ONE_POD: usize = 8;
/// The most prefetches that are kept at once. One namespace may have 256 of them.
const MOST: u64 = 384;

pub struct Prefetch {
    context: Arc<Context>,
    issuer: Arc<IssuerClient>,
    is_enabled: bool,
    /// A Pod's entry stays after its volumes are taken, so that a later change of the Pod starts no
    /// second prefetch.
    begun: Mutex<HashMap<PodId, HashMap<ObjectName, AbortOnDropHandle<Attempt>>>>,
    budget: Budget,
    used: Counter,
}

struct Attempt {
    /// After a failure, the mount can still use the key.
    outcome: Result<Issued, Option<PrivateKey>>,
    began: Timestamp,
    class_changes: broadcast::Receiver<SpreadChange>,
    connections: watch::Receiver<()>,
    _reservation: Reservation,
}

impl Prefetch {
    pub fn new(
        context: Arc<Context>,
        issuer: Arc<IssuerClient>,
        is_enabled: bool,
        metrics: &Metrics,
    ) -> Self {
        let used = metrics.add(
            "head_starts",
            "Mounts whose certificate was there already",
            Counter::default(),
        );
        Self {
            context,
            issuer,
            is_enabled,
            begun: Mutex::default(),
            budget: Budget::new(MOST),
            used,
        }
    }

    /// Begins an attempt for each volume of a new Pod, and forgets Pods that are no longer new.
    pub async fn run(&self) {
        let pods = &self.context.pods;
        let mut changes = pods.changes();
        loop {
            let changed = changes.next().await;
            let mut begun = self.begun.lock();
            begun.retain(|pod, _| pods.cached(pod).is_some_and(|pod| is_new(&pod)));
            if let Some(pod) = changed
                .and_then(|key| pods.named(&key))
                .filter(|pod| self.is_enabled && is_new(pod))
            {
                let attempts = pod
                    .volumes
                    .iter()
                    .filter_map(|it| Some((it.name.clone(), self.begin(&pod, it)?)));
                begun
                    .entry(pod.id.clone())
                    .or_insert_with(|| attempts.take(MOST_FOR_ONE_POD).collect());
            }
        }
    }

    fn begin(&self, pod: &PodFacts, volume: &PodVolume) -> Option<AbortOnDropHandle<Attempt>> {
        let reservation = self.budget.reserve(pod.id.namespace.as_str(), 1).ok()?;
        let options = pod
            .options(volume)
            .ok()
            .filter(|options| self.depends_only_on_class(options))?;
        let (issuer, pod, volume) = (self.issuer.clone(), pod.id.clone(), volume.name.clone());
        let bus = self.context.bus.clone();
        let attempt = async move {
            let began = clock::now();
            let class_changes = issuer.class_changes();
            let connections = bus.connections();
            let mut request = IssueRequest::new(&pod, &volume, &options);
            let outcome = issuer.for_live_pod(&mut request).await;
            // Drop the permit: the result may be kept for long, and must not block the
            // namespace's other questions.
            let outcome = outcome
                .map(|issued| Issued {
                    permit: None,
                    ..issued
                })
                .map_err(|_| request.key);
            tracing::debug!(%pod, %volume, is_served = outcome.is_ok(), "asked ahead");
            Attempt {
                outcome,
                began,
                class_changes,
                connections,
                _reservation: reservation,
            }
        };
        let span = tracing::info_span!("head_start", trace = tracing::field::Empty);
        Some(AbortOnDropHandle::new(tokio::spawn(TraceId::follow(
            span, attempt,
        ))))
    }

    /// Whether a prefetched answer can be trusted to stay current, and costs nothing if it is never
    /// used.
    ///
    /// Only a change of the class is announced, and not one of a listener or a password Secret.
    /// Backends that give files create principals or Certificates when they are asked.
    fn depends_only_on_class(&self, options: &Options) -> bool {
        self.issuer.gives_certificates(&options.class)
            && options.listener_volumes().next().is_none()
            && matches!(options.output.password, PasswordSource::Typed(_))
    }

    /// The answer to `request`, if it is as good as a new one. Otherwise `request` may at least get
    /// the key.
    pub async fn take(&self, pod: &PodFacts, request: &mut IssueRequest<'_>) -> Option<Issued> {
        let attempt = self
            .begun
            .lock()
            .entry(pod.id.clone())
            .or_default()
            .remove(request.volume)?;
        let mut attempt = attempt.await.ok()?;
        let is_current = is_new(pod)
            && self.context.bus.connected().cause().is_none()
            && !attempt.may_be_stale(request.options);
        request.key = match attempt.outcome {
            Ok(issued)
                if is_current
                    && is_young(attempt.began, issued.content.times.expires_at, clock::now()) =>
            {
                self.used.inc();
                return Some(issued);
            }
            Ok(issued) => issued.key,
            Err(key) => key,
        };
        None
    }
}

impl Attempt {
    fn may_be_stale(&mut self, options: &Options) -> bool {
        loop {
            match self.class_changes.try_recv() {
                Ok(heard) if heard.change.class != options.class => {}
                Err(TryRecvError::Empty) => return self.connections.has_changed().unwrap_or(true),
                _ => return true,
            }
        }
    }
}

/// A Pod gets its IP after its volumes.
pub fn is_new(pod: &PodFacts) -> bool {
    pod.ips.is_empty() && !pod.is_deleting && !pod.is_finished
}

/// Whether a prefetched certificate is recent enough to use. At most 1% of its lifetime may have
/// passed.
fn is_young(began: Timestamp, expiry: Option<Timestamp>, now: Timestamp) -> bool {
    let age = now.duration_since(began);
    Duration::try_from(age).is_ok_and(|age| age <= USABLE_FOR)
        && expiry.is_some_and(|expiry| age <= expiry.duration_since(began) / 100)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_is_used_only_while_its_age_cannot_matter() {
        let at = |second| Timestamp::from_second(second).unwrap();
        for (expiry, now, is_used) in [
            (Some(86_400), 30, true),
            (Some(86_400), 31, false),
            (Some(300), 3, true),
            (Some(300), 4, false),
            (Some(86_400), -1, false),
            (None, 0, false),
        ] {
            assert_eq!(
                is_young(at(0), expiry.map(at), at(now)),
                is_used,
                "{expiry:?} at {now}"
            );
        }
    }
}
