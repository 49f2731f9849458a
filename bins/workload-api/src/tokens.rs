//! A volume's JWT-SVIDs. Many clients ask for one with each request that they make, so a token is
//! given out again for the first half of its life.

use std::{collections::HashMap, sync::Arc};

use jiff::Timestamp;
use keyrail_bus::TraceId;
use keyrail_fair::Reservation;
use keyrail_messages::svids::JwtSvid;
use keyrail_node::issuer::SvidRequest;
use keyrail_spiffe::{Audiences, Bundles, SpiffeId};
use parking_lot::Mutex;
use secrecy::ExposeSecret;
use tonic::{Code, Status};

use crate::{
    identity::{Failure, Identity},
    svid::Svid,
};

/// For each volume.
const MOST_KEPT: usize = 32;

#[derive(Default)]
pub struct Tokens(Mutex<HashMap<Audiences, Kept>>);

struct Kept {
    token: JwtSvid,
    /// The bundles when it was signed. If they change, its key may be gone, so it is not reused.
    bundles: Arc<Bundles>,
    _memory: Reservation,
}

impl Tokens {
    /// `subject` is the ID that the workload named, if any.
    pub async fn get(
        &self,
        identity: &Identity,
        audiences: Audiences,
        subject: Option<SpiffeId>,
    ) -> Result<JwtSvid, Status> {
        let svid = identity.current().await?;
        // The issuer is left to refuse another's ID, so that the attempt has an audit record.
        let is_own = subject.as_ref().is_none_or(|id| *id == svid.id);
        let kept = self.kept(&audiences, &svid).filter(|_| is_own);
        let (source, token) = match kept {
            Some(kept) if Timestamp::now() < kept.renew_at => ("cache", kept),
            kept => match (fetch(identity, &audiences, subject).await, kept) {
                (Ok(token), _) => {
                    self.keep(identity, audiences, &token, &svid);
                    ("issuer", token)
                }
                // An older token is better than none.
                (Err((code, _)), Some(kept))
                    if code != Code::PermissionDenied && Timestamp::now() < kept.expires_at =>
                {
                    ("cache", kept)
                }
                (Err((code, cause)), _) => return Err(identity.refuse(code, cause)),
            },
        };
        identity
            .context
            .metrics
            .jwt_svids
            .get_or_create(&[("source", source)])
            .inc();
        Ok(token)
    }

    fn kept(&self, audiences: &Audiences, svid: &Svid) -> Option<JwtSvid> {
        let all = self.0.lock();
        let kept = all.get(audiences).filter(|it| it.bundles == svid.bundles)?;
        Some(kept.token.clone())
    }

    fn keep(&self, identity: &Identity, audiences: Audiences, token: &JwtSvid, svid: &Svid) {
        // The audiences are held twice, and one of those is in the token.
        let Ok(memory) = identity
            .limits
            .reserve(2 * token.token.expose_secret().len() as u64)
        else {
            return;
        };
        let (mut all, now) = (self.0.lock(), Timestamp::now());
        all.retain(|_, it| now < it.token.expires_at && it.bundles == svid.bundles);
        let kept = Kept {
            token: token.clone(),
            bundles: svid.bundles.clone(),
            _memory: memory,
        };
        all.insert(audiences, kept);
        if all.len() > MOST_KEPT {
            let oldest = all.iter().min_by_key(|(_, it)| it.token.renew_at);
            if let Some(oldest) = oldest.map(|(audiences, _)| audiences.clone()) {
                all.remove(&oldest);
            }
        }
    }
}

async fn fetch(
    identity: &Identity,
    audiences: &Audiences,
    subject: Option<SpiffeId>,
) -> Result<JwtSvid, (Code, String)> {
    let admitted = identity.limits.admit_token();
    admitted.map_err(|limit| (Code::ResourceExhausted, limit.to_string()))?;
    let mut request = SvidRequest::new(&identity.pod, &identity.volume);
    let asking = identity
        .context
        .issuer
        .jwt_svid(&mut request, audiences.clone(), subject);
    let span = tracing::info_span!("token", trace = tracing::field::Empty);
    TraceId::follow(span, asking).await.map_err(|not_served| {
        let failure = Failure::from(not_served);
        (failure.code(), failure.cause.message)
    })
}
