//! Creates the CAs of classes with `autoGenerate`, adds their successors, and removes those that
//! have expired or retired.

use std::{fmt, time::Duration};

use jiff::Timestamp;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use keyrail_issuance::rotation::CaWindow;
use keyrail_kube::{CallError, Key, call, run_work_queue, save};
use keyrail_pki::{Authority, stored};
use keyrail_runtime::clock;
use keyrail_volume::{Notice, ObjectName, Reason};
use kube::{Api, ResourceExt};

use super::class_status::warn_of_class;
use crate::{
    backend::auto_tls::{
        AutoTls, RotationRequest,
        ca_secret::{self, Cas, LEDGER, Ledger},
        vault::roots::Root,
    },
    class::Class,
    context::Context,
    watches::ObjectData,
};

#[derive(Clone, PartialEq, Eq, Hash)]
struct Job {
    class: ObjectName,
    /// The work queue pauses before it repeats a job. With this count, the step after a write is a
    /// new job.
    cas: usize,
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "write the CA of SecretClass {}", self.class)
    }
}

pub async fn reconcile(context: &Context) {
    // Wait for notifications to start. A CA written earlier would be part of their initial state,
    // and no node would hear of it.
    context.notifications_started.wait().await;
    let due = || {
        context
            .classes
            .usable()
            .iter()
            .filter_map(|class| job(context, generating(class)?))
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

fn generating(class: &Class) -> Option<&AutoTls> {
    class.ca().filter(|class| class.settings.generates())
}

fn job(context: &Context, class: &AutoTls) -> Option<Job> {
    let job = |cas| Job {
        class: class.name.clone(),
        cas,
    };
    let secret = class.ca_secret().ok()?;
    // A Secret that cannot be read is someone's mistake to correct, and is never written over.
    let cas = secret
        .unwrap_or_else(|| ca_secret::read(&ObjectData::default()))
        .ok()?;
    (is_due(class, &cas, clock::now()) && may_write(context, class, &cas))
        .then(|| job(cas.windows.len()))
}

/// Asks each class that uses the same CA Secret as `class`, itself included.
pub(super) fn map_classes_sharing_secret<T>(
    context: &Context,
    class: &AutoTls,
    ask: impl Fn(&AutoTls) -> T,
) -> Vec<T> {
    let classes = context.classes.usable();
    let auto_tls = classes.iter().filter_map(|other| other.ca());
    auto_tls
        .filter(|other| other.settings.secret == class.settings.secret)
        .map(ask)
        .collect()
}

/// The longest lifetime in use among all classes that share the CA Secret of `class`.
pub(super) fn longest_in_use(context: &Context, class: &AutoTls) -> Duration {
    let each = map_classes_sharing_secret(context, class, AutoTls::longest_in_use);
    each.into_iter().max().unwrap_or_default()
}

/// The time that `rotation` asks for, or more if a class that uses the CA needs longer notice.
pub(super) fn time_allowed(
    context: &Context,
    class: &AutoTls,
    rotation: &RotationRequest,
) -> Option<Duration> {
    let notices = map_classes_sharing_secret(context, class, |it| it.least_notice * 2);
    let asked = rotation.within.clone().ok()??;
    // The successor signs after half of it.
    Some(notices.into_iter().fold(asked, Duration::max))
}

/// Whether `cas` undoes a rotation of any class that uses its Secret.
pub(super) fn is_rolled_back(context: &Context, class: &AutoTls, cas: &Cas) -> bool {
    map_classes_sharing_secret(context, class, |it| it.check_not_rolled_back(cas).is_err())
        .contains(&true)
}

/// A Secret that has lost its CA gets another only if someone asks.
fn may_write(context: &Context, class: &AutoTls, cas: &Cas) -> bool {
    let is_lost = match cas.is_empty() {
        true => map_classes_sharing_secret(context, class, |it| it.check_not_lost().is_err())
            .contains(&true),
        false => is_rolled_back(context, class, cas),
    };
    !is_lost || new_rotation(class, cas).is_some()
}

fn is_due(class: &AutoTls, cas: &Cas, now: Timestamp) -> bool {
    // The move back from Vault makes the first CA itself, together with its times.
    if cas
        .root_windows
        .iter()
        .any(|root| root.forced.retires.is_none())
    {
        return false;
    }
    cas.is_legacy
        || class
            .settings
            .rotation_policy
            .needs_successor(&cas.windows, now)
        || new_rotation(class, cas).is_some()
        || cas
            .windows
            .iter()
            .zip(&cas.can_drop)
            .any(|(window, can_drop)| *can_drop && is_dead(window, now))
}

/// Whether no class can still trust the CA. Classes that share a Secret may retire it at different
/// times.
pub(super) fn is_dead(ca: &CaWindow, now: Timestamp) -> bool {
    ca.expires <= now || ca.forced.retires.is_some_and(|retires| retires <= now)
}

/// A request that neither the class's status nor its Secret shows an outcome of. Either may be older
/// than the other.
pub(super) fn new_rotation<'a>(class: &'a AutoTls, cas: &Cas) -> Option<&'a RotationRequest> {
    let last = cas.ledger.requests.get(class.name.as_str());
    class.settings.rotation.as_ref().filter(|rotation| {
        rotation.is_open && rotation.within.is_ok() && last != Some(&rotation.request)
    })
}

