//! A node's question for the issuer. It always travels sealed.

use jiff::Timestamp;
use keyrail_pki::{Certificate, KeyType, PublicKey};
use keyrail_volume::{
    File, Notice, ObjectName, PodId,
    options::{Password, Renewal},
};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize, Serializer};

use crate::{Question, Service};

/// The audience of the token that a node shows.
pub const AUDIENCE: &str = "issuer.keyrail.dev";

/// Asks for a volume's content. It carries no options and no names: those come from the API server.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Issue {
    /// A token of csi-node's ServiceAccount, which names the caller's node.
    #[serde(serialize_with = "expose")]
    pub token: SecretString,
    pub pod: PodId,
    pub volume: ObjectName,
    /// Left out until the node knows which type the class wants.
    pub public_key: Option<PublicKey>,
    /// Asks for a throwaway certificate, which only a Pod that really is being deleted gets.
    pub pod_is_deleting: bool,
    /// The volume is in use already, so it is served even while its Pod drains.
    #[serde(default)]
    pub is_renewal: bool,
    /// The node has seen the Pod's IP addresses, which the issuer's watch may not have shown yet.
    #[serde(default)]
    pub pod_has_ips: bool,
    /// Asks only whether content of this revision is still current.
    pub check: Option<Revision>,
}

/// What some content was made from. It is kept in a volume's record, so nothing secret goes into it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Revision {
    pub digest: String,
    /// The fingerprints of the keys of the class's CAs that the content trusts.
    pub authorities: Vec<String>,
}

pub(crate) fn expose<S: Serializer>(
    secret: &SecretString,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(secret.expose_secret())
}

impl Question for Issue {
    const SERVICE: Service = Service::Issue;
    type Answer = Verdict;
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Verdict {
    Issued(Box<Content>),
    /// Ask again with a public key of this type.
    NeedsKey(KeyType),
    /// Ask again for a throwaway certificate.
    PodIsDeleting,
    /// Something is missing that may yet come.
    Waiting(Notice),
    /// The same, from a backend whose files no throwaway certificate can stand in for.
    WaitingForFiles(Notice),
    /// Asking again will not help until someone changes something.
    Refused(Notice),
    /// To a check.
    Unchanged,
    /// To a check. From `by` on, peers may have certificates that the content does not trust.
    Changed {
        by: Option<Timestamp>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Content {
    pub body: Body,
    pub renewal: Renewal,
    pub revision: Revision,
    #[serde(flatten)]
    pub times: Times,
    pub warnings: Vec<Notice>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Body {
    /// For the node's own key. The chain starts with the leaf, and is empty for public parts only.
    Certificate {
        chain: Vec<Certificate>,
        trust: Vec<Certificate>,
        password: Password,
    },
    Files(Vec<File>),
}

/// All are unset for content that does not expire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Times {
    pub restart_at: Option<Timestamp>,
    pub renew_at: Option<Timestamp>,
    pub expires_at: Option<Timestamp>,
}
