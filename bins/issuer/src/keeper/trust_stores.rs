//! Keeps each TrustStore's ConfigMap or Secret, and its status.

mod target;

use std::{collections::HashMap, fmt};

use jiff::Timestamp;
use keyrail_api::{
    condition::Condition,
    trust_store::{TargetKind, TrustStore},
};
use keyrail_kube::{CallError, Key, Mirror, call, work_off};
use keyrail_volume::{File, Notice, ObjectName, options::Output};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
    core::DeserializeGuard,
    runtime::watcher,
};
use serde_json::json;

use self::target::{Targets, Wanted};
use crate::{Knowledge, watches::STARTING};

/// A TrustStore, with a digest of what it should come to, so that a newer wish is a new job.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Job(Key, String);

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "write TrustStore {}", self.0)
    }
}

pub async fn keep(known: &Knowledge) {
    let api = Api::<DeserializeGuard<TrustStore>>::all(known.client.clone());
    let live = |store: DeserializeGuard<TrustStore>| {
        store
            .0
            .ok()
            .filter(|store| store.metadata.deletion_timestamp.is_none())
    };
    let (stores, targets) = (
        Mirror::start("TrustStores", api, watcher::Config::default(), live),
        Targets::watch(&known.client),
    );
    targets.until_loaded().await;
    let due = || {
        let mut made = HashMap::new();
        let mut job = |key: Key, store: &TrustStore| {
            let class = known
                .classes
                .get(&ObjectName::typed(&store.spec.secret_class_name).ok()?)
                .ok();
            // An autoTls class that is open to a namespace gives each the same, which is worth making only once.
            let is_alike = class.is_some_and(|it| {
                it.auto_tls().is_some()
                    && key
                        .namespace
                        .parse()
                        .is_ok_and(|ns| it.policy.admit(&it.name, &ns).is_ok())
            });
            let kind = (
                store.spec.clone(),
                (!is_alike).then(|| key.namespace.clone()),
            );
            Some(
                made.entry(kind)
                    .or_insert_with(|| wanted(known, store))
                    .clone(),
            )
        };
        let unsettled = |(key, store): (Key, std::sync::Arc<TrustStore>)| {
            let wanted = job(key.clone(), &store).unwrap_or_else(|| wanted(known, &store));
            let (state, is_written) = match &wanted {
                Ok(wanted) => (wanted.digest.clone(), targets.hold(&key, &store, wanted)),
                Err(cause) if cause.reason == STARTING => return None,
                Err(cause) => (cause.message.clone(), true),
            };
            let is_settled = is_written && new_condition(&store, wanted.map(drop)).is_none();
            (!is_settled).then(|| {
                Job(
                    key.clone(),
                    format!(
                        "{state} {:?} {}",
                        store.resource_version(),
                        targets.versions(&key)
                    ),
                )
            })
        };
        if known.classes.is_loaded() {
            stores.entries().into_iter().filter_map(unsettled).collect()
        } else {
            Vec::new()
        }
    };
    let write = async |Job(key, _): &Job| {
        let Some(store) = stores.get(key) else {
            return Ok(());
        };
        let outcome = match wanted(known, &store) {
            Ok(wanted) => targets.write(key, &store, &wanted).await?,
            // What was written before stays: old trust is better than none.
            Err(cause) => Err(cause),
        };
        report(known, key, &store, outcome).await
    };
    let mut changes = stores.changes();
    work_off(due, async || changes.any().await, write).await;
}

fn wanted(known: &Knowledge, store: &TrustStore) -> Result<Wanted, Notice> {
    let invalid = |field: &str, value: &str, fix: &dyn fmt::Display| {
        Notice::new("InvalidSpec", format_args!("{field} is {value:?}: {fix}"))
    };
    let name =
        |field, text: &str| ObjectName::typed(text).map_err(|fix| invalid(field, text, &fix));
    let (class, namespace) = (
        name("secretClassName", &store.spec.secret_class_name)?,
        name("namespace", &store.namespace().unwrap_or_default())?,
    );
    let ca_name = &store.spec.tls_pem_ca_name;
    let is_key = ca_name
        .trim()
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    let ca_name = ca_name.parse().ok().filter(|_| is_key).ok_or_else(|| {
        invalid(
            "tlsPemCaName",
            ca_name,
            &"use letters, digits, `-`, `_` and `.`",
        )
    })?;
    let absent = |cause: Notice| match cause.reason.as_str() {
        "WaitingForClass" => Notice {
            message: format!(
                "SecretClass {class} does not exist: create it, or correct secretClassName"
            ),
            ..cause
        },
        _ => cause,
    };
    let class = known.classes.get_for(&class, &namespace).map_err(absent)?;
    let files: Vec<File> = known.backends.trust(
        &class,
        &namespace,
        &Output::public(store.spec.format, ca_name),
    )?;
    Ok(Wanted::new(files))
}

/// The condition that says `outcome`, unless the TrustStore has it already.
fn new_condition(store: &TrustStore, outcome: Result<(), Notice>) -> Option<Condition> {
    let kind = if store.spec.target_kind == TargetKind::Secret {
        "Secret"
    } else {
        "ConfigMap"
    };
    let state = outcome.map(|()| Notice::new("Written", format_args!("the {kind} is current")));
    let before = store
        .status
        .as_ref()
        .map_or(&[][..], |status| &status.conditions);
    Some(Condition::ready(state, store.metadata.generation, before))
        .filter(|condition| !before.contains(condition))
}

async fn report(
    known: &Knowledge,
    key: &Key,
    store: &TrustStore,
    outcome: Result<(), Notice>,
) -> Result<(), CallError> {
    let Some(mut condition) = new_condition(store, outcome) else {
        return Ok(());
    };
    condition.stamp(Timestamp::now());
    let (api, patch) = (
        Api::<TrustStore>::namespaced(known.client.clone(), &key.namespace),
        json!({"status": {"conditions": [condition]}}),
    );
    call(api.patch_status(&key.name, &PatchParams::default(), &Patch::Merge(patch)))
        .await
        .map(drop)
}
