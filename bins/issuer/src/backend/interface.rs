//! What a backend implements. The rest of the issuer knows a backend only by this.

use std::{any::Any, time::Duration};

use async_trait::async_trait;
use jiff::Timestamp;
use keyrail_api::{
    pod::PodFacts,
    secret_class::{RotationStatus, SecretClassStatus, Vault},
};
use keyrail_issuance::rotation::CaHistory;
use keyrail_volume::{
    Notice, ObjectName,
    options::{Options, Output},
};

use super::{
    order::{NotServed, Order, Outcome},
    stored_files::Files,
};
use crate::rate_limit::Meter;

#[async_trait]
pub trait Backend: Any + Send + Sync {
    fn capabilities(&self) -> Capabilities<'_>;

    /// Makes a volume's content, or says whether the content that it has is current.
    ///
    /// It must answer within a second or so. Work that takes longer goes on elsewhere, and is
    /// [`NotServed::InProgress`] meanwhile. The same order may come again, also to another replica.
    async fn issue(&self, order: Order<'_>) -> Result<Outcome, NotServed>;

    /// Whether the class can serve volumes at all, with a warning if it serves less well than it
    /// should.
    ///
    /// This is called four times a second, so it reads only memory.
    fn health(&self) -> Result<Option<Notice>, Notice>;

    /// Changes when something outside the class's spec changes what all of its volumes get. Nodes
    /// then check theirs.
    fn fingerprint(&self) -> String {
        String::new()
    }
}

/// How the rest of the issuer must treat a backend. It has no defaults, so a new backend has to
/// answer each question.
pub struct Capabilities<'a> {
    /// It signs a key that the node made. Otherwise it gives finished files.
    ///
    /// A Pod that is being deleted gets a throwaway certificate from such a backend, and is never
    /// told to wait.
    pub signs_callers_key: bool,
    /// The scope `pod` includes the Pod's IP addresses. They come after the mount, so they cost
    /// every Pod a renewal.
    pub names_pod_ips: bool,
    /// It puts the grant's names into what it makes. Otherwise listeners' addresses are not
    /// checked, and not granted.
    pub vouches_for_names: bool,
    /// What it makes is a certificate, so the grant may have a subject and short names.
    pub makes_certificates: bool,
    /// It can fill a TrustStore.
    pub trust: Option<&'a dyn TrustSource>,
    /// It has a CA whose expiry and rotation are shown on the class.
    pub ca: Option<&'a dyn OwnCa>,
    /// Some of its volumes can be mounted only on certain nodes.
    pub placement: Option<&'a dyn Placement>,
}

pub trait TrustSource: Sync {
    /// What a TrustStore in `namespace` holds.
    fn files(&self, namespace: &ObjectName, output: &Output) -> Result<Files, Notice>;

    /// Changes when those files do, and costs much less to get.
    fn version(&self, namespace: &ObjectName) -> String;

    fn differs_by_namespace(&self) -> bool;
}

pub trait OwnCa: Sync {
    /// When the CA that lasts longest expires.
    fn expires_at(&self) -> Option<Timestamp>;

    /// How late a volume may hear of a change now, if a rotation sets a limit.
    fn slack(&self) -> Option<Duration>;

    /// What the class's status is to say, given what it says now.
    fn status(&self, current: &SecretClassStatus) -> CaStatus;
}

#[derive(Default)]
pub struct CaStatus {
    /// The Secret in which a CA has been seen.
    pub secret: Option<String>,
    pub history: Option<CaHistory>,
    pub rotation: Option<RotationStatus>,
    pub vaults: Option<Vec<Vault>>,
}

#[async_trait]
pub trait Placement: Sync {
    /// The nodes on which the volume could be mounted, or `None` for all.
    async fn nodes(
        &self,
        pod: &PodFacts,
        options: &Options,
        meter: &Meter<'_>,
    ) -> Result<Option<Vec<String>>, Notice>;
}
