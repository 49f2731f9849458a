//! The signer for PodCertificateRequests. The Lease holder runs it.
//!
//! A denial is final for a Pod, even at a renewal. So only what can never work is denied. Any other
//! request stays open, its Pod is told why, and it is tried again every few seconds.

mod case;
mod events;
mod request;
#[cfg(test)]
mod tests;

use std::{fmt, sync::Arc};

use keyrail_kube::{CallError, Key, Mirror, Quota, call, run_fair_work_queue};
use keyrail_runtime::{ByNamespace, Metrics, clock};
use keyrail_volume::{Notice, ObjectName, Reason};
use kube::{
    Api,
    api::{Patch, PatchParams},
    core::ApiResource,
    runtime::watcher,
};
use prometheus_client::metrics::{counter::Counter, family::Family};
use serde_json::Value;

use self::{
    case::{Case, Checked},
    request::{Request, RequestObject},
};
use super::authorize::{Authorization, Authorizer, Claimed, NodesPod};
use crate::{
    audit,
    backend::{Material, NotServed, auto_tls::Signed},
    context::Context,
};

/// Room for about 2,000 open requests. Further ones are read as those are answered.
const QUOTA: Quota<Request> = Quota {
    mib_per_namespace: 4,
    weigh: Request::weight,
};

/// Why a request gets no certificate.
#[derive(Debug)]
enum Unsigned {
    /// Someone can still fix it.
    Open(NotServed),
    Denied(Notice),
}

impl From<NotServed> for Unsigned {
    fn from(cause: NotServed) -> Self {
        Self::Open(cause)
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Job(Key);

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "answer PodCertificateRequest {}", self.0)
    }
}

pub struct Signer {
    context: Arc<Context>,
    authorizer: Arc<Authorizer>,
    answers: Family<[(&'static str, &'static str); 1], Counter>,
    open: ByNamespace,
}

impl Signer {
    pub(super) fn new(metrics: &Metrics, authorizer: Arc<Authorizer>) -> Self {
        let context = authorizer.context.clone();
        Self {
            context,
            authorizer,
            answers: metrics.add(
                "pod_certificate_answers",
                "PodCertificateRequests that were answered, by outcome",
                Family::default(),
            ),
            open: ByNamespace::new(
                metrics,
                "pod_certificate_requests_open",
                "PodCertificateRequests that wait for an answer",
            ),
        }
    }

    /// Answers requests until the future is dropped.
    pub async fn run(&self) {
        let work = async |resource: &ApiResource| self.serve(resource).await;
        let api = &self.context.certificates_api;
        api.while_served(|served| served.requests, work).await;
    }

    async fn serve(&self, resource: &ApiResource) {
        let requests = Mirror::with_quota(
            "PodCertificateRequests",
            Api::<RequestObject>::all_with(self.context.client.clone(), resource),
            watcher::Config::default(),
            QUOTA,
            Request::if_open,
        );
        let mut changes = requests.changes();
        self.context.classes.until_loaded().await;
        let _on_lost_lease = self.open.cleared_on_drop();
        let due = || {
            let entries = requests.entries().into_iter();
            let jobs: Vec<_> = entries.map(|(key, _)| Job(key)).collect();
            self.open
                .count(jobs.iter().map(|it| it.0.namespace.as_str()));
            jobs
        };
        let answer = async |Job(key): &Job| match requests.get(key) {
            Some(request) => self.answer(resource, &request).await,
            None => Ok(()),
        };
        run_fair_work_queue(
            due,
            |job| &job.0.namespace,
            async || changes.any().await,
            answer,
        )
        .await;
    }

