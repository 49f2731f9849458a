//! Notifies the nodes of changes in what classes give, so that they check their volumes.
//!
//! What a replica finds at its start is not announced, or every volume would be checked at once.

mod announcer;

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
    time::Duration,
};

use keyrail_messages::classes::ClassChanged;
use keyrail_runtime::Metrics;
use keyrail_volume::{ObjectName, Reason};
use prometheus_client::metrics::{family::Family, gauge::Gauge};
use tokio::time::{Instant, sleep, timeout_at};

pub use self::announcer::Announcer;
use crate::{backend::cert_manager::objects::Holder, context::Context};

/// Trust also changes by time alone, so classes are polled.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

type PerClass = Family<[(&'static str, String); 1], Gauge>;

#[derive(PartialEq)]
struct State {
    generation: Option<i64>,
    fingerprint: String,
    /// The reason why the class cannot serve.
    fault: Option<String>,
    is_ca_lost: bool,
}

pub async fn send(context: &Context, announcer: &Announcer<'_>, metrics: &Metrics) {
    tokio::join!(
        announce_classes(context, announcer, metrics),
        announce_secrets(context, announcer),
        announce_certificates(context, announcer)
    );
}

/// Announces each class whose content or health changes. Looking at them also keeps their watches
/// open.
async fn announce_classes(context: &Context, announcer: &Announcer<'_>, metrics: &Metrics) {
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
    context.classes.until_loaded().await;
    context.until(|| !context.is_reading_sources()).await;
    let mut classes = HashMap::new();
    loop {
        for class in differences(&mut classes, states(context)) {
            let is_lost = classes.get(&class).is_some_and(|state| state.is_ca_lost);
            set(&losses, &class, is_lost.then_some(1));
            set(&expiries, &class, last_expiry(context, &class));
            if context.notifications_started.initialized() {
                announcer
                    .send(ClassChanged {
                        class,
                        namespace: None,
                    })
                    .await;
            }
        }
        let _ = context.notifications_started.set(());
        context.backends.close_unused_watches();
        sleep(POLL_INTERVAL).await;
    }
}

fn states(context: &Context) -> HashMap<ObjectName, State> {
    let entries = context.classes.entries().into_iter().filter_map(|entry| {
        let health = entry.class.clone().and_then(|class| class.health());
        let state = State {
            generation: entry.generation,
            fingerprint: entry
                .class
                .as_ref()
                .map(|class| class.backend.fingerprint())
                .unwrap_or_default(),
            is_ca_lost: health.as_ref().is_err_and(|cause| cause.is(Reason::CaLost)),
            fault: health.err().map(|cause| cause.reason),
        };
        Some((entry.name.parse().ok()?, state))
    });
    entries.collect()
}

fn last_expiry(context: &Context, class: &ObjectName) -> Option<i64> {
    let class = context.classes.get(class).ok()?;
    Some(class.ca()?.expires_at()?.as_second())
}

fn set(gauges: &PerClass, class: &ObjectName, value: Option<i64>) {
    let labels = [("class", class.to_string())];
    match value {
        Some(value) => _ = gauges.get_or_create(&labels).set(value),
        None => _ = gauges.remove(&labels),
    }
}

async fn announce_secrets(context: &Context, announcer: &Announcer<'_>) {
    let search = &context.backends.search;
    search.secrets.until_loaded().await;
    let mut changes = search.secrets.changes();
    let mut secrets = search.versions();
    loop {
        changes.any().await;
        for (class, namespace) in differences(&mut secrets, search.versions()) {
            if let Some(change) = secret_change(context, &class, &namespace) {
                announcer.send(change).await;
            }
        }
        sleep(POLL_INTERVAL).await;
    }
}

fn secret_change(context: &Context, class: &str, namespace: &str) -> Option<ClassChanged> {
    let (class, namespace) = (
        context.classes.get(&class.parse().ok()?).ok()?,
        namespace.parse().ok()?,
    );
    match &class.backend.capabilities().search?.namespace {
        None => Some(ClassChanged {
            class: class.name.clone(),
            namespace: Some(namespace),
        }),
        Some(searched) => (*searched == namespace).then(|| ClassChanged {
            class: class.name.clone(),
            namespace: None,
        }),
    }
}

/// Announces each cert-manager Certificate or Secret that changes, so that renewals reach volumes
/// at once.
async fn announce_certificates(context: &Context, announcer: &Announcer<'_>) {
    let watched = context.backends.cert_manager.watched().await;
    tokio::join!(
        watched.certificates.until_loaded(),
        watched.secrets.until_loaded()
    );
    let (mut of_certificates, mut of_secrets) =
        (watched.certificates.changes(), watched.secrets.changes());
    let mut next = async || {
        tokio::select! {
            key = of_certificates.next() => key,
            key = of_secrets.next() => key,
        }
    };
    loop {
        let mut changed = HashSet::from([next().await]);
        // Batched, so that a tenant's many changes are one notification.
        let until = Instant::now() + POLL_INTERVAL;
        while let Ok(key) = timeout_at(until, next()).await {
            changed.insert(key);
        }
        let affected = watched
            .secrets
            .select(|key, _| changed.contains(&None) || changed.contains(&Some(key.clone())));
        let changes = affected.iter().filter_map(|(key, secret)| {
            Some(ClassChanged {
                class: Holder::of(&secret.metadata)?.class,
                namespace: key.namespace.parse().ok(),
            })
        });
        for change in HashSet::<_>::from_iter(changes) {
            announcer.send(change).await;
        }
    }
}

/// Replaces `before`, and returns the keys that came, went or changed.
fn differences<K: Clone + Eq + Hash, V: PartialEq>(
    before: &mut HashMap<K, V>,
    now: HashMap<K, V>,
) -> Vec<K> {
    let mut changed: Vec<_> = now
        .iter()
        .filter(|(key, value)| before.get(key) != Some(value))
        .map(|(key, _)| key.clone())
        .collect();
    changed.extend(before.keys().filter(|key| !now.contains_key(key)).cloned());
    *before = now;
    changed
}
