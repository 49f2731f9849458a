//! Fetches the bundles that classes follow, and stores each change. While nothing changes, it writes
//! nothing.

mod download;

use std::{collections::HashMap, fmt, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use keyrail_kube::{CallError, Key, Mirror, call, or_next_second, run_work_queue, save};
use keyrail_pki::Certificate;
use keyrail_runtime::clock;
use keyrail_volume::{Notice, ObjectName, Reason};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ObjectMeta},
    core::PartialObjectMeta,
    runtime::watcher,
};
use parking_lot::Mutex;

use super::ClearOnDrop;
use crate::{
    backend::auto_tls::{
        AutoTls,
        remote::{Endpoint, Failure, Fetched},
    },
    context::Context,
    digest::digest,
};

const LABEL: &str = "keyrail.dev/fetched-bundle";
const CLASS: &str = "keyrail.dev/class";
const URL: &str = "keyrail.dev/url";
const RETRY_AFTER: Duration = Duration::from_secs(10);

#[derive(Clone, PartialEq, Eq, Hash)]
enum Job {
    Fetch {
        class: ObjectName,
        secret: Key,
        /// With these two, each round is a new job.
        inputs: String,
        due: Option<Timestamp>,
    },
    /// Or a class that names the endpoint again would trust an old bundle.
    Remove(Key),
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fetch { class, .. } => write!(f, "store a bundle of SecretClass {class}"),
            Self::Remove(secret) => write!(f, "remove Secret {secret}"),
        }
    }
}

/// The last try at an endpoint.
#[derive(Clone)]
struct Round {
    inputs: String,
    next: Timestamp,
    failing_since: Option<Timestamp>,
}

/// `namespace` is Keyrail's own.
pub async fn reconcile(context: &Context, namespace: &str) {
    // A bundle that was stored earlier would reach no node until its next check.
    context.notifications_started.wait().await;
    let secrets = Api::<Secret>::namespaced(context.client.clone(), namespace);
    let stored = Mirror::start(
        "fetched bundles",
        Api::namespaced(context.client.clone(), namespace),
        watcher::Config::default().labels(LABEL),
        |it: PartialObjectMeta<Secret>| it.annotations().get(CLASS)?.parse::<ObjectName>().ok(),
    );
    let _on_lost_lease = ClearOnDrop(&context.backends.auto_tls.store_faults);
    let rounds = Mutex::new(HashMap::<Key, Round>::new());
    let due = || {
        let (mut jobs, mut rounds) = (Vec::new(), rounds.lock());
        let mut before = std::mem::take(&mut *rounds);
        for class in context.classes.usable().iter().filter_map(|it| it.ca()) {
            for endpoint in &class.endpoints {
                let last = before.remove_entry(&endpoint.secret);
                jobs.extend(job(class, endpoint, last.as_ref().map(|it| &it.1)));
                rounds.extend(last);
            }
        }
        // Those of a class that is gone stay, as it may be restored.
        let is_unused = |secret: &Key, class: &ObjectName| {
            context.classes.get(class).is_ok_and(|class| {
                let mut endpoints = class.ca().into_iter().flat_map(|it| &it.endpoints);
                endpoints.all(|it| it.secret != *secret)
            })
        };
        jobs.extend(
            stored
                .select(is_unused)
                .into_iter()
                .map(|it| Job::Remove(it.0)),
        );
        jobs
    };
    let perform = async |job: &Job| match job {
        Job::Remove(secret) => call(secrets.delete(&secret.name, &DeleteParams::default()))
            .await
            .map(drop),
        Job::Fetch {
            class,
            secret,
            inputs,
            ..
        } => {
            let class = context.classes.get(class).ok();
            let Some(class) = class.as_ref().and_then(|it| it.ca()) else {
                return Ok(());
            };
            let Some(endpoint) = class.endpoints.iter().find(|it| it.secret == *secret) else {
                return Ok(());
            };
            let failing_since = rounds.lock().get(secret).and_then(|it| it.failing_since);
            let refreshed = refresh(&secrets, class, endpoint, failing_since).await;
            let fault = refreshed
                .as_ref()
                .err()
                .filter(|it| !it.is_outage() && !it.is_conflict());
            if class.note_store_fault(endpoint, fault.map(CallError::to_string)) {
                context.inputs_changed.raise();
            }
            let (next, failing_since) = refreshed?;
            let inputs = inputs.clone();
            rounds.lock().insert(
                secret.clone(),
                Round {
                    inputs,
                    next,
                    failing_since,
                },
            );
            Ok(())
        }
    };
    let (mut classes, mut changes) = (context.classes_changed.subscribe(), stored.changes());
    let changed = async || {
        let any = async {
            tokio::select! {
                () = classes.any() => {}
                () = changes.any() => {}
            }
        };
        let is_idle = rounds.lock().is_empty();
        match is_idle {
            true => any.await,
            false => or_next_second(any).await,
        }
    };
    run_work_queue(due, changed, perform).await;
}

fn job(class: &AutoTls, endpoint: &Endpoint, last: Option<&Round>) -> Option<Job> {
    let (server_cas, stored) = (class.server_cas_of(endpoint), class.fetched(endpoint));
    let is_starting = matches!(&server_cas, Some(Err(cause)) if cause.is(Reason::Starting));
    let stored = stored.ok().filter(|_| !is_starting)?;
    let given = server_cas.and_then(Result::ok).map(|it| digest_of(&it));
    // A Secret that is deleted is fetched anew at once.
    let inputs = format!("{endpoint:?} {given:?} {}", stored.is_some());
    let last = last.filter(|it| it.inputs == inputs);
    last.is_none_or(|it| it.next <= clock::now())
        .then(|| Job::Fetch {
            class: class.name.clone(),
            secret: endpoint.secret.clone(),
            due: last.map(|it| it.next),
            inputs,
        })
}

