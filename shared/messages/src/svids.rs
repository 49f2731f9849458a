//! workload-api's questions for the issuer. They always travel sealed.

use jiff::Timestamp;
use keyrail_pki::{Certificate, KeyType, PublicKey};
use keyrail_spiffe::{Audiences, Bundles, SpiffeId};
use keyrail_volume::{Notice, ObjectName, PodId, Reason};
use secrecy::SecretString;
use serde::{Deserialize, Serialize};

use crate::{
    Question, Service,
    issue::{Revision, expose},
};

/// The socket that a question is for. The class and the identity come from the API server.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Socket {
    /// A token of workload-api's ServiceAccount, which names the caller's node.
    #[serde(serialize_with = "expose")]
    pub token: SecretString,
    /// The Pod, which must be on the caller's node.
    pub pod: PodId,
    /// The volume's name in the Pod's spec.
    pub volume: ObjectName,
}

/// Asks for an X.509-SVID, and the bundles that go with it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct IssueX509Svid {
    /// Whose.
    pub socket: Socket,
    /// The key to sign. A check has none.
    pub public_key: Option<PublicKey>,
    /// The socket is in use already.
    pub is_renewal: bool,
    /// Asks only whether the SVID of this revision is still current.
    pub check: Option<SvidRevision>,
}

impl Question for IssueX509Svid {
    const SERVICE: Service = Service::X509Svid;
    type Answer = Reply<X509Answer>;

    fn is_provisional(answer: &Self::Answer) -> bool {
        answer.lacks_api_server()
    }
}

/// Asks for a JWT-SVID.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IssueJwtSvid {
    /// Whose.
    pub socket: Socket,
    /// Whom it is for.
    pub audiences: Audiences,
    /// The ID that the workload named, if any. It chooses nothing: another's is refused.
    pub subject: Option<SpiffeId>,
}

impl Question for IssueJwtSvid {
    const SERVICE: Service = Service::JwtSvid;
    type Answer = Reply<JwtSvid>;

    fn is_provisional(answer: &Self::Answer) -> bool {
        answer.lacks_api_server()
    }
}

/// The issuer's answer, or why there is none.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Reply<T> {
    /// The Pod has passed the class's policy.
    Granted(T),
    /// Something is missing that may yet come.
    Waiting(Notice),
    /// Asking again will not help until someone changes something.
    Refused(Notice),
}

impl<T> Reply<T> {
    /// The cause, if the answer is "not yet".
    pub fn wait(&self) -> Option<&Notice> {
        match self {
            Self::Waiting(cause) => Some(cause),
            _ => None,
        }
    }

    pub(crate) fn lacks_api_server(&self) -> bool {
        self.wait()
            .is_some_and(|cause| cause.is(Reason::ApiServerUnavailable))
    }
}

/// What a Pod that may have an X.509-SVID gets.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum X509Answer {
    /// The SVID.
    Issued(Box<X509Svid>),
    /// Ask again with a public key of this type.
    NeedsKey(KeyType),
    /// Answers a check of a revision without `sources`: the SVID and its bundles are still current.
    Unchanged,
    /// Answers any other check: the certificate is still current.
    Current {
        /// What [`Revision::sources`] is now.
        sources: Option<String>,
    },
    /// Answers a check: they are out of date.
    Changed,
}

/// A certificate for the node's own key, and all that its workload should trust.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct X509Svid {
    /// The workload's ID.
    pub id: SpiffeId,
    /// The class that gave it.
    pub class: ObjectName,
    /// The leaf first.
    pub chain: Vec<Certificate>,
    /// Of its own trust domain, and of the federated ones.
    pub bundles: Bundles,
    /// What to send as [`IssueX509Svid::check`].
    pub revision: SvidRevision,
    /// When the node should ask for the next.
    pub renew_at: Timestamp,
    /// Problems that did not prevent issuing, for the node to report as Events.
    pub warnings: Vec<Notice>,
}

/// Identifies what an X.509-SVID was made from. Only the issuer interprets it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SvidRevision {
    /// Of the certificate, and the class's own CAs.
    pub certificate: Revision,
    /// Of the JWT keys and the federated bundles.
    pub bundles: String,
    /// Envoy's secret `ROOTCA` is to hold every trust domain. The node reads this one too.
    #[serde(rename = "isRootCaAll")]
    pub is_root_ca_all: Option<bool>,
}

/// A signed token.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct JwtSvid {
    /// Its subject.
    pub id: SpiffeId,
    /// The token, in the compact form.
    #[serde(serialize_with = "expose")]
    pub token: SecretString,
    /// Until when the node may give it out again.
    pub renew_at: Timestamp,
    /// When it expires.
    pub expires_at: Timestamp,
}
