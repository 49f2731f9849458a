//! The issuer for cert-manager's CertificateRequests. The Lease holder runs it.
//!
//! After a failure, cert-manager waits an hour or more. So only what no administrator should allow
//! fails. Any other request stays `Pending` with its cause, and is tried again every few seconds.

mod request;

use std::{fmt, sync::Arc};

use keyrail_api::cert_manager::CertificateRequest;
use keyrail_issuance::Requested;
use keyrail_kube::{CallError, Key, call, run_fair_work_queue};
use keyrail_runtime::{ByNamespace, Metrics, clock};
use keyrail_volume::{Notice, ObjectName, Reason};
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use prometheus_client::metrics::{counter::Counter, family::Family};

use self::request::Asked;
use super::name_facts::NameFacts;
use crate::{
    audit::{Asker, WithoutPod},
    backend::{Material, NotServed, auto_tls::Issued},
    class::Class,
    context::Context,
    requesters::{Request, State},
};

/// With its resource version, so that an approval is a new job.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Job(Key, Option<String>);

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "answer CertificateRequest {}", self.0)
    }
}

pub struct RequestSigner {
    context: Arc<Context>,
    name_facts: Arc<NameFacts>,
    answers: Family<[(&'static str, &'static str); 1], Counter>,
    open: ByNamespace,
}

impl RequestSigner {
    pub(super) fn new(
        metrics: &Metrics,
        context: Arc<Context>,
        name_facts: Arc<NameFacts>,
    ) -> Self {
        Self {
            context,
            name_facts,
            answers: metrics.add(
                "certificate_request_answers",
                "cert-manager's CertificateRequests that were answered, by outcome",
                Family::default(),
            ),
            open: ByNamespace::new(
                metrics,
                "certificate_requests_open",
                "cert-manager's CertificateRequests that wait for an answer",
            ),
        }
    }

    /// Answers requests until the future is dropped.
    pub async fn run(&self) {
        let requests = &self.context.until_requesters().await.requests;
        let mut changes = requests.changes();
        self.context.classes.until_loaded().await;
        let _on_lost_lease = self.open.cleared_on_drop();
        let due = || {
            let entries = requests.select(|_, it| open(it).is_some()).into_iter();
            let job = |(key, request): (Key, Arc<Request>)| {
                Some(Job(key, open(&request)?.metadata.resource_version.clone()))
            };
            let jobs = Vec::from_iter(entries.filter_map(job));
            self.open
                .count(jobs.iter().map(|it| it.0.namespace.as_str()));
            jobs
        };
        let answer = async |Job(key, version): &Job| {
            let request = requests.get(key);
            let request = request.as_deref().and_then(open);
            match request.filter(|it| it.metadata.resource_version == *version) {
                Some(request) => self.answer(key, request).await,
                None => Ok(()),
            }
        };
        run_fair_work_queue(
            due,
            |job| &job.0.namespace,
            async || changes.any().await,
            answer,
        )
        .await;
    }

    async fn answer(&self, key: &Key, request: &CertificateRequest) -> Result<(), CallError> {
        let Ok(namespace) = key.namespace.parse() else {
            return Ok(());
        };
        let outcome = match request.status.condition("Approved", true) {
            Some(_) => self.record(key, request, self.sign(&namespace, request).await),
            // A write would only make the approver try again.
            None if request::is_new(request, clock::now()) => return Ok(()),
            None => Err(NotServed::Waiting(request::not_approved(request))),
        };
        let Some(patch) = request::patch(request, &outcome, clock::now()) else {
            return Ok(());
        };
        let api =
            Api::<CertificateRequest>::namespaced(self.context.client.clone(), &key.namespace);
        match call(api.patch_status(&key.name, &PatchParams::default(), &Patch::Merge(patch))).await
        {
            Err(error) if error.is_not_found() || error.is_conflict() => return Ok(()),
            written => written?,
        };
        let count = |outcome| self.answers.get_or_create(&[("outcome", outcome)]).inc();
        match outcome {
            Ok(_) => {
                tracing::info!(request = %key, "issued");
                count("issued");
            }
            Err(NotServed::Refused(cause)) => {
                tracing::warn!(request = %key, %cause, "refused");
                count("refused");
            }
            Err(_) => {}
        }
        Ok(())
    }

