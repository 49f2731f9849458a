//! Who may say what to whom. The NATS server's permissions are generated from this.

use std::fmt;

use keyrail_volume::Uid;

/// A binary, as NATS knows it. All its replicas share the identity, and so do all nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Identity {
    /// Holds back a cluster or workload until what it needs exists.
    ClusterGate,
    /// Converts SecretClasses between API versions.
    ConversionWebhook,
    /// The CSI driver on each node, which writes the volumes.
    CsiNode,
    /// Decides what a volume may have, and gets it from the class's backend.
    Issuer,
    /// Creates Kerberos principals and fetches their keys.
    KeytabMaker,
    /// Looks up the addresses of a Pod's listener volumes.
    ListenerResolver,
    /// Makes PersistentVolumes for claims.
    Provisioner,
    /// Writes Secrets and statuses for volumes of the Secrets Store driver.
    StoreSync,
    /// Copies public trust to namespaces and webhooks.
    TrustDistributor,
    /// Serves the SPIFFE Workload API on each node.
    WorkloadApi,
}

/// A kind of question. Each has one responder, and a fixed list of callers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    /// Carries [`CanServe`](crate::classes::CanServe) from cluster-gate to the issuer.
    CanServe,
    /// Carries [`WhichNodes`](crate::classes::WhichNodes) from the provisioner to the issuer.
    Placement,
    /// Carries [`Issue`](crate::issue::Issue) from csi-node to the issuer.
    Issue,
    /// Carries [`MakeKeytab`](crate::keytabs::MakeKeytab) from the issuer to the keytab-maker.
    Keytab,
    /// Carries [`AreListenersReady`](crate::listeners::AreListenersReady) from csi-node to the
    /// listener-resolver.
    ListenersReady,
    /// Carries [`WhichAddresses`](crate::listeners::WhichAddresses) from the issuer to the
    /// listener-resolver.
    ListenerAddresses,
    /// Carries [`SyncVolume`](crate::secrets_store::SyncVolume) from csi-node to store-sync.
    Sync,
    /// Carries [`WhichClaims`](crate::issue::WhichClaims) from csi-node to the issuer.
    Claims,
    /// Carries [`WhichTrust`](crate::trust::WhichTrust) from trust-distributor to the issuer.
    Trust,
    /// Carries [`IssueX509Svid`](crate::svids::IssueX509Svid) from workload-api to the issuer.
    X509Svid,
    /// Carries [`IssueJwtSvid`](crate::svids::IssueJwtSvid) from workload-api to the issuer.
    JwtSvid,
    /// Carries [`Follow`](crate::follow::Follow) from csi-node and workload-api to the issuer.
    Follow,
}

/// One row of the table of services.
struct Route {
    name: &'static str,
    callers: &'static [Identity],
    responder: Identity,
    payload: Payload,
}

#[derive(PartialEq)]
enum Payload {
    Clear,
    Sealed,
    SealedFiles,
}

/// A kind of notification or report. Neither is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    /// The issuer tells those that use classes that a class may give something new.
    ClassChanged,
    /// The conversion-webhook tells the issuer how the CRD's conversion is doing.
    ConversionState,
    /// The listener-resolver tells the nodes that a Pod's listener addresses may have changed.
    ListenersChanged,
    /// A node tells store-sync which drivers and providers it has.
    NodeCoverage,
}

impl Identity {
    /// Every identity. The issuer makes bus credentials for each.
    pub const ALL: [Self; 10] = [
        Self::ClusterGate,
        Self::ConversionWebhook,
        Self::CsiNode,
        Self::Issuer,
        Self::KeytabMaker,
        Self::ListenerResolver,
        Self::Provisioner,
        Self::StoreSync,
        Self::TrustDistributor,
        Self::WorkloadApi,
    ];

