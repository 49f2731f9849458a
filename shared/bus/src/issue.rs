//! A node's question for the issuer. It always travels sealed.

use jiff::Timestamp;
use keyrail_pki::{Certificate, KeyType, PublicKey};
use keyrail_volume::{Notice, ObjectName, PodId, options::Renewal};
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
}

fn expose<S: Serializer>(secret: &SecretString, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(secret.expose_secret())
}

impl Question for Issue {
    const SERVICE: Service = Service::Issue;
    type Answer = Verdict;
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Verdict {
    Issued(Content),
    /// Ask again with a public key of this type.
    NeedsKey(KeyType),
    /// Ask again for a throwaway certificate.
    PodIsDeleting,
    /// Something is missing that may yet come.
    Waiting(Notice),
    /// Asking again will not help until someone changes something.
    Refused(Notice),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Content {
    /// The leaf first. Empty for a volume with public parts only.
    pub chain: Vec<Certificate>,
    pub trust: Vec<Certificate>,
    /// The class's setting, if it has one.
    pub renewal: Option<Renewal>,
    pub restart_at: Option<Timestamp>,
    pub warnings: Vec<Notice>,
}

/// The reason of a refusal that no certificate can stand in for, not even a throwaway one.
pub const UNSUPPORTED: &str = "Unsupported";
