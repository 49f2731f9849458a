//! What the issuer tells other servers about classes: answers, and news of changes.

use std::{collections::HashMap, sync::Arc, time::Duration};

use keyrail_bus::{
    Bus, UNAVAILABLE,
    classes::{CanServe, ClassChanged, Placement, WhichNodes},
    listeners::{Present, Resolution},
};
use keyrail_runtime::Metrics;
use keyrail_volume::{Notice, ObjectName};
use prometheus_client::metrics::{family::Family, gauge::Gauge};

use crate::{Knowledge, class::Backend};

/// Trust also changes by time alone, so looking is simpler than being told.
const LOOK_EVERY: Duration = Duration::from_millis(250);

pub async fn can_serve(
    known: Arc<Knowledge>,
    CanServe { class, namespace }: CanServe,
) -> Resolution<Present> {
    let health = known
        .classes
        .get_for(&class, &namespace)
        .map(|class| known.backends.health(&class));
    // The cause would say which Secrets exist in another namespace.
    let unwell = |cause: Notice| Notice {
        message: format!("SecretClass {class} is not ready: see its status"),
        ..cause
    };
    health
        .and_then(|health| health.map_err(unwell))
        .map(|_| Present {})
        .into()
}

pub async fn which_nodes(known: Arc<Knowledge>, question: WhichNodes) -> Resolution<Placement> {
    let nodes = async {
        let pod = known.pods.find(&question.pod, |_| true).await;
        let pod = pod.map_err(|error| {
            Notice::new(
                UNAVAILABLE,
                format_args!("the issuer cannot read the Pod: {error}"),
            )
        })?;
        // Whatever is wrong with the volume itself is for its mount to say.
        let Some((options, pod)) =
            pod.and_then(|pod| Some((pod.options(pod.volume(&question.volume)?).ok()?, pod)))
        else {
            return Ok(None);
        };
        let class = known.classes.get_for(&options.class, &pod.id.namespace)?;
        known.backends.nodes(&class, &pod, &options).await
    };
    nodes.await.map(|nodes| Placement { nodes }).into()
}

pub async fn announce_changes(known: &Knowledge, bus: &Bus, metrics: &Metrics) {
    tokio::join!(
        announce_classes(known, bus, metrics),
        known.backends.certificates.announce_changes(bus)
    );
}

/// Announces each class whose content or health changes. Looking at them also keeps their watches open.
async fn announce_classes(known: &Knowledge, bus: &Bus, metrics: &Metrics) {
    let expiries = Family::<[(&str, String); 1], Gauge>::default();
    let expiries = metrics.add(
        "ca_expiry_timestamp_seconds",
        "When each class's last CA expires",
        expiries,
    );
    let (mut classes, mut secrets) = (HashMap::new(), HashMap::new());
    let mut secret_changes = known.backends.searcher.secrets.changes();
    loop {
        let have_secrets_changed = tokio::time::timeout(LOOK_EVERY, secret_changes.any())
            .await
            .is_ok();
        let state = |entry: &Arc<crate::classes::Entry>| {
            let content = entry.class.as_ref().ok().map(|class| {
                (
                    known.backends.fingerprint(class),
                    known.backends.health(class).is_ok(),
                )
            });
            Some((
                entry.name.parse::<ObjectName>().ok()?,
                (entry.generation, content),
            ))
        };
        let now = known.classes.entries().iter().filter_map(state).collect();
        let mut news: Vec<_> = differences(&mut classes, now)
            .into_iter()
            .map(|class| ClassChanged {
                class,
                namespace: None,
            })
            .collect();
        for ClassChanged { class, .. } in &news {
            let cas = known
                .classes
                .get(class)
                .ok()
                .and_then(|class| known.backends.signer.cas(&class, class.auto_tls()?).ok());
            match (
                cas.and_then(|cas| cas.terms.iter().map(|term| term.expires).max()),
                [("class", class.to_string())],
            ) {
                (Some(expiry), labels) => {
                    _ = expiries.get_or_create(&labels).set(expiry.as_second())
                }
                (None, labels) => _ = expiries.remove(&labels),
            }
        }
        if have_secrets_changed {
            let changed = differences(&mut secrets, known.backends.searcher.versions());
            news.extend(
                changed
                    .iter()
                    .filter_map(|(class, namespace)| secret_news(known, class, namespace)),
            );
        }
        for change in news {
            bus.report(&change).await;
        }
        known.backends.close_unused_watches();
        if have_secrets_changed {
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }
}

fn secret_news(known: &Knowledge, class: &str, namespace: &str) -> Option<ClassChanged> {
    let (class, namespace) = (
        known.classes.get(&class.parse().ok()?).ok()?,
        namespace.parse().ok()?,
    );
    let Backend::Search(search) = &class.backend else {
        return None;
    };
    match &search.namespace {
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

/// Replaces `before`, and returns the keys that came, went or changed.
fn differences<K: Clone + Eq + std::hash::Hash, V: PartialEq>(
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
