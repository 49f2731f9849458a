//! The autoTls backend: signs the node's public key with a CA from a Secret, or with an
//! intermediate from Vault.

pub mod ca_secret;
mod caches;
mod class;
mod kubelet;
mod loss;
mod milestones;
mod published;
pub mod remote;
mod requested;
mod revision;
mod roots;
mod settings;
mod sign;
mod signer;
pub mod spiffe;
pub(super) mod status;
mod trust;
pub mod vault;

use async_trait::async_trait;
use jiff::Timestamp;
use keyrail_runtime::clock;
use keyrail_volume::{Notice, ObjectName};

pub use self::{
    caches::Caches,
    class::AutoTls,
    kubelet::{ForcedRotation, Signed},
    requested::{Issued, Wanted},
    settings::RotationRequest,
};
use super::{
    interface::{Backend, Capabilities},
    order::{NotServed, Order, Outcome},
};

#[async_trait]
impl Backend for AutoTls {
    fn capabilities(&self) -> Capabilities<'_> {
        Capabilities {
            signs_callers_key: true,
            names_pod_ips: true,
            vouches_for_names: true,
            makes_certificates: true,
            trust: Some(self),
            ca: Some(self),
            search: None,
        }
    }

    async fn issue(&self, order: Order<'_>) -> Result<Outcome, NotServed> {
        trust::check_format(&order.options.output)?;
        self.warm_up().await;
        self.sign(order, clock::now())
    }

    fn sources(&self, _: &ObjectName) -> Result<String, Notice> {
        Ok(String::new())
    }

    fn health(&self) -> Result<Option<Notice>, Notice> {
        let (now, policy) = (clock::now(), &self.settings.rotation_policy);
        // First, so that its watches stay open whatever else fails.
        let of_spiffe = self.spiffe_warnings(now);
        let trust = self.trust(now)?;
        let longest = policy.longest_certificate();
        let signer = self.signer(&trust.cas, longest, now, || longest)?;
        let flaws = self.flaws(signer.authority(), &trust.bundle);
        let warnings = self
            .change_warning(&trust.cas, now)
            .into_iter()
            .chain(signer.running_out)
            .chain(flaws)
            .chain(trust.warnings)
            .chain(of_spiffe?);
        Ok(warnings.reduce(|first, next| Notice {
            message: format!("{first}; {next}"),
            ..first
        }))
    }

    fn fingerprint(&self) -> String {
        self.trust_version() + &self.spiffe_version(clock::now())
    }

    fn milestones(&self, now: Timestamp) -> Vec<Timestamp> {
        self.all_milestones(now)
    }
}