    /// The binary's name, as it appears in subjects and messages.
    pub fn name(self) -> &'static str {
        match self {
            Self::ConversionWebhook => "conversion-webhook",
            Self::ClusterGate => "cluster-gate",
            Self::CsiNode => "csi-node",
            Self::Provisioner => "provisioner",
            Self::StoreSync => "store-sync",
            Self::TrustDistributor => "trust-distributor",
            Self::Issuer => "issuer",
            Self::KeytabMaker => "keytab-maker",
            Self::ListenerResolver => "listener-resolver",
            Self::WorkloadApi => "workload-api",
        }
    }

    /// The DNS name in its certificate, which NATS maps to a user.
    pub fn user(self) -> String {
        format!("{self}.bus.keyrail.internal")
    }

    /// The prefix of the subjects on which it receives answers.
    pub fn inbox(self) -> String {
        format!("keyrail.v1.inbox.{self}")
    }

    /// The subjects that NATS lets it publish on: its questions, answers and notifications.
    pub fn may_publish(self) -> Vec<String> {
        let asked = Service::ALL
            .into_iter()
            .filter(|service| service.callers().contains(&self));
        let answered = Service::ALL
            .into_iter()
            .filter(|service| service.responder() == self);
        let announced = Topic::ALL
            .into_iter()
            .filter(|topic| topic.announcer() == self);
        let mut subjects: Vec<String> = (asked.map(|service| service.subject(self)))
            .chain(
                answered
                    .flat_map(Service::callers)
                    .map(|caller| format!("{}.*", caller.inbox())),
            )
            .chain(announced.map(Topic::wildcard))
            .collect();
        subjects.sort();
        subjects.dedup();
        subjects
    }

    /// The subjects that NATS lets it subscribe to: its inbox, its services and its topics.
    pub fn may_subscribe(self) -> Vec<String> {
        let asks = Service::ALL
            .iter()
            .any(|service| service.callers().contains(&self));
        let answered = Service::ALL
            .into_iter()
            .filter(|service| service.responder() == self);
        let heard = Topic::ALL
            .into_iter()
            .filter(|topic| topic.listeners().contains(&self));
        let inbox = asks.then(|| format!("{}.*", self.inbox()));
        inbox
            .into_iter()
            .chain(answered.map(Service::wildcard))
            .chain(heard.map(Topic::wildcard))
            .collect()
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Service {
    const ALL: [Self; 12] = [
        Self::CanServe,
        Self::Placement,
        Self::Issue,
        Self::Keytab,
        Self::ListenersReady,
        Self::ListenerAddresses,
        Self::Sync,
        Self::Claims,
        Self::Trust,
        Self::X509Svid,
        Self::JwtSvid,
        Self::Follow,
    ];

    fn route(self) -> Route {
        use Identity::{
            ClusterGate, CsiNode, Issuer, KeytabMaker, ListenerResolver, Provisioner, StoreSync,
            WorkloadApi,
        };
        use Payload::{Clear, Sealed, SealedFiles};
        let (name, callers, responder, payload): (_, &[_], _, _) = match self {
            Self::CanServe => ("can-serve", &[ClusterGate], Issuer, Clear),
            Self::Placement => ("placement", &[Provisioner], Issuer, Clear),
            Self::Sync => ("sync", &[CsiNode], StoreSync, SealedFiles),
            Self::Issue => ("issue", &[CsiNode], Issuer, Sealed),
            Self::Claims => ("claims", &[CsiNode], Issuer, Sealed),
            Self::Trust => ("trust", &[Identity::TrustDistributor], Issuer, Sealed),
            Self::Keytab => ("keytab", &[Issuer], KeytabMaker, SealedFiles),
            Self::ListenersReady => ("listeners-ready", &[CsiNode], ListenerResolver, Clear),
            Self::ListenerAddresses => ("listener-addresses", &[Issuer], ListenerResolver, Clear),
            Self::X509Svid => ("x509-svid", &[WorkloadApi], Issuer, Sealed),
            Self::JwtSvid => ("jwt-svid", &[WorkloadApi], Issuer, Sealed),
            Self::Follow => ("follow", &[CsiNode, WorkloadApi], Issuer, Sealed),
        };
        Route {
            name,
            callers,
            responder,
            payload,
        }
    }

    /// Its token in subjects, and its label in metrics.
    pub fn name(self) -> &'static str {
        self.route().name
    }

    fn callers(self) -> &'static [Identity] {
        self.route().callers
    }

    /// The binary that answers.
    pub fn responder(self) -> Identity {
        self.route().responder
    }

    /// Whether its questions and answers are encrypted end to end.
    pub fn is_sealed(self) -> bool {
        self.route().payload != Payload::Clear
    }

    /// Whether a question may hold files, and so be as long as a message can be.
    pub fn carries_files(self) -> bool {
        self.route().payload == Payload::SealedFiles
    }

    /// Each caller has a subject of its own, which is how a responder knows who asks.
    pub fn subject(self, caller: Identity) -> String {
        format!("keyrail.v1.{}.{caller}", self.name())
    }

    /// The pattern that the responder subscribes to, which matches every caller's subject.
    pub fn wildcard(self) -> String {
        format!("keyrail.v1.{}.*", self.name())
    }

    /// Whether `reply` is an inbox of the caller that `subject` belongs to. NATS does not check
    /// this.
    pub fn may_answer(self, subject: &str, reply: &str) -> bool {
        let (inbox, token) = reply.rsplit_once('.').unwrap_or_default();
        (1..=64).contains(&token.len())
            && token.chars().all(|c| c.is_ascii_alphanumeric())
            && self
                .callers()
                .iter()
                .any(|caller| self.subject(*caller) == subject && caller.inbox() == inbox)
    }
}

