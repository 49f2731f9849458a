//! A node's client of the issuer: it makes the key, keeps within the node's limits, and asks over
//! the bus.

mod follow;
mod request;
mod svids;
mod throttle;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use keyrail_bus::{AskError, Bus, Notifications, Retries};
use keyrail_fair::Permit;
use keyrail_messages::{
    Question,
    follow::Anchors,
    issue::{Body, Content, Issue, Verdict, WhichClaims},
    listeners::{AreListenersReady, ListenerVolumes, Resolution},
    subjects::Topic,
};
use keyrail_pki::{KeyType, PrivateKey};
use keyrail_volume::{Notice, ObjectName, PodId, Reason};
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};
use tokio::time::timeout;

use self::throttle::Throttle;
pub use self::{
    request::{Check, Freshness, IssueRequest, Issued, NotServed},
    svids::SvidRequest,
};
use crate::{
    classes::Classes,
    keys::{self, Keys},
    limits::{self, Limits, Urgency},
    token::TokenFile,
};

/// A question that shows the node's token.
trait Authenticated: Question + Sync {
    fn token(&mut self) -> &mut SecretString;

    /// The cause, if the answer is "not yet". The token may then not have been accepted.
    fn wait_in(answer: &Self::Answer) -> Option<&Notice>;
}

impl Authenticated for Issue {
    fn token(&mut self) -> &mut SecretString {
        &mut self.token
    }

    fn wait_in(answer: &Verdict) -> Option<&Notice> {
        match answer {
            Verdict::Waiting(cause) => Some(cause),
            _ => None,
        }
    }
}

/// Asks the issuer for volumes' content. One is shared by all volumes on a node.
pub struct IssuerClient {
    bus: Bus,
    limits: Arc<Limits>,
    token: TokenFile,
    /// The last token that the issuer accepted. The kubelet may have replaced it since.
    accepted_token: Mutex<Option<SecretString>>,
    throttle: Mutex<Throttle>,
    keys: Keys,
    /// The key that each class last asked for, which saves a round trip. `None` for a class that
    /// gives files.
    key_types: Mutex<HashMap<ObjectName, Option<KeyType>>>,
    /// What it has learnt of the classes in use.
    pub classes: Classes,
}

impl IssuerClient {
    /// `token` proves the node's name, and `keys` supplies the keys to be signed.
    pub fn new(bus: Bus, limits: Arc<Limits>, token: TokenFile, keys: Keys) -> Self {
        Self {
            bus,
            limits,
            token,
            accepted_token: Mutex::default(),
            throttle: Mutex::default(),
            keys,
            key_types: Mutex::default(),
            classes: Classes::default(),
        }
    }

    /// One attempt for a live Pod. No key is made while it waits for its listeners.
    pub async fn for_live_pod(&self, request: &mut IssueRequest<'_>) -> Result<Issued, NotServed> {
        self.check_listeners(request)
            .await
            .map_err(NotServed::Waiting)?;
        let expected = self
            .key_types
            .lock()
            .get(&request.options.class)
            .copied()
            .flatten();
        self.ask_issuer(request, expected, false).await
    }

    /// One attempt for a Pod that is being deleted. It goes first in its namespace's queue, and
    /// skips the listener check and the rate limit.
    pub async fn for_deleting_pod(
        &self,
        request: &mut IssueRequest<'_>,
    ) -> Result<Issued, NotServed> {
        self.ask_issuer(request, Some(KeyType::P256), true).await
    }

    /// Whether the class has been seen to give finished files, and not a certificate for the node's
    /// key.
    pub fn gives_files(&self, class: &ObjectName) -> bool {
        self.key_types.lock().get(class) == Some(&None)
    }

    /// Asks whether a volume's content is still current. Nothing is issued.
    pub async fn check(
        &self,
        request: &mut IssueRequest<'_>,
        check: Check<'_>,
    ) -> Result<Freshness, NotServed> {
        let asking = async {
            let question = Issue {
                check: Some(check.revision.clone()),
                needs_password: check.needs_password,
                ..self.question(request, false)?
            };
            let permit = self.permit(request, false).await;
            let _permit = permit.map_err(NotServed::Waiting)?;
            Ok(match self.ask(request, question, check.can_wait).await? {
                Verdict::Changed { .. } => Freshness::Stale,
                Verdict::Current {
                    sources,
                    password,
                    mode,
                } => Freshness::Current {
                    sources,
                    password,
                    mode,
                },
                _ => Freshness::UNCHANGED,
            })
        };
        self.unless_busy(check, asking).await
    }

