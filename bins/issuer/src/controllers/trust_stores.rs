//! Reconciles each TrustStore's ConfigMap or Secret, and its status.

mod target;

use std::{collections::HashMap, fmt, sync::Arc};

use keyrail_api::{
    condition::Condition,
    trust_store::{TargetKind, TrustStore},
};
use keyrail_fair::weight;
use keyrail_kube::{CallError, Key, Mirror, Quota, call, run_fair_work_queue};
use keyrail_runtime::clock;
use keyrail_volume::{Notice, ObjectName, Reason, options::Output};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
    runtime::watcher,
};
use parking_lot::Mutex;
use serde_json::json;

use self::target::{Targets, Wanted};
use crate::context::Context;

/// Room for about 1,500.
const QUOTA: Quota<TrustStore> = Quota {
    mib_per_namespace: 8,
    weigh: weight::of_json,
};

/// The cached digest of a TrustStore's files, which cost too much to make in every round.
struct CachedDigest {
    /// The versions of all that went into it.
    inputs: String,
    /// With what is left out of the files.
    digest: Result<(String, Vec<Notice>), Notice>,
}

/// A TrustStore, with the versions of all that matters to it, so that any change makes a new job.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Job(Key, String);

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "write TrustStore {}", self.0)
    }
}

pub async fn reconcile(context: &Context) {
    let live = |mut store: TrustStore| {
        (store.metadata.managed_fields, store.metadata.annotations) = (None, None);
        store.metadata.deletion_timestamp.is_none().then_some(store)
    };
    let stores = Mirror::with_quota(
        "TrustStores",
        Api::all(context.client.clone()),
        watcher::Config::default(),
        QUOTA,
        live,
    );
    let (targets, digests) = (
        Targets::watch(&context.client, &context.access),
        Mutex::new(HashMap::<Key, CachedDigest>::new()),
    );
    tokio::join!(
        targets.until_loaded(),
        context.classes.until_loaded(),
        context.namespaces.mirror.until_loaded()
    );
    let due = || {
        let (mut digests, mut sources) = (digests.lock(), Sources::default());
        digests.retain(|key, _| stores.get(key).is_some());
        let unsettled = |(key, store): (Key, Arc<TrustStore>)| {
            let inputs = sources.inputs(context, &key, &store);
            let is_settled = match digests
                .get(&key)
                .filter(|cached| cached.inputs == inputs)
                .map(|cached| &cached.digest)
            {
                None => false,
                Some(Ok((digest, warnings))) => {
                    targets.is_current(&key, &store, digest)
                        && new_condition(&store, Ok(warnings)).is_none()
                }
                Some(Err(cause)) => {
                    cause.is(Reason::Starting)
                        || new_condition(&store, Err(cause.clone())).is_none()
                }
            };
            let state = || {
                format!(
                    "{inputs} {:?} {}",
                    store.resource_version(),
                    targets.versions(&key)
                )
            };
            (!is_settled).then(|| Job(key.clone(), state()))
        };
        stores.entries().into_iter().filter_map(unsettled).collect()
    };
    let write = async |Job(key, _): &Job| {
        let Some(store) = stores.get(key) else {
            return Ok(());
        };
        let (inputs, wanted) = (
            Sources::default().inputs(context, key, &store),
            wanted(context, &store),
        );
        let digest = wanted
            .as_ref()
            .map(|wanted| (wanted.digest.clone(), wanted.warnings.clone()))
            .map_err(Notice::clone);
        digests
            .lock()
            .insert(key.clone(), CachedDigest { inputs, digest });
        let outcome = match &wanted {
            Ok(wanted) if targets.is_current(key, &store, &wanted.digest) => Ok(&*wanted.warnings),
            Ok(wanted) => targets
                .write(key, &store, wanted)
                .await?
                .map(|()| &*wanted.warnings),
            Err(cause) if cause.is(Reason::Starting) => return Ok(()),
            // What was written before stays: old trust is better than none.
            Err(cause) => Err(cause.clone()),
        };
        report(context, key, &store, outcome).await
    };
    let mut own = (stores.changes(), targets.changes());
    let mut others = (
        context.classes_changed.subscribe(),
        context.namespaces.mirror.changes(),
    );
    let changed = async || {
        tokio::select! {
            () = own.0.any() => {}
            () = own.1.any() => {}
            () = others.0.any() => {}
            () = others.1.any() => {}
        }
    };
    run_fair_work_queue(due, |job| &job.0.namespace, changed, write).await;
}

