//! Answers a node's request for a volume's content.

use std::sync::Arc;

use keyrail_api::pod::{PodFacts, PodVolume};
use keyrail_messages::issue::{Issue, Verdict};
use keyrail_runtime::Metrics;
use keyrail_volume::{
    ObjectName,
    options::{Options, RenewalMode},
    scope::Scope,
};
use prometheus_client::metrics::{counter::Counter, family::Family};

use super::{
    authorize::{Authorization, Authorizer, NodesPod, forbidden},
    passwords::Passwords,
    verdict,
};
use crate::{
    audit::Request,
    backend::{NotServed, Order, Outcome},
    class::Class,
};

pub struct IssueHandler {
    authorizer: Arc<Authorizer>,
    passwords: Passwords,
    verdicts: Family<[(&'static str, &'static str); 1], Counter>,
}

/// The volume in question, as the API server has it.
struct Volume {
    pod: NodesPod,
    class: Arc<Class>,
    options: Options,
    mode: Option<RenewalMode>,
}

impl IssueHandler {
    pub fn new(metrics: &Metrics, authorizer: Arc<Authorizer>) -> Self {
        let context = &authorizer.context;
        let verdicts = metrics.add(
            "issuer_verdicts",
            "Questions from nodes, by answer",
            Family::default(),
        );
        Self {
            passwords: Passwords::new(context.client.clone(), context.access.clone()),
            authorizer,
            verdicts,
        }
    }

    pub async fn answer(self: Arc<Self>, question: Issue) -> Verdict {
        let verdict = self.verdict(&question).await;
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
            Verdict::Unchanged | Verdict::Current { .. } | Verdict::Changed { .. } => "checked",
        };
        self.verdicts.get_or_create(&[("verdict", outcome)]).inc();
        verdict
    }

    async fn verdict(&self, question: &Issue) -> Verdict {
        let mut authorization = self.authorizer.begin(Request {
            is_renewal: question.is_renewal,
            pod_is_deleting: question.pod_is_deleting,
            ..Request::new(&question.pod, question.volume.as_str())
        });
        // Until the class is known, the node may take it for one that gives certificates.
        let mut signs_callers_key = true;
        let outcome = match find_volume(&mut authorization, question).await {
            Ok(Some(volume)) => {
                signs_callers_key = volume.class.backend.capabilities().signs_callers_key;
                self.issue(&authorization, volume, question, signs_callers_key)
                    .await
            }
            Ok(None) => return Verdict::PodIsDeleting,
            Err(cause) => Err(cause),
        };
        let recorded = authorization.record(outcome.as_ref().map(Outcome::material));
        verdict::of(recorded.and(outcome), question, signs_callers_key)
    }

    async fn issue(
        &self,
        authorization: &Authorization<'_>,
        mut volume: Volume,
        question: &Issue,
        signs_callers_key: bool,
    ) -> Result<Outcome, NotServed> {
        let (pod, mut meter) = (&volume.pod.facts, authorization.meter());
        // A throwaway certificate waits for nothing: no listener, and no rate limit.
        let is_throwaway = question.pod_is_deleting && signs_callers_key;
        if is_throwaway {
            volume
                .options
                .scopes
                .retain(|scope| !matches!(scope, Scope::ListenerVolume(_)));
            meter.is_waived = true;
        }
        // A volume in use is still renewed when it is due. Its check fails, which tells its owner.
        let is_for_new_pod = !(question.is_renewal || is_throwaway) || question.check.is_some();
        if is_for_new_pod && volume.class.backend.capabilities().vouches_for_names {
            volume.options.check_services()?;
        }
        let sources = authorization.sources(&volume.pod, &volume.class);
        let grant = authorization
            .grant(&volume.pod, &volume.class, &volume.options, &meter)
            .await?;
        let password = self
            .passwords
            .of(&pod.id.namespace, &volume.options.output, &meter)
            .await;
        let (password, password_version) = password.map_err(NotServed::Waiting)?;
        let order = Order {
            grant,
            pod,
            node: volume.pod.node(),
            volume: &question.volume,
            options: volume.options,
            mode: volume.mode,
            public_key: question.public_key.as_ref(),
            is_throwaway,
            held: question.check.as_ref(),
            held_source: question.source.as_deref(),
            warnings: password.warning().into_iter().collect(),
            password: password.clone(),
            password_version,
            meter: &meter,
        };
        let follows = order.held.is_some_and(|held| held.sources.is_some());
        Ok(match volume.class.backend.issue(order).await? {
            Outcome::Issued(mut content, material) => {
                content.revision.sources = sources;
                Outcome::Issued(content, material)
            }
            Outcome::Unchanged if follows => Outcome::Current {
                sources,
                password: question.needs_password.then_some(password),
                mode: volume.mode,
            },
            other => other,
        })
    }
}

/// `None` if the Pod is being deleted, and the node has not seen that yet.
async fn find_volume(
    authorization: &mut Authorization<'_>,
    question: &Issue,
) -> Result<Option<Volume>, NotServed> {
    let node = authorization.node(&question.token).await?;
    let pod = authorization.pod(node, verdict::claimed(question)).await?;
    if !verdict::node_knows_state(&pod.facts, question)? {
        return Ok(None);
    }
    let (volume, options) = volume_of(&pod.facts, &question.volume, question.is_renewal)?;
    let class = authorization.class(&options.class, None)?;
    let mode = options.renewal_mode(class.renewal, volume.is_inline);
    Ok(Some(Volume {
        pod,
        class,
        options,
        mode,
    }))
}

pub(super) fn volume_of<'a>(
    pod: &'a PodFacts,
    name: &ObjectName,
    is_in_use: bool,
) -> Result<(&'a PodVolume, Options), NotServed> {
    let volume = pod.volume(name);
    let volume = volume.ok_or_else(|| forbidden("the Pod has no such Keyrail volume"))?;
    let options = match is_in_use {
        true => pod.options(volume),
        false => pod.options_to_mount(volume),
    };
    Ok((
        volume,
        options.map_err(|faults| NotServed::Refused(faults.into()))?,
    ))
}
