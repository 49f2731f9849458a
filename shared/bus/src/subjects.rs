//! Who may say what to whom. The NATS server's permissions are generated from this.

use std::fmt;

use keyrail_volume::Uid;

/// A binary, as NATS knows it. All nodes share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Identity {
    ClusterGate,
    ConversionWebhook,
    CsiNode,
    Issuer,
    KeytabMaker,
    ListenerResolver,
    Provisioner,
    StoreSync,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    CanServe,
    Placement,
    Issue,
    Keytab,
    ListenersReady,
    ListenerAddresses,
    Sync,
}

/// News that needs no answer. Its last token says what it is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    ClassChanged,
    ConversionState,
    ListenersChanged,
    NodeCoverage,
}

impl Identity {
    pub const ALL: [Self; 8] = [
        Self::ClusterGate,
        Self::ConversionWebhook,
        Self::CsiNode,
        Self::Issuer,
        Self::KeytabMaker,
        Self::ListenerResolver,
        Self::Provisioner,
        Self::StoreSync,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::ConversionWebhook => "conversion-webhook",
            Self::ClusterGate => "cluster-gate",
            Self::CsiNode => "csi-node",
            Self::Provisioner => "provisioner",
            Self::StoreSync => "store-sync",
            Self::Issuer => "issuer",
            Self::KeytabMaker => "keytab-maker",
            Self::ListenerResolver => "listener-resolver",
        }
    }

    /// The DNS name in its certificate, which NATS maps to a user.
    pub fn user(self) -> String {
        format!("{self}.bus.keyrail.internal")
    }

    pub fn inbox(self) -> String {
        format!("keyrail.v1.inbox.{self}")
    }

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
    const ALL: [Self; 7] = [
        Self::CanServe,
        Self::Placement,
        Self::Issue,
        Self::Keytab,
        Self::ListenersReady,
        Self::ListenerAddresses,
        Self::Sync,
    ];

    fn route(self) -> (&'static str, &'static [Identity], Identity) {
        use Identity::{ClusterGate, CsiNode, Issuer, ListenerResolver, Provisioner};
        match self {
            Self::CanServe => ("can-serve", &[ClusterGate], Issuer),
            Self::Placement => ("placement", &[Provisioner], Issuer),
            Self::Sync => ("sync", &[CsiNode], Identity::StoreSync),
            Self::Issue => ("issue", &[CsiNode], Issuer),
            Self::Keytab => ("keytab", &[Issuer], Identity::KeytabMaker),
            Self::ListenersReady => ("listeners-ready", &[CsiNode], ListenerResolver),
            Self::ListenerAddresses => ("listener-addresses", &[Issuer], ListenerResolver),
        }
    }

    pub fn name(self) -> &'static str {
        self.route().0
    }

    fn callers(self) -> &'static [Identity] {
        self.route().1
    }

    pub fn responder(self) -> Identity {
        self.route().2
    }

    /// Each caller has a subject of its own, which is how a responder knows who asks.
    pub fn subject(self, caller: Identity) -> String {
        format!("keyrail.v1.{}.{caller}", self.name())
    }

    pub fn wildcard(self) -> String {
        format!("keyrail.v1.{}.*", self.name())
    }

    /// Whether `reply` is an inbox of the caller that `subject` belongs to. NATS does not check this.
    pub(crate) fn may_answer(self, subject: &str, reply: &str) -> bool {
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
                &[Identity::ClusterGate, Identity::CsiNode],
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

    pub fn subject(self, about: &Uid) -> String {
        format!("keyrail.v1.{}.{about}", self.route().0)
    }

    /// For a report, which says in its payload what it is about.
    pub(crate) fn report_subject(self) -> String {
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
