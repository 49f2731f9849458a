//! Signs the keys that kubelets make. Their type, and the limits on times, are Kubernetes'.

use std::time::Duration;

use jiff::Timestamp;
use keyrail_api::secret_class::PodCertificates;
use keyrail_issuance::{
    Grant,
    pod_certificate::{KUBELET_DELAY, SHORTEST, Validity},
    rotation::CaWindow,
};
use keyrail_pki::{CLOCK_SKEW, Certificate, PublicKey};
use keyrail_runtime::clock;
use keyrail_volume::{Notice, Reason, duration::Spelled};

use super::{ca_secret::Cas, class::AutoTls, sign::sign_leaf, signer::Signer};
use crate::{
    backend::{BadClass, NotServed, fields},
    rate_limit::Meter,
};

/// A class's `podCertificates`, parsed.
#[derive(Clone, Copy)]
pub struct KubeletSettings {
    pub renew_after: Option<Duration>,
}

impl KubeletSettings {
    pub fn parse(spec: &PodCertificates) -> Result<Self, BadClass> {
        let parse = |text| fields::duration("podCertificates.renewAfter", text);
        Ok(Self {
            renew_after: spec.renew_after.as_ref().map(parse).transpose()?,
        })
    }
}

pub struct Signed {
    /// The leaf comes first.
    pub chain: Vec<Certificate>,
    pub validity: Validity,
    pub warnings: Vec<Notice>,
}

/// The times of a rotation on demand.
#[derive(Clone, Copy)]
pub struct ForcedRotation {
    pub began: Timestamp,
    pub signs_from: Timestamp,
    pub retires: Timestamp,
    pub dropped_by: Timestamp,
}

impl AutoTls {
    /// Signs for at most `requested`.
    pub async fn sign_for_kubelet(
        &self,
        mut grant: Grant,
        public_key: &PublicKey,
        requested: Duration,
        meter: &Meter<'_>,
    ) -> Result<Signed, NotServed> {
        self.warm_up().await;
        let now = clock::now();
        let trust = self.trust(now).map_err(NotServed::Waiting)?;
        let signer = self
            .signer(&trust.cas, requested, now, || self.cached_longest_in_use())
            .map_err(NotServed::Waiting)?;
        let validity = self
            .validity(&signer, requested, now)
            .map_err(NotServed::Waiting)?;
        let authority = signer.authority();
        self.fit_constraints(&mut grant, authority)
            .map_err(NotServed::Refused)?;
        let size = grant.names().iter().map(|name| name.to_string().len());
        meter.charge(size.sum()).map_err(NotServed::Waiting)?;

        // Kubernetes allows less backdating than a leaf gets by itself.
        let valid = validity.not_before + CLOCK_SKEW..validity.not_after;
        let chain = sign_leaf(authority, &grant, public_key, valid)?;
        let warnings = grant.warnings().iter().chain(&signer.running_out);
        Ok(Signed {
            chain,
            validity,
            warnings: warnings.cloned().collect(),
        })
    }

    /// Checks that even the shortest certificate that Kubernetes takes could be signed.
    pub fn check_can_sign_for_kubelet(&self, now: Timestamp) -> Result<(), Notice> {
        if let Some(refusal) = self.caches.cluster_bundles.refusals.lock().get(&self.name) {
            return Err(Notice::new(Reason::WriteFailed, refusal));
        }
        let trust = self.trust(now)?;
        let signer = self.signer(&trust.cas, SHORTEST, now, || self.cached_longest_in_use())?;
        self.validity(&signer, SHORTEST, now).map(drop)
    }

    /// Takes out the CAs that Pods with the class's ClusterTrustBundle do not trust, as long as it has
    /// another that can sign.
    pub(super) fn hold_back_unpublished(
        &self,
        cas: &Cas,
        windows: &mut [CaWindow],
        now: Timestamp,
    ) {
        let is_rotating = self.kubelets.is_some() && windows.len() > 1;
        let stored = is_rotating.then(|| self.caches.cluster_bundles.stored(&self.name));
        let Some(pem) = stored.flatten() else {
            return;
        };
        let is_in = cas.certificates().map(|ca| pem.contains(&ca.to_pem()));
        self.settings.rotation_policy.prefer(windows, is_in, now);
    }

    /// What a volume of the class has in `ca.crt`.
    pub fn bundle(&self, now: Timestamp) -> Result<Vec<Certificate>, Notice> {
        Ok(self.trust(now)?.bundle)
    }

    /// What its ClusterTrustBundle has, and how many roots that leaves out. For any of those, the API
    /// server would refuse the whole.
    pub fn cluster_trust_bundle(
        &self,
        now: Timestamp,
    ) -> Result<(Vec<Certificate>, usize), Notice> {
        let trust = self.trust(now)?;
        let mut taken = trust.for_go().trusted;
        taken.retain(Certificate::is_authority);
        let left_out = trust.bundle.len() - taken.len();
        Ok((taken, left_out))
    }

    /// The last rotation on demand, while its successor is in the Secret.
    pub fn forced_rotation(&self) -> Option<ForcedRotation> {
        let cas = self.cas().ok()?;
        let (_, successor) = cas.ledger.successor()?;
        let (signs_from, retires) = successor.signs_from.zip(successor.withdraws)?;
        // Signing begins halfway through a forced rotation, which gives its start.
        let began = signs_from
            .checked_sub(retires.duration_since(signs_from))
            .ok()?;
        Some(ForcedRotation {
            began,
            signs_from,
            retires,
            dropped_by: (self.settings.rotation_policy).dropped_by(Some(signs_from), retires),
        })
    }

    /// For a CA that a hurried rotation has left with less than Kubernetes' shortest lifetime. Its
    /// certificate outlasts the trust in it, which does no harm if the kubelet renews before.
    fn stopgap(&self, signer: &Signer<'_>, now: Timestamp) -> Option<Validity> {
        let rotation = self
            .forced_rotation()
            .filter(|it| signer.is_cut && it.retires > now)?;
        let allowed = self.settings.rotation_policy.longest_certificate();
        Validity::until_turn(rotation.signs_from, now).filter(|it| {
            it.begin_refresh_at + KUBELET_DELAY < rotation.retires
                && it.not_after <= signer.authority().expiry().min(now + allowed)
        })
    }

    fn validity(
        &self,
        signer: &Signer<'_>,
        requested: Duration,
        now: Timestamp,
    ) -> Result<Validity, Notice> {
        let renew_after = self.kubelets.and_then(|it| it.renew_after);
        let planned = Validity::plan(requested, signer.cap.longest, renew_after, now);
        planned.or_else(|| self.stopgap(signer, now)).ok_or_else(|| {
            let fix = match &signer.running_out {
                Some(warning) => &warning.message,
                None if signer.is_cut => "it signs again when the CA's successor does",
                None => "raise that limit",
            };
            let (shortest, limit) = (Spelled(SHORTEST), &signer.cap.set_by);
            Notice::new(
                Reason::LifetimeTooShort,
                format_args!(
                    "Kubernetes takes no certificate under {shortest}, and the limit set by {limit} is less: {fix}"
                ),
            )
        })
    }
}
