//! Notices each change of a class, and tells the controllers, the metrics and the nodes. Between
//! changes it sleeps.
//!
//! What a replica finds at its start is not announced, since that is no news to the nodes.

use std::{collections::HashMap, future::pending, time::Duration};

use jiff::Timestamp;
use keyrail_bus::Bus;
use keyrail_messages::classes::ClassChanged;
use keyrail_runtime::{Metrics, clock};
use keyrail_volume::{ObjectName, Reason};
use prometheus_client::metrics::{family::Family, gauge::Gauge};
use tokio::time::{Instant, sleep, sleep_until};

use crate::{context::Context, notifications::differences};

/// Each look has every controller look at every class, so a burst of changes shares one.
const BETWEEN_LOOKS: Duration = Duration::from_millis(100);
/// A safety net, as every Kubernetes controller has.
const RESYNC: Duration = Duration::from_secs(600);
/// By this long after a look, all who need a watch have read it again.
const CLOSE_UNUSED_AFTER: Duration = Duration::from_secs(30);

type PerClass = Family<[(&'static str, String); 1], Gauge>;

#[derive(PartialEq)]
struct State {
    generation: Option<i64>,
    fingerprint: String,
    /// The reason why the class cannot serve.
    fault: Option<String>,
    last_expiry: Option<Timestamp>,
    /// `None` if it follows none.
    stale_bundles: Option<usize>,
}

impl State {
    fn has_fault(&self, reason: Reason) -> bool {
        self.fault.as_deref() == Some(reason.name())
    }
}

pub async fn run(context: &Context, bus: &Bus, metrics: &Metrics) {
    let expiries = metrics.add(
        "ca_expiry_timestamp_seconds",
        "When each class's last CA expires",
        PerClass::default(),
    );
    let losses = metrics.add(
        "ca_lost",
        "Classes whose CA is gone from its Secret",
        PerClass::default(),
    );
    let stale = metrics.add(
        "stale_bundles",
        "Bundles of other clusters that each class cannot fetch",
        PerClass::default(),
    );
    let (mut objects, mut inputs) = (
        context.classes.changes(),
        context.inputs_changed.subscribe(),
    );
    context.classes.until_loaded().await;
    let (mut classes, mut unswept_look) = (HashMap::new(), None::<Instant>);
    loop {
        let (began, now) = (Instant::now(), clock::now());
        unswept_look.get_or_insert(began);
        // Before the states, so that what changes while they are read is looked at again.
        let next = next_milestone(context, now);
        for class in differences(&mut classes, states(context)) {
            let state = classes.get(&class);
            let is_lost = state.is_some_and(|it| it.has_fault(Reason::CaLost));
            set(&losses, &class, is_lost.then_some(1));
            let expiry = state.and_then(|it| it.last_expiry);
            set(&expiries, &class, expiry.map(Timestamp::as_second));
            let count = state.and_then(|it| it.stale_bundles?.try_into().ok());
            set(&stale, &class, count);
            if context.notifications_started.initialized() {
                let namespace = None;
                bus.report(&ClassChanged { class, namespace }).await;
            }
        }
        if !classes.values().any(|it| it.has_fault(Reason::Starting)) {
            let _ = context.notifications_started.set(());
        }
        context.classes_changed.raise();
        sleep(BETWEEN_LOOKS).await;
        let sweep = async {
            while let Some(look) = unswept_look {
                sleep_until(look + CLOSE_UNUSED_AFTER).await;
                context.backends.close_unused_watches(look);
                // A later look may have been the first to do without a watch.
                unswept_look = (began > look).then_some(began);
            }
            pending().await
        };
        tokio::select! {
            biased;
            () = sweep => {}
            () = objects.any() => {}
            () = inputs.any() => {}
            () = clock::sleep_until(next) => {}
        }
    }
}

fn next_milestone(context: &Context, now: Timestamp) -> Timestamp {
    let classes = context.classes.usable();
    let all = classes.iter().flat_map(|it| it.backend.milestones(now));
    // Some conditions hold only after their time, and not at it.
    all.filter(|time| *time >= now)
        .fold(now + RESYNC, Timestamp::min)
}

fn states(context: &Context) -> HashMap<ObjectName, State> {
    let entries = context.classes.entries().into_iter().filter_map(|entry| {
        let (class, health) = (
            entry.class.as_ref().ok(),
            entry.class.clone().and_then(|it| it.health()),
        );
        let state = State {
            generation: entry.generation,
            fingerprint: class.map(|it| it.backend.fingerprint()).unwrap_or_default(),
            fault: health.err().map(|cause| cause.reason),
            last_expiry: class.and_then(|it| it.ca()?.expires_at()),
            stale_bundles: class
                .and_then(|it| it.ca().filter(|it| !it.endpoints.is_empty()))
                .map(|it| it.stale_bundles().len()),
        };
        Some((entry.name.parse().ok()?, state))
    });
    entries.collect()
}

fn set(gauges: &PerClass, class: &ObjectName, value: Option<i64>) {
    let labels = [("class", class.to_string())];
    match value {
        Some(value) => _ = gauges.get_or_create(&labels).set(value),
        None => _ = gauges.remove(&labels),
    }
}
