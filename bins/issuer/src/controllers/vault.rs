//! Publishes Vault's roots in CA Secrets, and moves classes to Vault, between its roots, and back.

mod plan;

use std::fmt;

use jiff::Timestamp;
use keyrail_kube::run_work_queue;
use keyrail_pki::stored;
use keyrail_runtime::clock;
use keyrail_volume::{Notice, ObjectName, Reason};

use self::plan::{Plan, Planner, Target};
use super::{ca, class_status::warn_of_class};
use crate::{
    backend::auto_tls::{
        AutoTls, RotationRequest,
        ca_secret::{self, Cas},
        vault::{Observed, roots},
    },
    context::Context,
    watches::ObjectData,
};

#[derive(Clone, PartialEq, Eq, Hash)]
struct Job {
    class: ObjectName,
    /// The work queue pauses before it repeats a job. With these, the step after a write is a new
    /// job.
    cas: Vec<String>,
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "write the roots of SecretClass {}", self.class)
    }
}

pub async fn reconcile(context: &Context) {
    // As for a generated CA: nodes would not hear of an earlier write.
    context.notifications_started.wait().await;
    let job = |class: &AutoTls| {
        let cas = class.ca_secret().ok()?;
        let cas = cas
            .unwrap_or_else(|| ca_secret::read(&ObjectData::default()))
            .ok()?;
        plan(context, class, &cas, clock::now()).map(|_| Job {
            class: class.name.clone(),
            cas: cas.names().collect(),
        })
    };
    let due = || {
        let classes = context.classes.usable();
        classes
            .iter()
            .filter_map(|class| job(class.ca()?))
            .collect()
    };
    let write = async |job: &Job| {
        let outcome = write(context, &job.class).await;
        outcome.map_err(|error| format!("{error:#}"))
    };
    let mut changes = context.classes_changed.subscribe();
    run_work_queue(due, async || changes.any().await, write).await;
}

/// `None` if the Secret is as it should be.
fn plan(context: &Context, class: &AutoTls, cas: &Cas, now: Timestamp) -> Option<Plan> {
    let (settings, upstream) = (&class.settings, class.upstream());
    let target = match &settings.vault {
        None if cas.roots.is_empty() => return None,
        _ if ca::is_rolled_back(context, class, cas) => return None,
        None => Target::Secret,
        // What was seen under the class's last spec says nothing of this one.
        Some(vault) => match upstream.observed.clone().filter(|it| it.vault == vault.id) {
            Some(root) if !is_outdated(&root, upstream.asked_at, cas) => Target::Root(root),
            _ => Target::Unknown,
        },
    };
    let rotation = ca::new_rotation(class, cas).filter(|_| settings.vault.is_some());
    let rotation = rotation.map(|it| RotationRequest {
        request: it.request.clone(),
        within: Ok(ca::time_allowed(context, class, it)),
        ..*it
    });
    let planner = Planner {
        cas,
        policy: &settings.rotation_policy,
        is_generated: settings.is_generated,
        rotation: rotation.as_ref().map(|it| (class.name.as_str(), it)),
        longest_in_use: &|| ca::longest_in_use(context, class),
        now,
    };
    // Classes that share the Secret would replace each other's key for ever.
    let sharers = ca::map_classes_sharing_secret(context, class, |it| it.name.clone());
    let is_first = sharers
        .iter()
        .all(|other| class.name.as_str() <= other.as_str());
    planner.plan(target, |root| {
        settings
            .vault_of(&root.source)
            .filter(|it| it.spec.store_key)?;
        let own = upstream
            .intermediates
            .get(&root.fingerprint())
            .filter(|_| is_first);
        own.and_then(|it| it.clone().ok()).or(root.stored.clone())
    })
}

/// Whether `root` was seen before the write that began to retire it. Another class or replica may
/// have seen its successor since, and to turn that move back would undo a request for haste.
fn is_outdated(root: &Observed, asked_at: Timestamp, cas: &Cas) -> bool {
    let times = cas.ledger.cas.get(&root.certificate.fingerprint());
    times.is_some_and(|it| it.retires.is_some())
        && asked_at.as_second() <= cas.last_write.as_second()
}

async fn write(context: &Context, name: &ObjectName) -> anyhow::Result<()> {
    let class = context.classes.get(name).map_err(anyhow::Error::msg)?;
    let Some(class) = class.ca() else {
        return Ok(());
    };
    check_sharers_agree(context, class).await?;
    let secret = ca::load(context, class).await?;
    let (before, now) = (ObjectData::from(secret.clone()), clock::now());
    let cas = ca_secret::read(&before)?;
    let Some(mut plan) = plan(context, class, &cas, now) else {
        return Ok(());
    };

    let mut successor = None;
    if let Some(times) = plan.new_ca {
        let ca = successor.insert(ca::generate(class, now).await?);
        plan.ledger
            .cas
            .insert(ca.certificate().fingerprint(), times);
    }
    let mut data = match class.settings.is_generated {
        true => stored::rewrite(&before.data, successor.as_ref(), |ca| {
            plan.dropped.contains(&ca.certificate().fingerprint())
        })?,
        false => before.data,
    };
    roots::write(&mut data, &plan.roots)?;
    ca::store(context, class, secret, data, Some(&plan.ledger)).await?;
    tracing::info!(secret = %class.settings.secret, roots = plan.roots.len(), "wrote Vault's roots");
    Ok(())
}

/// Classes that share a Secret and want different roots would undo each other's moves for ever.
async fn check_sharers_agree(context: &Context, class: &AutoTls) -> anyhow::Result<()> {
    let source = |class: &AutoTls| class.settings.vault.as_ref().map(|it| it.spec.clone());
    let dissent = |other: &AutoTls| (source(other) != source(class)).then(|| other.name.clone());
    let dissenters = ca::map_classes_sharing_secret(context, class, dissent);
    let Some(other) = dissenters.into_iter().flatten().next() else {
        return Ok(());
    };
    let message = format!(
        "SecretClass {other} uses {} too, with another ca.vault, so neither moves: give both the same",
        class.settings.ca_secret()
    );
    if let Some(entry) = context.classes.entry(class.name.as_str()) {
        warn_of_class(
            context,
            &entry,
            &Notice::new(Reason::CaSecretShared, &message),
        );
    }
    anyhow::bail!(message)
}
