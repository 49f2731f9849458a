//! A node's one question about all the classes that its volumes use. It always travels sealed.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use keyrail_pki::Certificate;
use keyrail_spiffe::Bundles;
use keyrail_volume::{Notice, ObjectName, PodId};
use secrecy::SecretString;
use serde::{Deserialize, Serialize};

use crate::{Question, Service, issue::expose, svids::Reply};

/// With the longest names, this many uses still fit into a question.
pub const MOST_USES: usize = 48;
/// After this time, lower versions are taken to mean that etcd has been restored. A replica that
/// has lost the API server accepts no node's token for longer.
const LONGEST_LAG: Duration = Duration::from_secs(3600);

/// Asks what has changed in some classes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Follow {
    /// A token of csi-node's or workload-api's ServiceAccount, which names the caller's node.
    #[serde(serialize_with = "expose")]
    pub token: SecretString,
    /// What the caller serves, which decides whose token it must show.
    pub kind: VolumeKind,
    /// At most [`MOST_USES`].
    pub uses: Vec<Use>,
    /// The [`Trust::tag`] of each of those classes whose trust the node has.
    pub held: BTreeMap<ObjectName, String>,
}

impl Question for Follow {
    const SERVICE: Service = Service::Follow;
    type Answer = Reply<Followed>;

    fn is_provisional(answer: &Self::Answer) -> bool {
        answer.lacks_api_server() || matches!(answer, Reply::Granted(it) if it.is_cut_off)
    }
}

/// How a volume gives its content to its Pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum VolumeKind {
    /// As files, from csi-node.
    Files,
    /// On a socket, from workload-api.
    Socket,
}

/// One volume that shows that a namespace uses a class on the caller's node. A node learns nothing
/// of other classes and namespaces.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Use {
    /// The volume's class.
    pub class: ObjectName,
    /// The Pod, which must be on the caller's node.
    pub pod: PodId,
    /// The volume's name in the Pod's spec.
    pub volume: ObjectName,
}

/// The answer to [`Follow`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Followed {
    /// For each use in turn, what [`Revision::sources`](crate::issue::Revision::sources) would be
    /// now. `None` if that volume cannot be served, and then a check says why. The list may end
    /// early, and the node asks again for the rest.
    pub sources: Vec<Option<String>>,
    /// The trust that differs from what the node holds. `None` for a class that no longer has any.
    pub trust: BTreeMap<ObjectName, Option<Trust>>,
    /// The replica has lost a watch that the answer depends on, so another may know better.
    pub is_cut_off: bool,
}

/// What the volumes of a class with its own CA are to trust. All of it is public.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Trust {
    /// Changes with the anchors, and with any CA's times.
    pub tag: String,
    /// Identifies the anchors.
    pub revision: TrustRevision,
    /// What goes into the volumes.
    pub anchors: Anchors,
    /// The class's own CAs among the anchors.
    pub cas: Vec<TrustedCa>,
    /// How long Pods get to restart for a CA that signs already.
    pub grace: Duration,
    /// What is left out of the anchors, for the node to report as Events when it writes them.
    pub warnings: Vec<Notice>,
}

/// What a workload verifies its peers against.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Anchors {
    /// For `ca.crt`, or a truststore.
    Bundle(Vec<Certificate>),
    /// For a socket: of its own trust domain, and of the federated ones.
    Spiffe(Bundles),
}

impl Anchors {
    /// About how many bytes they take.
    pub fn size(&self) -> usize {
        let size = |cas: &[Certificate]| cas.iter().map(|ca| ca.der().len()).sum::<usize>();
        match self {
            Self::Bundle(cas) => size(cas),
            Self::Spiffe(bundles) => bundles.values().map(|it| size(&it.x509_authorities)).sum(),
        }
    }
}

/// One of a class's own CAs.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TrustedCa {
    /// As in [`Revision::authorities`](crate::issue::Revision::authorities).
    pub name: String,
    /// As in [`Signed::signer`](crate::issue::Signed::signer).
    pub id: String,
    /// The earliest that it may sign.
    pub signs_from: Timestamp,
    /// When it leaves the bundle.
    pub retires: Timestamp,
    /// A rotation on demand has brought it in.
    pub is_forced: bool,
    /// The end of that rotation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub withdrawal: Option<Withdrawal>,
}

/// The end of the CAs that a rotation on demand replaces.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Withdrawal {
    /// When they leave the bundle.
    pub at: Timestamp,
    /// By when no program is to trust them.
    pub dropped_by: Timestamp,
}

/// Identifies a class's anchors, and puts them in order. It is kept in a volume's record.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TrustRevision {
    /// A hash of the anchors, which is the same on every replica.
    pub digest: String,
    /// The resource version of each object that they were made from.
    pub versions: BTreeMap<String, u64>,
    /// For each object that was missing, a version at which it was. That differs between replicas.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub absent: BTreeMap<String, u64>,
    /// When they were made. A CA also retires by time alone.
    pub as_of: Timestamp,
}

impl TrustRevision {
    /// Whether this has other anchors than `known`, and [is behind](Self::is_behind) it.
    pub fn would_undo(&self, known: &Self) -> bool {
        self.digest != known.digest && self.is_behind(known)
    }

    /// Whether this comes from a replica that has yet to see something that went into `known`.
    /// To take it could bring back trust that has been withdrawn.
    pub fn is_behind(&self, known: &Self) -> bool {
        if self.versions == known.versions {
            return self.as_of < known.as_of;
        }
        let is_older = |own: &BTreeMap<String, u64>, other: &BTreeMap<String, u64>| {
            let mut own = own.iter();
            own.any(|(object, version)| other.get(object).is_some_and(|it| version < it))
        };
        (is_older(&self.versions, &known.versions)
            || is_older(&self.versions, &known.absent)
            || is_older(&self.absent, &known.versions))
            && self.as_of.duration_since(known.as_of).as_secs()
                < LONGEST_LAG.as_secs().cast_signed()
    }
}