    /// Postpones a check that can wait, if the issuers have just refused it or another question.
    async fn unless_busy(
        &self,
        check: Check<'_>,
        asking: impl Future<Output = Result<Freshness, NotServed>>,
    ) -> Result<Freshness, NotServed> {
        let gives_way = || check.can_wait && self.throttle.lock().holds_back_checks();
        if gives_way() {
            return Ok(Freshness::Postponed);
        }
        match asking.await {
            Err(NotServed::Waiting(cause)) if cause.is_transient() && gives_way() => {
                Ok(Freshness::Postponed)
            }
            answer => answer,
        }
    }

    /// Maps the names of the Pod's PersistentVolumes to the names of its volumes.
    pub async fn claims(&self, pod: &PodId) -> Result<BTreeMap<ObjectName, ObjectName>, Notice> {
        let _permit = self
            .limits
            .issuer_permit(&pod.namespace, Urgency::Running)
            .await;
        let question = WhichClaims {
            token: self.token.read()?,
            pod: pod.clone(),
        };
        self.bus
            .ask_sealed(&question, Retries::default().timeout())
            .await?
            .into_result()
    }

    /// Why questions have recently gone unanswered, if they have. A long queue is then due to the
    /// outage, and must not be reported as throttling.
    pub fn recent_outage(&self) -> Option<Notice> {
        self.throttle.lock().outage()
    }

    async fn permit(
        &self,
        request: &IssueRequest<'_>,
        pod_is_deleting: bool,
    ) -> Result<Permit, Notice> {
        let urgency = match request.in_use_by {
            _ if pod_is_deleting => Urgency::Deleting,
            Some(_) => Urgency::Running,
            None => Urgency::New,
        };
        self.permit_within_timeout(
            request,
            self.limits.issuer_permit(&request.pod.namespace, urgency),
        )
        .await
    }

    async fn permit_within_timeout(
        &self,
        request: &IssueRequest<'_>,
        permit: impl Future<Output = Permit>,
    ) -> Result<Permit, Notice> {
        let permit = timeout(request.retries.timeout(), permit).await;
        permit.map_err(|_| {
            self.recent_outage()
                .unwrap_or_else(|| limits::throttled(&request.pod.namespace))
        })
    }

    fn note<T>(&self, retries: &mut Retries, answer: Result<T, AskError>) -> Result<T, Notice> {
        retries.note(&answer);
        let is_busy = matches!(answer, Err(AskError::Busy(_)));
        answer
            .map_err(Notice::from)
            .inspect_err(|cause| self.throttle.lock().note_failure(cause, is_busy))
    }

    /// Notifications of changes in the Pod's listeners, if the volume has any and the bus is up.
    pub async fn listener_changes(&self, request: &IssueRequest<'_>) -> Option<Notifications> {
        request.options.listener_volumes().next()?;
        self.bus
            .listen(Topic::ListenersChanged, &request.pod.uid)
            .await
    }

    async fn check_listeners(&self, request: &mut IssueRequest<'_>) -> Result<(), Notice> {
        let volumes: Vec<_> = request.options.listener_volumes().cloned().collect();
        if volumes.is_empty() {
            return Ok(());
        }
        let question = AreListenersReady(ListenerVolumes {
            pod: request.pod.clone(),
            volumes,
            claims: Default::default(),
        });
        let _permit = self
            .permit_within_timeout(request, self.limits.resolver_permit(&request.pod.namespace))
            .await?;
        match self.bus.ask(&question, request.retries.timeout()).await {
            // The retries are left alone, so that the issuer's answer decides them.
            Ok(Resolution::Ready(_)) => Ok(()),
            answer => self
                .note(&mut request.retries, answer)?
                .into_result()
                .map(drop),
        }
    }

    async fn ask_issuer(
        &self,
        request: &mut IssueRequest<'_>,
        mut key_type: Option<KeyType>,
        pod_is_deleting: bool,
    ) -> Result<Issued, NotServed> {
        // The issuer may answer the first question with the type of key that it needs.
        for _ in 0..2 {
            if let Some(key_type) = key_type.filter(|_| request.options.output.private_parts) {
                self.provide_key(request, key_type)
                    .await
                    .map_err(NotServed::Refused)?;
            }
            let permit = Some(
                self.permit(request, pod_is_deleting)
                    .await
                    .map_err(NotServed::Waiting)?,
            );
            let question = self.question(request, pod_is_deleting)?;
            match self.ask(request, question, false).await? {
                Verdict::Issued(mut content) => {
                    self.update_trust(&request.options.class, &mut content)?;
                    return Ok(Issued {
                        content: *content,
                        key: request.key.take(),
                        permit,
                    });
                }
                Verdict::NeedsKey(needed) => key_type = Some(needed),
                _ => break,
            }
        }
        let cause = format_args!(
            "waiting for the issuers to agree on the key type of SecretClass {}",
            request.options.class
        );
        Err(NotServed::Waiting(Notice::new(
            Reason::WaitingForClass,
            cause,
        )))
    }

