//! What nodes are told of an autoTls class, so that they can keep its trust current by themselves.

use jiff::Timestamp;
use keyrail_issuance::Grant;
use keyrail_messages::{
    follow::{self, Anchors, TrustRevision, TrustedCa, VolumeKind, Withdrawal},
    issue::{Revision, Signed},
};
use keyrail_runtime::clock;
use keyrail_volume::Notice;

use super::{class::AutoTls, signer::Signer, trust::Trust};
use crate::{backend::order::inputs_digest, digest::digest};

impl AutoTls {
    /// What volumes of this kind are to trust now.
    pub async fn trust_for(&self, kind: VolumeKind) -> Result<follow::Trust, Notice> {
        self.warm_up().await;
        if let Some(class) = self.as_spiffe().filter(|_| kind == VolumeKind::Socket) {
            return class.trust_for_sockets().await;
        }
        let now = clock::now();
        let trust = self.trust(now)?;
        let anchors = Anchors::Bundle(trust.bundle.clone());
        Ok(self.for_nodes(&trust, trust.revision(now), anchors))
    }

    /// Whether a watch that its trust depends on has failed, so that the trust may be out of date.
    pub fn is_cut_off(&self) -> bool {
        let (caches, mut roots) = (&self.caches, self.settings.roots.iter());
        let federation = self.spiffe.as_ref().and_then(|it| it.federation.as_ref());
        caches.ca_secrets.is_broken(&self.settings.ca_secret())
            || roots.any(|it| caches.roots.is_broken(it))
            || self
                .endpoints
                .iter()
                .any(|it| caches.fetched.is_broken(&it.store()))
            || federation.is_some_and(|it| caches.federations.is_broken(it))
    }

    pub(super) fn for_nodes(
        &self,
        trust: &Trust,
        revision: TrustRevision,
        anchors: Anchors,
    ) -> follow::Trust {
        let cas = self.trusted_cas(trust, revision.as_of);
        follow::Trust {
            tag: digest([&revision.digest, &format!("{cas:?}")]),
            revision,
            anchors,
            cas,
            grace: self.settings.rotation_policy.margin() * 2,
            warnings: [&trust.warnings[..], &trust.remarks].concat(),
        }
    }

    pub(super) fn trusted_cas(&self, Trust { cas, .. }: &Trust, now: Timestamp) -> Vec<TrustedCa> {
        let policy = &self.settings.rotation_policy;
        let windows = cas.windows(self.settings.is_generated);
        (cas.names().zip(&cas.ids).zip(&windows))
            .filter(|(_, window)| policy.is_trusted(window, now))
            .map(|((name, id), window)| TrustedCa {
                name,
                id: id.clone(),
                signs_from: policy.signs_from(window, &windows, now, policy.longest_certificate()),
                retires: policy.retires(window),
                is_forced: window.forced.signs_from.is_some(),
                withdrawal: window.forced.withdraws.map(|at| Withdrawal {
                    at,
                    dropped_by: policy.dropped_by(window.forced.signs_from, at),
                }),
            })
            .collect()
    }

    /// Of content that is made now. `signer` is `None` if it has only public parts.
    pub(super) fn revision(
        &self,
        grant: &Grant,
        password_version: &str,
        signer: Option<&Signer<'_>>,
        trust: &Trust,
        now: Timestamp,
    ) -> Revision {
        let (key_type, revision) = (format!("{:?}", self.settings.key_type), trust.revision(now));
        let with_trust = format!("{} {key_type}", revision.digest);
        Revision {
            digest: inputs_digest(&with_trust, password_version, grant),
            authorities: trust.authorities.clone(),
            signed: Some(Signed {
                digest: inputs_digest(&key_type, password_version, grant),
                signer: signer.map(|it| it.id.to_owned()),
                trust: revision,
            }),
            ..Revision::default()
        }
    }
}

/// Whether content of the revision `held` may stay. Trust counts only where the node cannot replace
/// it, as in a volume that it has adopted.
pub fn is_current(held: &Revision, current: &Revision) -> bool {
    match (&held.signed, &current.signed) {
        (Some(held), Some(current)) => held.digest == current.digest,
        _ => held.digest == current.digest && held.authorities == current.authorities,
    }
}