/// The version of each class's trust, looked up once for a round.
#[derive(Default)]
struct Sources(HashMap<(String, Option<ObjectName>), String>);

impl Sources {
    fn inputs(&mut self, context: &Context, key: &Key, store: &TrustStore) -> String {
        let mut source = || {
            let entry = context.classes.entry(
                ObjectName::typed(&store.spec.secret_class_name)
                    .ok()?
                    .as_str(),
            )?;
            let trust = entry
                .class
                .as_ref()
                .ok()
                .and_then(|class| class.backend.capabilities().trust);
            let version =
                trust
                    .zip(key.namespace.parse::<ObjectName>().ok())
                    .map(|(trust, namespace)| {
                        let scope = (
                            entry.name.clone(),
                            trust.differs_by_namespace().then(|| namespace.clone()),
                        );
                        self.0
                            .entry(scope)
                            .or_insert_with(|| trust.version(&namespace))
                    });
            // A selector's answer changes with the namespace's labels.
            let is_admitted = entry.class.as_ref().is_ok_and(|class| {
                let labels = context.namespaces.labels(&key.namespace);
                let admits = |it| class.policy.namespaces.admits(&it, labels.as_deref());
                key.namespace.parse().is_ok_and(admits)
            });
            Some(format!(
                "{:?} {:?} {is_admitted} {version:?}",
                entry.reference.uid, entry.generation
            ))
        };
        format!(
            "{:?} {:?} {:?}",
            store.metadata.uid,
            store.metadata.generation,
            source()
        )
    }
}

fn wanted(context: &Context, store: &TrustStore) -> Result<Wanted, Notice> {
    let invalid = |field: &str, value: &str, fix: &dyn fmt::Display| {
        Notice::new(
            Reason::InvalidSpec,
            format_args!("{field} is {value:?}: {fix}"),
        )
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
    let absent = |cause: Notice| match cause.is(Reason::WaitingForClass) {
        true => Notice {
            message: format!(
                "SecretClass {class} does not exist: create it, or correct secretClassName"
            ),
            ..cause
        },
        false => cause,
    };
    let class = context
        .classes
        .get_for(&class, &namespace)
        .map_err(absent)?;
    let trust = class.backend.capabilities().trust.ok_or_else(|| {
        let fault = format_args!(
            "SecretClass {} has no trust to give: name an autoTls or k8sSearch class",
            class.name
        );
        Notice::new(Reason::InvalidClass, fault)
    })?;
    trust
        .files(&namespace, &Output::public(store.spec.format, ca_name))
        .map(Wanted::new)
}

/// The condition that says `outcome`, unless the TrustStore has it already.
fn new_condition(store: &TrustStore, outcome: Result<&[Notice], Notice>) -> Option<Condition> {
    let kind = if store.spec.target_kind == TargetKind::Secret {
        "Secret"
    } else {
        "ConfigMap"
    };
    let state = outcome.map(|warnings| {
        let current = format!("the {kind} is current");
        Notice::new(
            Reason::Written,
            warnings
                .iter()
                .fold(current, |text, warning| format!("{text}; {warning}")),
        )
    });
    let before = store
        .status
        .as_ref()
        .map_or(&[][..], |status| &status.conditions);
    Some(Condition::ready(state, store.metadata.generation, before))
        .filter(|condition| !before.contains(condition))
}

async fn report(
    context: &Context,
    key: &Key,
    store: &TrustStore,
    outcome: Result<&[Notice], Notice>,
) -> Result<(), CallError> {
    let Some(mut condition) = new_condition(store, outcome) else {
        return Ok(());
    };
    condition.stamp(clock::now());
    let (api, patch) = (
        Api::<TrustStore>::namespaced(context.client.clone(), &key.namespace),
        json!({"status": {"conditions": [condition]}}),
    );
    call(api.patch_status(&key.name, &PatchParams::default(), &Patch::Merge(patch)))
        .await
        .map(drop)
}
