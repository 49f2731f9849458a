//! Keeps the `caBundle` of each object that has the annotation `keyrail.dev/inject-ca-from-class`.
//!
//! It watches only metadata, because CRDs are large, and reads an object when that or its class's
//! trust has changed.

mod target;

use std::{collections::HashMap, fmt, sync::Arc};

use futures::future::join_all;
use k8s_openapi::api::core::v1::ObjectReference;
use keyrail_api::cluster_trust_store::INJECT_CA;
use keyrail_kube::{
    CallError, Key, Mirror, call,
    event::{Event, Recorder},
    or_next_second, run_work_queue,
};
use keyrail_pki::Certificate;
use keyrail_volume::{Notice, ObjectName, Reason};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
    core::{DynamicObject, PartialObjectMeta},
    runtime::watcher,
};
use parking_lot::Mutex;

use self::target::Kind;
use crate::{
    COMPONENT,
    classes::{Classes, Trust},
    metrics::Metrics,
};

struct Annotated {
    class: String,
    reference: ObjectReference,
    version: Option<String>,
}

/// One version of an object, with what it is to have.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Job {
    key: Key,
    version: Option<String>,
    /// The fingerprints of the class's bundle.
    trust: Result<Vec<String>, Notice>,
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "inject a CA into {}", self.key)
    }
}

struct Injector<'a> {
    kind: Kind,
    api: Api<DynamicObject>,
    objects: Mirror<Annotated>,
    /// The last job that was tried for each object, and how that went.
    outcomes: Mutex<HashMap<Key, Outcome>>,
    recorder: &'a Recorder,
    classes: &'a Classes,
    metrics: &'a Metrics,
}

struct Outcome {
    /// `None` if it is to be tried again.
    done: Option<Job>,
    /// Says why the object is not current.
    warning: Option<Event>,
}

pub async fn reconcile(client: &Client, recorder: &Recorder, classes: &Classes, metrics: &Metrics) {
    let run = async |kind| {
        Injector::start(kind, client, recorder, classes, metrics)
            .run()
            .await
    };
    join_all(Kind::ALL.map(run)).await;
}

impl<'a> Injector<'a> {
    fn start(
        kind: Kind,
        client: &Client,
        recorder: &'a Recorder,
        classes: &'a Classes,
        metrics: &'a Metrics,
    ) -> Self {
        let resource = kind.resource();
        let api = Api::all_with(client.clone(), &resource);
        let metadata = Api::<PartialObjectMeta<DynamicObject>>::all_with(client.clone(), &resource);
        let objects = Mirror::start(
            kind.name,
            metadata,
            watcher::Config::default(),
            move |object| {
                Some(Annotated {
                    class: object.annotations().get(INJECT_CA)?.clone(),
                    reference: object.object_ref(&resource),
                    version: object.resource_version(),
                })
            },
        );
        Self {
            kind,
            api,
            objects,
            outcomes: Mutex::default(),
            recorder,
            classes,
            metrics,
        }
    }

    async fn run(&self) {
        let (mut objects, mut trust) = (self.objects.changes(), self.classes.changes());
        let changed = async || {
            tokio::select! {
                () = or_next_second(objects.any()) => {}
                _ = trust.changed() => {}
            }
        };
        run_work_queue(|| self.due(), changed, async |job| self.perform(job).await).await;
    }

    fn due(&self) -> Vec<Job> {
        let mut outcomes = self.outcomes.lock();
        outcomes.retain(|key, _| self.objects.get(key).is_some());
        let warnings = outcomes.values().filter_map(|it| it.warning.clone());
        let warnings = Vec::from_iter(warnings);
        let stale = outcomes.iter().filter(|(_, it)| it.warning.is_some());
        let names = stale.map(|(key, _)| key.name.clone()).collect();
        self.metrics.set_stale_bundles(self.kind.name, names);
        for warning in warnings {
            self.recorder.record(warning);
        }

        let mut jobs = Vec::new();
        for (key, object) in self.objects.entries() {
            let trust = self
                .trust(&object)
                .map(|it| it.bundle.iter().map(Certificate::fingerprint).collect());
            let job = Job {
                key,
                version: object.version.clone(),
                trust,
            };
            let is_done = outcomes
                .get(&job.key)
                .is_some_and(|it| it.done.as_ref() == Some(&job));
            if !is_done
                && !job
                    .trust
                    .as_ref()
                    .is_err_and(|cause| cause.is(Reason::Starting))
            {
                jobs.push(job);
            }
        }
        jobs
    }

    fn trust(&self, object: &Annotated) -> Result<Arc<Trust>, Notice> {
        let class = ObjectName::typed(&object.class).map_err(|fix| {
            Notice::new(
                Reason::InvalidClass,
                format_args!("{INJECT_CA} must name one SecretClass: {fix}"),
            )
        })?;
        self.classes.get(&class)
    }

    async fn perform(&self, job: &Job) -> Result<(), CallError> {
        let Some(object) = self.objects.get(&job.key) else {
            return Ok(());
        };
        let (fault, attempt) = match self.inject(&job.key.name, &object).await {
            Ok(outcome) => (outcome.err(), Ok(())),
            // The watch is about to show that change.
            Err(error) if error.is_conflict() || error.is_not_found() => return Ok(()),
            Err(error) => (Some(Notice::new(Reason::WriteFailed, &error)), Err(error)),
        };
        let outcome = Outcome {
            done: attempt.is_ok().then(|| job.clone()),
            warning: fault.map(
                |Notice {
                     reason, message, ..
                 }| {
                    let message = format!("its caBundle is not being kept current: {message}");
                    Event::warning(object.reference.clone(), reason, message)
                },
            ),
        };
        self.outcomes.lock().insert(job.key.clone(), outcome);
        attempt
    }

    /// The inner error lasts until the object or its class changes. The old bundle then stays.
    async fn inject(
        &self,
        name: &str,
        object: &Annotated,
    ) -> Result<Result<(), Notice>, CallError> {
        let trust = match self.trust(object) {
            Ok(trust) => trust,
            Err(cause) => return Ok(Err(cause)),
        };
        let current = call(self.api.get(name)).await?;
        if current.annotations().get(INJECT_CA) != Some(&object.class) {
            return Ok(Ok(()));
        }
        let patch = match self
            .kind
            .patch(&current, &keyrail_pki::bundle(&trust.bundle))
        {
            Ok(Some(patch)) => serde_json::from_value(patch).map_err(|_| CallError::Unreadable)?,
            outcome => return Ok(outcome.map(drop)),
        };
        // Under a name of its own, the field survives a server-side apply of the rest.
        let params = PatchParams {
            field_manager: Some(COMPONENT.to_owned()),
            ..PatchParams::default()
        };
        call(
            self.api
                .patch_metadata(name, &params, &Patch::Json::<()>(patch)),
        )
        .await?;
        tracing::info!(
            kind = self.kind.name,
            name,
            class = object.class,
            "injected a CA"
        );
        self.metrics.count_write(self.kind.name);
        Ok(Ok(()))
    }
}