    async fn answer(&self, resource: &ApiResource, request: &Request) -> Result<(), CallError> {
        let found = self.context.pods.find(&request.pod, |_| true).await?;
        let class = self.context.classes.entry(request.class.as_str());
        // The API server has authenticated the node.
        let mut authorization = self.authorizer.begin(audit::Request {
            node: Some(request.node.clone()),
            service_account: Some(request.service_account.clone()),
            class: Some(request.class.clone()),
            backend: class.and_then(|it| it.backend),
            pod_certificate_request: Some(&request.name),
            ..audit::Request::new(&request.pod, "")
        });
        let pod = authorization.found_pod(found, request.node.clone(), Claimed::default());
        let case = Case::new(request, pod.as_ref().ok().map(|it| &*it.facts));
        let asked = &mut authorization.request;
        asked.volume = case.volume().map_or("", ObjectName::as_str);
        asked.is_renewal = case.is_renewal();
        asked.pod_is_deleting = case.pod.is_some_and(|it| it.is_deleting);
        let outcome = match &pod {
            Ok(pod) => sign(&mut authorization, pod, &case, resource).await,
            Err(NotServed::Refused(cause)) => Err(Unsigned::Denied(cause.clone())),
            Err(other) => Err(other.clone().into()),
        };
        let outcome = record(&authorization, outcome);

        let recorder = &self.context.recorder;
        let status = match &outcome {
            Ok(signed) => request.issued(signed, clock::now()),
            Err(Unsigned::Denied(cause)) => request.denied(cause, clock::now()),
            Err(Unsigned::Open(cause)) => {
                events::waiting(recorder, &case, &cause.clone().into_cause());
                return Ok(());
            }
        };
        match self.write(resource, request, status).await {
            Ok(()) => self.announce(&case, outcome),
            // It has gone with its Pod, or the last Lease holder has answered it.
            Err(error) if error.is_not_found() || error.is_conflict() => {}
            Err(error) if error.is_outage() => return Err(error),
            Err(error) => {
                events::waiting(recorder, &case, &not_accepted(&error));
                return Err(error);
            }
        }
        Ok(())
    }

    async fn write(
        &self,
        resource: &ApiResource,
        request: &Request,
        status: Value,
    ) -> Result<(), CallError> {
        let (client, namespace) = (self.context.client.clone(), request.pod.namespace.as_str());
        let requests = Api::<RequestObject>::namespaced_with(client, namespace, resource);
        call(requests.patch_status(
            &request.name,
            &PatchParams::default(),
            &Patch::Merge(status),
        ))
        .await
        .map(drop)
    }

    /// Tells of an answer that the API server has taken.
    fn announce(&self, case: &Case<'_>, outcome: Result<Signed, Unsigned>) {
        let (pod, request) = (&case.request.pod, &case.request.name);
        let count = |outcome| self.answers.get_or_create(&[("outcome", outcome)]).inc();
        match outcome {
            Ok(signed) => {
                tracing::info!(%pod, request, "issued");
                count("issued");
                events::issued(&self.context.recorder, case, &signed.warnings);
            }
            Err(Unsigned::Denied(cause)) => {
                tracing::warn!(%pod, request, %cause, "denied");
                count("denied");
                events::denied(&self.context.recorder, case, &cause);
            }
            Err(Unsigned::Open(_)) => {}
        }
    }
}

async fn sign(
    authorization: &mut Authorization<'_>,
    pod: &NodesPod,
    case: &Case<'_>,
    resource: &ApiResource,
) -> Result<Signed, Unsigned> {
    let Checked {
        public_key,
        options,
        warnings,
    } = case.check(resource)?;
    let class = authorization.class(&case.request.class, Some("correct signerName"))?;
    let backend = class.as_signer().map_err(NotServed::Waiting)?;
    let (options, meter) = (options.into_options(&class.policy), authorization.meter());
    let grant = authorization.grant(pod, &class, &options, &meter).await?;
    let mut signed = backend
        .sign_for_kubelet(grant, public_key, case.request.longest, &meter)
        .await?;
    signed.warnings.extend(warnings);
    Ok(signed)
}

fn record(
    authorization: &Authorization<'_>,
    outcome: Result<Signed, Unsigned>,
) -> Result<Signed, Unsigned> {
    match &outcome {
        Ok(signed) => authorization.record(Ok(Some(&Material::of_chain(&signed.chain)))),
        Err(Unsigned::Denied(cause)) => {
            authorization.record(Err(&NotServed::Refused(cause.clone())))
        }
        Err(Unsigned::Open(cause)) => authorization.record(Err(cause)),
    }?;
    outcome
}

fn not_accepted(error: &CallError) -> Notice {
    // The API server may quote the whole chain, and gives its reason after that.
    let said = error.to_string();
    let said = said
        .rsplit("-----END CERTIFICATE-----")
        .next()
        .unwrap_or(&said);
    Notice::new(
        Reason::SigningFailed,
        format_args!(
            "the issuer's answer is not accepted. Check its clock and its permissions: {said}"
        ),
    )
}
