//! Asks the issuer for SVIDs, on behalf of a socket of the Workload API.

use keyrail_bus::Retries;
use keyrail_messages::{
    Question,
    follow::Anchors,
    svids::{
        IssueJwtSvid, IssueX509Svid, JwtSvid, Reply, Socket, SvidRevision, X509Answer, X509Svid,
    },
};
use keyrail_pki::{KeyType, PrivateKey};
use keyrail_spiffe::{Audiences, SpiffeId};
use keyrail_volume::{Notice, ObjectName, PodId, Reason};
use secrecy::SecretString;
use tokio::time::timeout;

use super::{Authenticated, Check, Freshness, IssuerClient, NotServed};
use crate::{
    keys,
    limits::{self, Urgency},
};

/// A socket that needs SVIDs. Keep it between attempts, so that a slow key is made only once.
pub struct SvidRequest<'a> {
    pod: &'a PodId,
    volume: &'a ObjectName,
    /// The socket is in use already, so it goes before its namespace's new mounts.
    pub is_renewal: bool,
    /// The timeout of the next question and the pause before it, which follow from earlier answers.
    pub retries: Retries,
    /// What the class last asked for.
    key_type: KeyType,
    key: Option<PrivateKey>,
}

impl<'a> SvidRequest<'a> {
    /// For a socket that is not in use yet, or for a token.
    pub fn new(pod: &'a PodId, volume: &'a ObjectName) -> Self {
        Self {
            pod,
            volume,
            is_renewal: false,
            retries: Retries::default(),
            key_type: KeyType::P256,
            key: None,
        }
    }
}

impl IssuerClient {
    /// One attempt to get an X.509-SVID, for a key that is made here.
    pub async fn x509_svid(
        &self,
        request: &mut SvidRequest<'_>,
    ) -> Result<(X509Svid, PrivateKey), NotServed> {
        // The issuer may answer the first question with the type of key that it needs.
        for _ in 0..2 {
            let key = match request.key.take() {
                Some(key) => key,
                None => self.svid_key(request).await.map_err(NotServed::Refused)?,
            };
            let question = IssueX509Svid {
                socket: self.socket(request)?,
                public_key: Some(key.public_key()),
                is_renewal: request.is_renewal,
                check: None,
            };
            match self.ask_for_socket(request, question, false).await {
                Ok(X509Answer::Issued(svid)) => return Ok((self.with_newest_bundles(*svid)?, key)),
                Ok(X509Answer::NeedsKey(needed)) => request.key_type = needed,
                Ok(_) => break,
                Err(not_served) => {
                    request.key = Some(key);
                    return Err(not_served);
                }
            }
        }
        let cause = "waiting for the issuers to agree on the key type of the SecretClass";
        Err(NotServed::Waiting(Notice::new(
            Reason::WaitingForClass,
            cause,
        )))
    }

    fn with_newest_bundles(&self, mut svid: X509Svid) -> Result<X509Svid, NotServed> {
        let revision = &mut svid.revision.certificate;
        let newer = self.classes.newer_trust(&svid.class, revision);
        if let Some(newer) = newer.map_err(NotServed::Waiting)?
            && let Anchors::Spiffe(bundles) = &newer.anchors
        {
            svid.bundles.clone_from(bundles);
        }
        Ok(svid)
    }

    /// Whether an X.509-SVID is still current. `bundles` is that part of its [`SvidRevision`].
    pub async fn check_svid(
        &self,
        request: &mut SvidRequest<'_>,
        check: Check<'_>,
        held: &SvidRevision,
    ) -> Result<Freshness, NotServed> {
        let asking = async {
            let question = IssueX509Svid {
                socket: self.socket(request)?,
                public_key: None,
                is_renewal: true,
                check: Some(SvidRevision {
                    certificate: check.revision.clone(),
                    ..held.clone()
                }),
            };
            let answer = self.ask_for_socket(request, question, check.can_wait);
            Ok(match answer.await? {
                X509Answer::Current { sources } => Freshness::Current {
                    sources,
                    password: None,
                    mode: None,
                },
                X509Answer::Unchanged => Freshness::UNCHANGED,
                _ => Freshness::Stale,
            })
        };
        self.unless_busy(check, asking).await
    }

    /// One attempt to get a JWT-SVID. `subject` is the ID that the workload named, if any.
    pub async fn jwt_svid(
        &self,
        request: &mut SvidRequest<'_>,
        audiences: Audiences,
        subject: Option<SpiffeId>,
    ) -> Result<JwtSvid, NotServed> {
        let question = IssueJwtSvid {
            socket: self.socket(request)?,
            audiences,
            subject,
        };
        self.ask_for_socket(request, question, false).await
    }

    async fn svid_key(&self, request: &SvidRequest<'_>) -> Result<PrivateKey, Notice> {
        let namespace = &request.pod.namespace;
        if request.is_renewal && !keys::is_cheap(request.key_type) {
            self.limits.renewal_key_rate.take(namespace.as_str()).await;
        }
        let key = self.keys.take(namespace, request.key_type).await;
        key.map_err(|error| Notice::new(Reason::KeyFailed, error))
    }

    fn socket(&self, request: &SvidRequest<'_>) -> Result<Socket, NotServed> {
        Ok(Socket {
            token: self.token.read().map_err(NotServed::Waiting)?,
            pod: request.pod.clone(),
            volume: request.volume.clone(),
        })
    }

    async fn ask_for_socket<T, Q>(
        &self,
        request: &mut SvidRequest<'_>,
        question: Q,
        can_wait: bool,
    ) -> Result<T, NotServed>
    where
        Q: Authenticated + Question<Answer = Reply<T>>,
    {
        let namespace = &request.pod.namespace;
        let urgency = if request.is_renewal {
            Urgency::Running
        } else {
            Urgency::New
        };
        let permit = self.limits.issuer_permit(namespace, urgency);
        let _permit = timeout(request.retries.timeout(), permit)
            .await
            .map_err(|_| {
                NotServed::Waiting(
                    self.recent_outage()
                        .unwrap_or_else(|| limits::throttled(namespace)),
                )
            })?;
        match self.send(&mut request.retries, question, can_wait).await {
            Ok(Reply::Granted(answer)) => Ok(answer),
            Ok(Reply::Waiting(cause)) | Err(cause) => Err(NotServed::Waiting(cause)),
            Ok(Reply::Refused(cause)) => Err(NotServed::Refused(cause)),
        }
    }
}

impl Authenticated for IssueX509Svid {
    fn token(&mut self) -> &mut SecretString {
        &mut self.socket.token
    }

    fn wait_in(answer: &Self::Answer) -> Option<&Notice> {
        answer.wait()
    }
}

impl Authenticated for IssueJwtSvid {
    fn token(&mut self) -> &mut SecretString {
        &mut self.socket.token
    }

    fn wait_in(answer: &Self::Answer) -> Option<&Notice> {
        answer.wait()
    }
}
