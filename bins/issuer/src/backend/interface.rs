//! What a backend implements, and what it says that it can do.

use async_trait::async_trait;
use jiff::Timestamp;
use keyrail_volume::{Notice, ObjectName, options::Output};

use super::{
    auto_tls::AutoTls,
    order::{NotServed, Order, Outcome},
    search::Search,
    stored_files::Files,
};

#[async_trait]
pub trait Backend: Send + Sync {
    fn capabilities(&self) -> Capabilities<'_>;

    /// Makes a volume's content, or says whether the content that it has is current.
    ///
    /// It must answer within a second or so. Work that takes longer goes on elsewhere, and is
    /// [`NotServed::InProgress`] meanwhile. The same order may come again, also to another replica.
    async fn issue(&self, order: Order<'_>) -> Result<Outcome, NotServed>;

    /// Changes when anything does that it makes the volumes of `namespace` from, apart from the
    /// class's spec and its trust. It is the same on every replica, and reads only memory.
    fn sources(&self, namespace: &ObjectName) -> Result<String, Notice>;

    /// Whether the class can serve volumes at all, with a warning if it serves less well than it
    /// should.
    ///
    /// This is called for every class when any changes, so it reads only memory.
    fn health(&self) -> Result<Option<Notice>, Notice>;

    /// Changes when something outside the class's spec changes what all of its volumes get. Nodes
    /// are then notified.
    fn fingerprint(&self) -> String {
        String::new()
    }

    /// The times at which the class's health, trust or upkeep can change by time alone.
    fn milestones(&self, _now: Timestamp) -> Vec<Timestamp> {
        Vec::new()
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
    /// It has a CA of its own, which can also sign SVIDs and kubelets' keys.
    pub ca: Option<&'a AutoTls>,
    /// It copies labelled Secrets, so some of its volumes can be mounted only on certain nodes.
    pub search: Option<&'a Search>,
}

pub trait TrustSource: Sync {
    /// What a TrustStore in `namespace` holds.
    fn files(&self, namespace: &ObjectName, output: &Output) -> Result<Files, Notice>;

    /// Changes when those files do, and costs much less to get.
    fn version(&self, namespace: &ObjectName) -> String;

    fn differs_by_namespace(&self) -> bool;
}
