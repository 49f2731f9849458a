//! Notifies the nodes of changes in the Secrets that classes copy from.

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
    time::Duration,
};

use keyrail_bus::Bus;
use keyrail_messages::classes::ClassChanged;
use tokio::time::{Instant, sleep, timeout_at};

use crate::{backend::cert_manager::objects::Holder, context::Context};

/// A tenant's many changes within this time are one notification.
const BATCH: Duration = Duration::from_millis(250);

pub async fn send(context: &Context, bus: &Bus) {
    tokio::join!(
        announce_secrets(context, bus),
        announce_certificates(context, bus)
    );
}

async fn announce_secrets(context: &Context, bus: &Bus) {
    let search = &context.backends.search;
    search.secrets.until_loaded().await;
    let mut changes = search.secrets.changes();
    let mut secrets = search.versions();
    loop {
        changes.any().await;
        for (class, namespace) in differences(&mut secrets, search.versions()) {
            if let Some(change) = secret_change(context, &class, &namespace) {
                bus.report(&change).await;
            }
        }
        sleep(BATCH).await;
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
async fn announce_certificates(context: &Context, bus: &Bus) {
    let watched = context.backends.cert_manager.watched().await;
    let (mut of_certificates, mut of_secrets) =
        (watched.certificates.changes(), watched.secrets.changes());
    let mut has_relisted = true;
    let mut next = async || {
        tokio::select! {
            key = of_certificates.next() => key,
            key = of_secrets.next() => key,
        }
    };
    loop {
        // A class's health depends on whether these watches work.
        if has_relisted {
            context.inputs_changed.raise();
        }
        let mut changed = HashSet::from([next().await]);
        let until = Instant::now() + BATCH;
        while let Ok(key) = timeout_at(until, next()).await {
            changed.insert(key);
        }
        has_relisted = changed.contains(&None);
        let affected = watched
            .secrets
            .select(|key, _| has_relisted || changed.contains(&Some(key.clone())));
        let changes = affected.iter().filter_map(|(key, secret)| {
            Some(ClassChanged {
                class: Holder::of(&secret.metadata)?.class,
                namespace: key.namespace.parse().ok(),
            })
        });
        for change in HashSet::<_>::from_iter(changes) {
            bus.report(&change).await;
        }
    }
}

/// Replaces `before`, and returns the keys that came, went or changed.
pub fn differences<K: Clone + Eq + Hash, V: PartialEq>(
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