async fn write(context: &Context, name: &ObjectName) -> anyhow::Result<()> {
    let class = context.classes.get(name).map_err(anyhow::Error::msg)?;
    let Some(class) = generating(&class) else {
        return Ok(());
    };
    let settings = &class.settings;
    let secret = load(context, class).await?;
    let stored = ObjectData::from(secret.clone());
    let cas = ca_secret::read(&stored)?;
    let now = clock::now();
    if !(is_due(class, &cas, now) && may_write(context, class, &cas)) {
        return Ok(());
    }
    let is_rolled_back = is_rolled_back(context, class, &cas);
    let replaces_lost = is_rolled_back || (cas.is_empty() && class.has_had_ca());

    let rotation = new_rotation(class, &cas);
    let mut successor = None;
    if rotation.is_some() || settings.rotation_policy.needs_successor(&cas.windows, now) {
        successor = Some(generate(class, now).await?);
    }
    let mut ledger = match rotation.zip(successor.as_ref()) {
        Some((rotation, successor)) => force_rotation(context, class, rotation, &cas, successor),
        None => cas.ledger.clone(),
    };
    if is_rolled_back {
        // A CA that has come back gets no time in which to be replaced.
        for ca in cas
            .fingerprints
            .iter()
            .filter(|ca| !settings.history.current.contains(ca))
        {
            ledger.cas.entry(ca.clone()).or_default().retires = Some(now);
        }
    }
    let data = stored::rewrite(&stored.data, successor.as_ref(), |ca| {
        is_dead(&ca_secret::window(ca, &ledger), now)
    })?;
    let kept: Vec<_> = stored::read(&data)?
        .iter()
        .map(|ca| ca.certificate().fingerprint())
        .chain(cas.roots.iter().map(Root::fingerprint))
        .collect();
    ledger
        .cas
        .retain(|fingerprint, _| kept.contains(fingerprint));

    store(
        context,
        class,
        secret,
        data,
        Some(&ledger).filter(|it| **it != cas.ledger),
    )
    .await?;
    tracing::info!(secret = %settings.secret, new_ca = successor.is_some(), cas = kept.len(), "wrote a CA Secret");
    class.note_ca();
    if let Some(entry) = context
        .classes
        .entry(name.as_str())
        .filter(|_| replaces_lost)
    {
        let fix = "give the new one to any client outside the cluster that trusted the old";
        let message = format!(
            "{} had lost the CA of SecretClass {name}, and now has a new one: {fix}",
            settings.ca_secret()
        );
        warn_of_class(context, &entry, &Notice::new(Reason::CaReplaced, message));
    }
    Ok(())
}

/// The class's CA Secret as the API server has it, or an empty one.
pub(super) async fn load(context: &Context, class: &AutoTls) -> Result<Secret, CallError> {
    let Key { namespace, name } = &class.settings.secret;
    let secrets = Api::<Secret>::namespaced(context.client.clone(), namespace);
    Ok(call(secrets.get_opt(name)).await?.unwrap_or_default())
}

/// Writes what [`load`] gave back, with `data`, and with the ledger if that has changed.
pub(super) async fn store(
    context: &Context,
    class: &AutoTls,
    mut secret: Secret,
    data: stored::Data,
    ledger: Option<&Ledger>,
) -> anyhow::Result<()> {
    let Key { namespace, name } = &class.settings.secret;
    if let Some(ledger) = ledger {
        let text = serde_json::to_string(ledger)?;
        secret.annotations_mut().insert(LEDGER.to_owned(), text);
    }
    secret.metadata.name = Some(name.clone());
    let data = data
        .into_iter()
        .map(|(entry, value)| (entry, ByteString(value)));
    secret.data = Some(data.collect());
    save(&Api::namespaced(context.client.clone(), namespace), &secret).await?;
    Ok(())
}

pub(super) async fn generate(class: &AutoTls, now: Timestamp) -> anyhow::Result<Authority> {
    let settings = &class.settings;
    let (key_type, expiry) = (settings.key_type, now + settings.rotation_policy.lifetime);
    let name = settings.ca_name.clone();
    let generate = move || Authority::generate(&name, key_type, now, expiry);
    Ok(clock::blocking(generate).await??)
}

/// The ledger with the times at which `successor` signs and all other CAs retire.
fn force_rotation(
    context: &Context,
    class: &AutoTls,
    rotation: &RotationRequest,
    cas: &Cas,
    successor: &Authority,
) -> Ledger {
    let in_use = longest_in_use(context, class);
    let within = time_allowed(context, class, rotation);
    let policy = &class.settings.rotation_policy;
    let times = policy.force(in_use, within, clock::now());
    let mut ledger = cas.ledger.clone();
    for old in cas.certificates() {
        times.retire(ledger.cas.entry(old.fingerprint()).or_default());
    }
    ledger
        .cas
        .insert(successor.certificate().fingerprint(), times.successor());
    ledger
        .requests
        .insert(class.name.to_string(), rotation.request.clone());
    ledger
}