    async fn sign(
        &self,
        namespace: &ObjectName,
        request: &CertificateRequest,
    ) -> Result<Issued, NotServed> {
        let asked = Asked::read(request).map_err(NotServed::Refused)?;
        let class = self
            .class(&asked.class, namespace)
            .map_err(NotServed::Waiting)?;
        let (backend, settings) = class
            .ca()
            .zip(class.requests.as_ref())
            .ok_or_else(|| NotServed::Waiting(no_signer(&class)))?;
        let username = request.spec.username.as_ref();
        let is_trusted = username.is_some_and(|it| settings.spiffe_requesters.contains(it));
        let classes = &self.context.classes;
        let grant = {
            let names = Requested {
                namespace,
                common_name: asked.csr.common_name.as_deref(),
                names: &asked.csr.names,
                speaks_for: &|other| is_trusted && classes.get_for(&class.name, other).is_ok(),
            };
            let labels = self.context.namespaces.labels(namespace.as_str());
            self.name_facts
                .grant_requested(&names, &class.rules(labels.as_deref()))?
        };
        let mut issued = backend.sign_request(grant, asked.wanted()).await?;
        let left_out = "its subject has only the common name, since nobody vouches for the rest";
        issued
            .remarks
            .extend(asked.csr.has_further_subject.then(|| left_out.to_owned()));
        Ok(issued)
    }

    fn class(&self, name: &ObjectName, namespace: &ObjectName) -> Result<Arc<Class>, Notice> {
        let classes = &self.context.classes;
        if classes.entry(name.as_str()).is_none() {
            let cause = format_args!(
                "SecretClass {name} does not exist: create it, or correct issuerRef.name"
            );
            return Err(Notice::new(Reason::WaitingForClass, cause));
        }
        classes.get_for(name, namespace)
    }

    fn record(
        &self,
        key: &Key,
        request: &CertificateRequest,
        outcome: Result<Issued, NotServed>,
    ) -> Result<Issued, NotServed> {
        let class = request.spec.issuer_ref.class();
        let entry = class.and_then(|it| self.context.classes.entry(it));
        let is_name = |it: &&str| it.parse::<ObjectName>().is_ok();
        let asked = WithoutPod {
            class: class.filter(is_name),
            backend: entry.and_then(|it| it.backend),
            asker: Asker::CertificateRequest {
                namespace: &key.namespace,
                name: &key.name,
                uid: request.metadata.uid.as_deref(),
                certificate: request.certificate().filter(is_name),
                username: request
                    .spec
                    .username
                    .as_deref()
                    .map(|it| &it[..it.floor_char_boundary(512)]),
            },
        };
        let material = outcome.as_ref().map(|it| Material::of_chain(&it.chain));
        self.context
            .audit
            .record(&asked, material.as_ref().map(Some).map_err(|it| *it))?;
        outcome
    }
}

fn open(request: &Request) -> Option<&CertificateRequest> {
    match &request.state {
        State::Open(request) => Some(request),
        State::Issued(_) => None,
    }
}

fn no_signer(class: &Class) -> Notice {
    let (name, patch) = (
        &class.name,
        r#"{"spec":{"certificateRequests":{"enabled":true}}}"#,
    );
    let fix = match class.ca() {
        Some(_) => format!(
            "To allow it, an administrator can run: kubectl patch secretclass {name} --type=merge -p '{patch}'"
        ),
        None => "Only an autoTls class can: correct issuerRef.name".to_owned(),
    };
    let cause = format_args!("SecretClass {name} signs no CertificateRequests. {fix}");
    Notice::new(Reason::NotASigner, cause)
}