impl Trust {
    /// The CA with this id, if it is still trusted.
    pub fn ca(&self, id: &str) -> Option<&TrustedCa> {
        self.cas.iter().find(|ca| ca.id == id)
    }

    /// Whether the CA with this id has retired, or a rotation on demand has taken the signing from it.
    pub fn is_replaced(&self, id: &str, now: Timestamp) -> bool {
        self.ca(id).is_none_or(|old| {
            let mut successors = self.cas.iter().filter(|it| it.retires > old.retires);
            successors.any(|it| it.is_forced && it.signs_from <= now)
        })
    }

    /// That of the last rotation on demand that has come to its end.
    pub fn last_withdrawal(&self) -> Option<Withdrawal> {
        let all = self.cas.iter().filter_map(|ca| ca.withdrawal);
        all.filter(|it| it.at <= self.revision.as_of)
            .max_by_key(|it| it.at)
    }

    /// Whether any of the CAs of these `names` is no longer trusted.
    pub fn lacks_any_of(&self, names: &[String]) -> bool {
        // What follows an `@` is only a time.
        let key = |name: &str| name.split('@').next().map(str::to_owned);
        let is_trusted = |name: &String| self.cas.iter().any(|ca| key(&ca.name) == key(name));
        !names.iter().all(is_trusted)
    }

    /// The earliest time at which a CA may sign that is not among the `known` names.
    pub fn first_unknown_signer(&self, known: &[String], now: Timestamp) -> Option<Timestamp> {
        let is_unknown = |ca: &&TrustedCa| match known {
            // An adopted volume may list no CAs. All that is known then is that it is older
            // than any forced rotation.
            [] => ca.is_forced,
            known => !known.iter().any(|it| it.starts_with(&ca.name)),
        };
        let unknown = self.cas.iter().filter(is_unknown);
        let first = unknown.map(|ca| ca.signs_from).min()?;
        // A CA that was replaced outright signs already. Its Pods must still not all restart in
        // the same second.
        match first > now {
            true => Some(first),
            false => now.checked_add(self.grace).ok(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn trust_from_older_objects_or_an_earlier_time_is_behind() {
        let revision = |versions: &[(&str, u64)], second| TrustRevision {
            digest: String::new(),
            versions: versions.iter().map(|(k, v)| (k.to_string(), *v)).collect(),
            as_of: at(second),
            absent: BTreeMap::new(),
        };
        let known = revision(&[("class", 5), ("ca", 7)], 100);
        for (versions, second, is_behind) in [
            (&[("class", 5), ("ca", 7)][..], 100, false),
            (&[("class", 5), ("ca", 7)], 99, true),
            (&[("class", 5), ("ca", 8)], 99, false),
            (&[("class", 5), ("ca", 6)], 200, true),
            (&[("class", 6), ("ca", 6)], 200, true),
            // The class names another Secret, or named one before.
            (&[("class", 6), ("other", 1)], 200, false),
            (&[("class", 4), ("other", 9)], 200, true),
            // After a restore of etcd.
            (&[("class", 1), ("ca", 2)], 3699, true),
            (&[("class", 1), ("ca", 2)], 3700, false),
        ] {
            let new = revision(versions, second);
            assert_eq!(new.is_behind(&known), is_behind, "{new:?}");
        }
    }

    #[test]
    fn a_missing_object_is_compared_only_with_one_that_exists() {
        // A negative version stands for an absence.
        let revision = |class: u64, partners: i64| {
            let mut revision = TrustRevision::default();
            revision.versions.insert("class".to_owned(), class);
            let place = if partners < 0 {
                &mut revision.absent
            } else {
                &mut revision.versions
            };
            place.insert("partners".to_owned(), partners.unsigned_abs());
            revision
        };
        for (new, known, is_behind) in [
            (9, -10, true),
            (11, -10, false),
            (-8, 9, true),
            (-10, 9, false),
            (-10, -50, false),
        ] {
            assert_eq!(
                revision(2, new).is_behind(&revision(1, known)),
                is_behind,
                "{new} after {known}"
            );
        }
    }

    #[test]
    fn a_volume_is_told_when_the_first_ca_signs_that_it_lacks() {
        let ca = |name: &str, signs_from, is_forced| TrustedCa {
            name: name.to_owned(),
            id: String::new(),
            signs_from: at(signs_from),
            retires: at(1000),
            is_forced,
            withdrawal: None,
        };
        let trust = Trust {
            tag: String::new(),
            revision: TrustRevision::default(),
            anchors: Anchors::Bundle(Vec::new()),
            cas: vec![ca("a", 0, false), ca("b", 300, false), ca("c@1", 200, true)],
            grace: Duration::from_secs(20),
            warnings: Vec::new(),
        };
        for (known, expected) in [
            (&["a", "b", "c@1"][..], None),
            (&["a@9", "b", "c@1"], None),
            (&["a", "c@1"], Some(300)),
            // It has that root, and not its hurried times.
            (&["a", "b", "c"], Some(200)),
            (&[], Some(200)),
            (&["z"], Some(120)),
        ] {
            let known: Vec<_> = known.iter().map(ToString::to_string).collect();
            let first = trust.first_unknown_signer(&known, at(100));
            assert_eq!(first, expected.map(at), "{known:?}");
        }
    }
}
