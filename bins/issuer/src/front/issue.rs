//! Answers a node's question for a volume's content: authenticate, look up the facts, entitle, and
//! ask the backend.

use std::sync::Arc;

use keyrail_api::pod::PodFacts;
use keyrail_messages::issue::{Issue, Verdict};
use keyrail_runtime::Metrics;
use keyrail_volume::{
    Notice, ObjectName, Reason,
    options::{Options, Renewal},
    scope::Scope,
};
use prometheus_client::metrics::{counter::Counter, family::Family};

use super::{
    caller::{Authenticator, forbidden},
    name_facts::NameFacts,
    passwords::Passwords,
    verdict::{self, Rejection},
};
use crate::{
    audit::{self, Request},
    backend::{NotServed, Order, Outcome},
    class::Class,
    context::Context,
};

pub struct IssueHandler {
    context: Arc<Context>,
    authenticator: Arc<Authenticator>,
    name_facts: Arc<NameFacts>,
    passwords: Passwords,
    verdicts: Family<[(&'static str, &'static str); 1], Counter>,
}

/// The volume in question, as the API server has it.
struct Volume {
    node: ObjectName,
    pod: Arc<PodFacts>,
    class: Arc<Class>,
    options: Options,
    renewal: Renewal,
}

impl IssueHandler {
    pub fn new(
        metrics: &Metrics,
        context: Arc<Context>,
        authenticator: Arc<Authenticator>,
        name_facts: Arc<NameFacts>,
    ) -> Self {
        let verdicts = metrics.add(
            "issuer_verdicts",
            "Questions from nodes, by answer",
            Family::default(),
        );
        Self {
            passwords: Passwords::new(context.client.clone(), context.access.clone()),
            context,
            authenticator,
            name_facts,
            verdicts,
        }
    }

    pub async fn answer(self: Arc<Self>, question: Issue) -> Verdict {
        let mut request = Request {
            pod: &question.pod,
            volume: question.volume.as_str(),
            node: None,
            service_account: None,
            class: None,
            backend: None,
            is_renewal: question.is_renewal,
            pod_is_deleting: question.pod_is_deleting,
            pod_certificate_request: None,
        };
        let verdict = match self.find_volume(&question, &mut request).await {
            Ok(volume) => {
                let signs_callers_key = volume.class.backend.capabilities().signs_callers_key;
                let outcome = self.issue(volume, &question, signs_callers_key).await;
                verdict::of(self.record(&request, outcome), &question, signs_callers_key)
            }
            Err(rejection) => {
                if let Rejection::NotServed(cause) = &rejection {
                    self.record_refusal(&request, cause);
                }
                rejection.into()
            }
        };
        let (pod, volume) = (&question.pod, &question.volume);
        let outcome = match &verdict {
            Verdict::Issued(_) => {
                tracing::info!(%pod, %volume, throwaway = question.pod_is_deleting, "issued");
                "issued"
            }
            Verdict::Refused(cause) => {
                tracing::warn!(%pod, %volume, %cause, "refused");
                "refused"
            }
            Verdict::Waiting(cause) | Verdict::WaitingForFiles(cause) => {
                tracing::debug!(%pod, %volume, %cause, "not yet");
                "waiting"
            }
            Verdict::NeedsKey(_) | Verdict::PodIsDeleting => "ask_again",
            Verdict::Unchanged | Verdict::Changed { .. } => "checked",
        };
        self.verdicts.get_or_create(&[("verdict", outcome)]).inc();
        verdict
    }

    /// Nothing is given out that has no record.
    fn record(
        &self,
        request: &Request<'_>,
        outcome: Result<Outcome, NotServed>,
    ) -> Result<Outcome, NotServed> {
        match &outcome {
            Ok(Outcome::Issued(_, material)) => self
                .context
                .audit
                .issued(request, material)
                .map_err(|error| NotServed::Waiting(audit::unwritten(error)))?,
            Ok(_) => {}
            Err(cause) => self.record_refusal(request, cause),
        }
        outcome
    }

    fn record_refusal(&self, request: &Request<'_>, not_served: &NotServed) {
        if let Some(cause) = not_served.as_refusal()
            && let Err(error) = self.context.audit.refused(request, cause)
        {
            tracing::error!(%error, "cannot write an audit record");
        }
    }

    /// Notes in `request` what it has established, also if it then fails.
    async fn find_volume(
        &self,
        question: &Issue,
        request: &mut Request<'_>,
    ) -> Result<Volume, Rejection> {
        // The node may have seen a change that our watch has not shown yet.
        let is_current = |pod: &PodFacts| {
            (pod.is_deleting || !question.pod_is_deleting)
                && !(pod.ips.is_empty() && question.pod_has_ips)
        };
        let node = self.authenticator.node_of(&question.token).await?;
        request.node = Some(node.clone());
        let pod = self
            .authenticator
            .pod_on(&node, &question.pod, is_current)
            .await?;
        request.service_account = Some(pod.service_account.clone());
        verdict::check_pod(&pod, question)?;
        let volume = pod.volume(&question.volume);
        let volume = volume
            .ok_or_else(|| NotServed::Refused(forbidden("the Pod has no such Keyrail volume")))?;
        let options = match question.is_renewal {
            true => pod.options(volume),
            false => pod.options_to_mount(volume),
        };
        let options = options.map_err(|faults| NotServed::Refused(faults.into()))?;
        let classes = &self.context.classes;
        request.class = Some(options.class.clone());
        request.backend = classes
            .entry(options.class.as_str())
            .and_then(|it| it.backend);
        let class = classes
            .get_for(&options.class, &pod.id.namespace)
            .map_err(|cause| {
                // A replica that has listed no class yet must not tell a running Pod that its class
                // is missing.
                let is_unknown = question.is_renewal && !classes.is_loaded();
                NotServed::Waiting(if is_unknown {
                    Notice::of(Reason::Unavailable, cause)
                } else {
                    cause
                })
            })?;
        let renewal = options
            .renewal
            .or(class.renewal)
            .unwrap_or(Renewal::by_default(volume.is_inline));
        Ok(Volume {
            node,
            pod,
            class,
            options,
            renewal,
        })
    }

    async fn issue(
        &self,
        mut volume: Volume,
        question: &Issue,
        signs_callers_key: bool,
    ) -> Result<Outcome, NotServed> {
        let pod = volume.pod.clone();
        let mut meter = self.context.rate_limits.meter(&pod.id.namespace);
        // A throwaway certificate waits for nothing: no listener, and no rate limit.
        let is_throwaway = question.pod_is_deleting && signs_callers_key;
        if is_throwaway {
            volume
                .options
                .scopes
                .retain(|scope| !matches!(scope, Scope::ListenerVolume(_)));
            meter.is_waived = true;
        }
        let labels = self.context.namespaces.labels(pod.id.namespace.as_str());
        let grant = self
            .name_facts
            .grant(
                &pod,
                &volume.node,
                &volume.options,
                &volume.class.rules(labels.as_deref()),
                &meter,
            )
            .await?;
        let password = self
            .passwords
            .of(&pod.id.namespace, &volume.options.output, &meter)
            .await;
        let (password, password_version) = password.map_err(NotServed::Waiting)?;
        let order = Order {
            grant,
            pod: &pod,
            volume: &question.volume,
            options: volume.options,
            renewal: volume.renewal,
            public_key: question.public_key.as_ref(),
            is_throwaway,
            held: question.check.as_ref(),
            held_source: question.source.as_deref(),
            warnings: password.warning().into_iter().collect(),
            password,
            password_version,
            meter: &meter,
        };
        volume.class.backend.issue(order).await
    }
}
