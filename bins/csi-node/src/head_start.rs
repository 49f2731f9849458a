//! Fetches a new Pod's certificates before the kubelet asks for them.
//!
//! This only ever saves time. It tries once, says nothing of a failure, and at any doubt leaves the mount to ask anew.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use keyrail_api::pod::{PodFacts, PodVolume};
use keyrail_bus::{TraceId, classes::ClassChanged};
use keyrail_pki::PrivateKey;
use keyrail_runtime::Metrics;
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

use crate::{
    content::Material,
    pods::Pods,
    source::{Order, Source},
};

/// Bounds the harm of news that was lost. A kubelet seldom needs a tenth of this.
const USABLE_FOR: Duration = Duration::from_secs(30);
/// A Pod can declare volumes that it never mounts, and must not use up the node's keys with them.
const MOST_FOR_ONE_POD: usize = 8;

pub struct HeadStart {
    source: Arc<Source>,
    /// A Pod stays here with no volumes left, so that its later changes begin nothing.
    begun: Mutex<HashMap<PodId, HashMap<ObjectName, AbortOnDropHandle<Attempt>>>>,
    used: Counter,
}

struct Attempt {
    /// Without material, the key is still good.
    outcome: Result<Material, Option<PrivateKey>>,
    began: Timestamp,
    class_news: broadcast::Receiver<ClassChanged>,
    connections: watch::Receiver<()>,
}

impl HeadStart {
    pub fn new(source: Arc<Source>, metrics: &Metrics) -> Self {
        let used = metrics.add(
            "head_starts",
            "Mounts whose certificate was there already",
            Counter::default(),
        );
        Self {
            source,
            begun: Mutex::default(),
            used,
        }
    }

    /// With `is_wanted` false it begins nothing, and only forgets Pods.
    pub async fn follow(&self, pods: &Pods, is_wanted: bool) {
        let mut changes = pods.changes();
        loop {
            let changed = changes.next().await;
            let mut begun = self.begun.lock();
            begun.retain(|pod, _| pods.cached(pod).is_some_and(|pod| is_new(&pod)));
            if let Some(pod) = changed
                .and_then(|key| pods.named(&key))
                .filter(|pod| is_wanted && is_new(pod))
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
        let options = pod
            .options(volume)
            .ok()
            .filter(|options| self.depends_only_on_class(options))?;
        let (source, pod, volume) = (self.source.clone(), pod.id.clone(), volume.name.clone());
        let attempt = async move {
            let (began, class_news, connections) = (
                Timestamp::now(),
                source.class_news(),
                source.bus.connections(),
            );
            let mut order = Order::new(&pod, &volume, &options);
            let outcome = source.for_live_pod(&mut order).await.map_err(|_| order.key);
            tracing::debug!(%pod, %volume, is_served = outcome.is_ok(), "asked ahead");
            Attempt {
                outcome,
                began,
                class_news,
                connections,
            }
        };
        let span = tracing::info_span!("head_start", trace = tracing::field::Empty);
        Some(AbortOnDropHandle::new(tokio::spawn(TraceId::follow(
            span, attempt,
        ))))
    }

    /// Of other changes we would not hear, and other backends act on a question: they create principals and Certificates.
    fn depends_only_on_class(&self, options: &Options) -> bool {
        self.source.gives_certificates(&options.class)
            && options.listener_volumes().next().is_none()
            && matches!(options.output.password, PasswordSource::Typed(_))
    }

    /// The material for `order`, if it is as good as new. Otherwise the order may gain a key.
    pub async fn take(&self, pod: &PodFacts, order: &mut Order<'_>) -> Option<Material> {
        let attempt = self
            .begun
            .lock()
            .entry(pod.id.clone())
            .or_default()
            .remove(order.volume)?;
        let mut attempt = attempt.await.ok()?;
        let is_current = is_new(pod)
            && self.source.bus.connected().cause().is_none()
            && !attempt.has_news(order.options);
        order.key = match attempt.outcome {
            Ok(material)
                if is_current
                    && is_young(
                        attempt.began,
                        material.content.times.expires_at,
                        Timestamp::now(),
                    ) =>
            {
                self.used.inc();
                return Some(material);
            }
            Ok(material) => material.key,
            Err(key) => key,
        };
        None
    }
}

impl Attempt {
    fn has_news(&mut self, options: &Options) -> bool {
        loop {
            match self.class_news.try_recv() {
                Ok(change) if change.class != options.class => {}
                Err(TryRecvError::Empty) => return self.connections.has_changed().unwrap_or(true),
                _ => return true,
            }
        }
    }
}

/// A Pod gets its IP after its volumes.
fn is_new(pod: &PodFacts) -> bool {
    pod.ips.is_empty() && !pod.is_deleting && !pod.is_finished
}

/// The Pod must not miss more than a hundredth of the lifetime that it asked for.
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