fn digest_of(cas: &[Certificate]) -> String {
    digest(cas.iter().map(Certificate::der))
}

/// The CAs that the server must be of, where `None` is the public ones, and the digest to store.
///
/// `serverCa` only starts a self-serving endpoint off. If it went on counting, a CA that the partner
/// has withdrawn could replace the bundle. But a new one is the administrator's way to start again.
fn anchors(
    is_self_serving: bool,
    given: Option<Result<Vec<Certificate>, Notice>>,
    stored: &Fetched,
) -> Result<(Option<Vec<Certificate>>, String), Notice> {
    let digest = given.iter().flatten().next().map(|it| digest_of(it));
    let is_new = digest.as_ref().is_some_and(|it| *it != stored.server_ca);
    if is_self_serving && !is_new && !stored.cas().is_empty() {
        return Ok((Some(stored.cas().to_vec()), stored.server_ca.clone()));
    }
    Ok((given.transpose()?, digest.unwrap_or_default()))
}

/// Returns when to try next, and since when that has failed.
async fn refresh(
    secrets: &Api<Secret>,
    class: &AutoTls,
    endpoint: &Endpoint,
    failing_since: Option<Timestamp>,
) -> Result<(Timestamp, Option<Timestamp>), CallError> {
    let found = class.fetched(endpoint).ok().flatten();
    let stored = found.clone().unwrap_or_default();
    let attempt = async {
        let anchors = anchors(
            endpoint.is_self_serving(),
            class.server_cas_of(endpoint),
            &stored,
        );
        let (cas, server_ca) = anchors.map_err(|cause| cause.message)?;
        let cas = cas.map(|it| class.without_withdrawn(&it, clock::now()));
        let (text, parsed) = download::bundle(endpoint, cas.as_deref()).await?;
        Ok::<_, String>((text, parsed, server_ca))
    };
    let (outcome, now) = (attempt.await, clock::now());
    let (data, next, since) = match outcome {
        Ok((text, parsed, server_ca)) => {
            // Twice as often as it asks, so that one failure does not make it stale.
            let pause = Fetched::refresh_hint(Some(&parsed)) / 2;
            (Fetched::data(&text, &server_ca, None), now + pause, None)
        }
        Err(cause) => {
            let (hint, known) = (
                Fetched::refresh_hint(stored.parsed.as_ref()),
                stored.failure.as_ref(),
            );
            let since = known.map(|it| it.since).or(failing_since).unwrap_or(now);
            let is_stale = stored.parsed.is_none() || known.is_some() || since + hint <= now;
            if failing_since.is_none() {
                tracing::warn!(class = %class.name, %endpoint, cause, "cannot fetch a bundle");
            }
            let failure = is_stale.then_some(Failure { since, cause });
            let data = Fetched::data(&stored.text, &stored.server_ca, failure.as_ref());
            (data, now + (hint / 2).min(RETRY_AFTER), Some(since))
        }
    };
    if found.is_none()
        || data != Fetched::data(&stored.text, &stored.server_ca, stored.failure.as_ref())
    {
        let annotations = [(CLASS, class.name.to_string()), (URL, endpoint.to_string())];
        let metadata = ObjectMeta {
            name: Some(endpoint.secret.name.clone()),
            // So that nothing is written on the strength of a bundle that has been replaced.
            resource_version: found.map(|it| it.version.to_string()),
            labels: Some([(LABEL.to_owned(), "true".to_owned())].into()),
            annotations: Some(
                annotations
                    .map(|(key, value)| (key.to_owned(), value))
                    .into(),
            ),
            ..ObjectMeta::default()
        };
        save(
            secrets,
            &Secret {
                metadata,
                data: Some(data),
                ..Secret::default()
            },
        )
        .await?;
        tracing::info!(class = %class.name, %endpoint, is_current = since.is_none(), "stored a bundle");
    }
    Ok((next, since))
}

#[cfg(test)]
mod tests {
    use keyrail_pki::{Authority, KeyType};
    use keyrail_spiffe::Bundle;
    use keyrail_volume::duration::DAY;

    use super::*;

    #[test]
    fn the_first_cas_count_only_until_a_bundle_is_stored_or_once_they_change() {
        let now = Timestamp::now();
        let [first, fetched, new] = ["first", "fetched", "new"].map(|name| {
            let ca = Authority::generate(name, KeyType::P256, now, now + DAY).unwrap();
            vec![ca.certificate().clone()]
        });
        let stored = Fetched {
            parsed: Bundle::parse(keyrail_pki::bundle(&fetched).as_bytes()).ok(),
            server_ca: digest_of(&first),
            ..Fetched::default()
        };
        let (nothing, gone) = (
            Fetched::default(),
            Notice::new(Reason::WaitingForTrustRoot, "gone"),
        );
        for (is_self_serving, given, stored, wanted) in [
            (true, Some(Ok(&first)), &nothing, Ok(Some(&first))),
            (true, Some(Ok(&first)), &stored, Ok(Some(&fetched))),
            (true, Some(Err(&gone)), &stored, Ok(Some(&fetched))),
            (true, Some(Ok(&new)), &stored, Ok(Some(&new))),
            (true, Some(Err(&gone)), &nothing, Err(&gone)),
            (false, Some(Ok(&first)), &stored, Ok(Some(&first))),
            // Never the public roots in place of those that were named.
            (false, Some(Err(&gone)), &stored, Err(&gone)),
            (false, None, &stored, Ok(None)),
        ] {
            let given = given.map(|it| it.cloned().map_err(Notice::clone));
            let found = anchors(is_self_serving, given, stored);
            assert_eq!(found.as_ref().map(|it| it.0.as_ref()), wanted);
        }
    }
}