    fn update_trust(&self, class: &ObjectName, content: &mut Content) -> Result<(), NotServed> {
        let newer = self.classes.newer_trust(class, &mut content.revision);
        if let Some(newer) = newer.map_err(NotServed::Waiting)?
            && let Anchors::Bundle(bundle) = &newer.anchors
            && let Body::Certificate { trust, .. } = &mut content.body
        {
            trust.clone_from(bundle);
        }
        Ok(())
    }

    fn question(
        &self,
        request: &IssueRequest<'_>,
        pod_is_deleting: bool,
    ) -> Result<Issue, NotServed> {
        Ok(Issue {
            token: self.token.read().map_err(NotServed::Waiting)?,
            pod: request.pod.clone(),
            volume: request.volume.clone(),
            public_key: request.key.as_ref().map(PrivateKey::public_key),
            pod_is_deleting,
            is_renewal: request.in_use_by.is_some(),
            pod_has_ips: request.in_use_by.is_some_and(|pod| !pod.ips.is_empty()),
            check: None,
            needs_password: false,
            source: request.source.map(str::to_owned),
        })
    }

    /// The verdict, unless it is one that ends the attempt.
    async fn ask(
        &self,
        request: &mut IssueRequest<'_>,
        question: Issue,
        can_wait: bool,
    ) -> Result<Verdict, NotServed> {
        let verdict = self
            .send(&mut request.retries, question, can_wait)
            .await
            .map_err(NotServed::Waiting)?;
        let learnt = match &verdict {
            Verdict::NeedsKey(needed) => Some(Some(*needed)),
            Verdict::Issued(content) if matches!(content.body, Body::Files(_)) => Some(None),
            Verdict::WaitingForFiles(_) => Some(None),
            _ => None,
        };
        self.key_types
            .lock()
            .extend(learnt.map(|key_type| (request.options.class.clone(), key_type)));
        match verdict {
            Verdict::PodIsDeleting => Err(NotServed::PodIsDeleting),
            Verdict::Waiting(cause) | Verdict::WaitingForFiles(cause) => {
                Err(NotServed::Waiting(cause))
            }
            Verdict::Refused(cause) => Err(NotServed::Refused(cause)),
            other => Ok(other),
        }
    }

    async fn send<Q: Authenticated>(
        &self,
        retries: &mut Retries,
        mut question: Q,
        can_wait: bool,
    ) -> Result<Q::Answer, Notice> {
        let mut has_fallen_back = false;
        loop {
            let (bus, time_limit) = (&self.bus, retries.timeout());
            let answer = match can_wait {
                true => bus.ask_sealed_unless_busy(&question, time_limit).await,
                false => bus.ask_sealed(&question, time_limit).await,
            };
            let answer = self.note(retries, answer)?;
            if Q::is_provisional(&answer) {
                // Not the answer's own cause, which may name one tenant's Secret.
                let cause = "the API server cannot be reached from the issuer";
                let cause = Notice::new(Reason::ApiServerUnavailable, cause);
                self.throttle.lock().note_failure(&cause, false);
                // No replica can review a token that is new to it, but one may know the last.
                let shown = question.token();
                if let Some(accepted) = self.accepted_token.lock().clone()
                    && accepted.expose_secret() != shown.expose_secret()
                    && !has_fallen_back
                {
                    (*shown, has_fallen_back) = (accepted, true);
                    continue;
                }
            } else if Q::wait_in(&answer).is_none() {
                *self.accepted_token.lock() = Some(question.token().clone());
            }
            return Ok(answer);
        }
    }

    async fn provide_key(
        &self,
        request: &mut IssueRequest<'_>,
        key_type: KeyType,
    ) -> Result<(), Notice> {
        if request
            .key
            .as_ref()
            .is_none_or(|key| key.public_key().key_type() != Some(key_type))
        {
            let namespace = &request.pod.namespace;
            if request.in_use_by.is_some() && !keys::is_cheap(key_type) {
                self.limits.renewal_key_rate.take(namespace.as_str()).await;
            }
            request.key = Some(
                self.keys
                    .take(namespace, key_type)
                    .await
                    .map_err(|error| Notice::new(Reason::KeyFailed, error))?,
            );
        }
        Ok(())
    }
}