impl Topic {
    const ALL: [Self; 4] = [
        Self::ClassChanged,
        Self::ConversionState,
        Self::ListenersChanged,
        Self::NodeCoverage,
    ];

    fn route(self) -> (&'static str, Identity, &'static [Identity]) {
        match self {
            Self::ConversionState => (
                "conversion-state",
                Identity::ConversionWebhook,
                &[Identity::Issuer],
            ),
            Self::NodeCoverage => ("node-coverage", Identity::CsiNode, &[Identity::StoreSync]),
            Self::ClassChanged => (
                "class-changed",
                Identity::Issuer,
                &[
                    Identity::ClusterGate,
                    Identity::CsiNode,
                    Identity::TrustDistributor,
                    Identity::WorkloadApi,
                ],
            ),
            Self::ListenersChanged => (
                "listeners-changed",
                Identity::ListenerResolver,
                &[Identity::CsiNode],
            ),
        }
    }

    fn announcer(self) -> Identity {
        self.route().1
    }

    fn listeners(self) -> &'static [Identity] {
        self.route().2
    }

    /// The subject of a notification. Its last token is the UID of the object that it is about.
    pub fn subject(self, about: &Uid) -> String {
        format!("keyrail.v1.{}.{about}", self.route().0)
    }

    /// The subject of a report, which says in its payload what it is about.
    pub fn report_subject(self) -> String {
        format!("keyrail.v1.{}.report", self.route().0)
    }

    fn wildcard(self) -> String {
        format!("keyrail.v1.{}.*", self.route().0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_node_may_only_ask_and_listen() {
        assert_eq!(
            Identity::CsiNode.may_publish(),
            [
                "keyrail.v1.claims.csi-node",
                "keyrail.v1.follow.csi-node",
                "keyrail.v1.issue.csi-node",
                "keyrail.v1.listeners-ready.csi-node",
                "keyrail.v1.node-coverage.*",
                "keyrail.v1.sync.csi-node"
            ]
        );
        assert_eq!(
            Identity::CsiNode.may_subscribe(),
            [
                "keyrail.v1.inbox.csi-node.*",
                "keyrail.v1.class-changed.*",
                "keyrail.v1.listeners-changed.*"
            ]
        );
    }

    #[test]
    fn an_answer_goes_only_to_the_callers_own_inbox() {
        for (subject, reply, may_answer) in [
            (
                "keyrail.v1.listeners-ready.csi-node",
                "keyrail.v1.inbox.csi-node.a1",
                true,
            ),
            (
                "keyrail.v1.listeners-ready.csi-node",
                "keyrail.v1.inbox.issuer.a1",
                false,
            ),
            (
                "keyrail.v1.listeners-ready.csi-node",
                "keyrail.v1.listeners-changed.a1",
                false,
            ),
            (
                "keyrail.v1.listeners-ready.csi-node",
                "keyrail.v1.inbox.csi-node.*",
                false,
            ),
            ("keyrail.v1.listeners-ready.csi-node", "", false),
            (
                "keyrail.v1.listeners-ready.issuer",
                "keyrail.v1.inbox.issuer.a1",
                false,
            ),
        ] {
            assert_eq!(
                Service::ListenersReady.may_answer(subject, reply),
                may_answer,
                "{subject} to {reply}"
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::default() })]

        #[test]
        fn an_answer_goes_to_one_plain_token_or_nowhere(rest in "[a1.*> é]{0,5}") {
            let reply = format!("keyrail.v1.inbox.csi-node.{rest}");
            let is_plain = !rest.is_empty() && rest.chars().all(|c| "a1".contains(c));
            prop_assert_eq!(Service::Issue.may_answer("keyrail.v1.issue.csi-node", &reply), is_plain);
        }
    }
}
