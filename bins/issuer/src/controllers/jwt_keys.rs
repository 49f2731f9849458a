//! Makes the JWT keys of classes that serve the Workload API, and removes those that have retired.

use std::fmt;

use jiff::Timestamp;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use keyrail_kube::{Key, call, run_work_queue, save};
use keyrail_pki::PrivateKey;
use keyrail_runtime::clock;
use keyrail_spiffe::schedule::{Demand, Plan};
use keyrail_volume::ObjectName;
use kube::{Api, ResourceExt};

use crate::{
    backend::auto_tls::{
        AutoTls,
        spiffe::{
            SpiffeClass,
            jwt_keys::{ENTRY, JwtKeys},
        },
    },
    class::Class,
    context::Context,
};

#[derive(Clone, PartialEq, Eq, Hash)]
struct Job {
    class: ObjectName,
    /// The work queue pauses before it repeats a job. With these, the step after a write is a new
    /// job.
    starts: Vec<Timestamp>,
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "write the JWT keys of SecretClass {}", self.class)
    }
}

pub async fn reconcile(context: &Context) {
    // A key that was written before notifications start would reach no node until its next check.
    context.notifications_started.wait().await;
    let job = |class: &Class| {
        let spiffe = as_spiffe(class)?;
        let keys = spiffe.jwt_keys().ok()?;
        plan(spiffe, &keys).map(|_| Job {
            class: class.name.clone(),
            starts: keys.turns.iter().map(|turn| turn.signs_from).collect(),
        })
    };
    let due = || {
        context
            .classes
            .usable()
            .iter()
            .filter_map(|class| job(class))
            .collect()
    };
    let write = async |job: &Job| {
        write(context, &job.class)
            .await
            .map_err(|error| format!("{error:#}"))
    };
    let mut changes = context.classes_changed.subscribe();
    run_work_queue(due, async || changes.any().await, write).await;
}

fn as_spiffe(class: &Class) -> Option<SpiffeClass<'_>> {
    class.ca().and_then(AutoTls::as_spiffe)
}

/// Whoever has the CA replaced fears for the class's keys, so the JWT keys are replaced with it.
fn request(class: SpiffeClass<'_>) -> Option<(&str, Demand)> {
    let rotation = class.tls.settings.rotation.as_ref()?;
    // The new key signs after half of that time.
    let least = class.tls.published.as_ref().map(|it| it.notice * 2);
    let within = rotation
        .within
        .clone()
        .ok()?
        .map(|it| it.max(least.unwrap_or_default()));
    Some((&rotation.request, Demand { within }))
}

/// `None` if the keys are as they should be.
fn plan(class: SpiffeClass<'_>, keys: &JwtKeys) -> Option<Plan> {
    let new = request(class).filter(|(request, _)| keys.request.as_deref() != Some(request));
    let demand = new.map(|(_, demand)| demand);
    let plan = class
        .settings
        .schedule
        .plan(&keys.turns, demand, clock::now());
    (!plan.changes_nothing(&keys.turns)).then_some(plan)
}

async fn write(context: &Context, name: &ObjectName) -> anyhow::Result<()> {
    let class = context.classes.get(name).map_err(anyhow::Error::msg)?;
    let Some(class) = as_spiffe(&class) else {
        return Ok(());
    };
    let Key { namespace, name } = &class.settings.key_secret;
    let secrets = Api::<Secret>::namespaced(context.client.clone(), namespace);
    let mut secret = call(secrets.get_opt(name)).await?.unwrap_or_default();
    let keys = JwtKeys::read(&secret.clone().into());
    let Some(plan) = plan(class, &keys) else {
        return Ok(());
    };
    let key_type = class.settings.key_type;
    let successor = match plan.successor {
        Some(_) => Some(clock::blocking(move || PrivateKey::generate(key_type)).await??),
        None => None,
    };
    let request = request(class).map(|(request, _)| request);
    let entry = keys.rewritten(&plan, successor.as_ref(), request)?;

    secret.metadata.name = Some(name.clone());
    secret.data = Some([(ENTRY.to_owned(), ByteString(entry))].into());
    secret.labels_mut().insert(
        "app.kubernetes.io/managed-by".to_owned(),
        "keyrail".to_owned(),
    );
    save(&secrets, &secret).await?;
    tracing::info!(
        secret = name,
        new_key = successor.is_some(),
        "wrote JWT keys"
    );
    Ok(())
}
