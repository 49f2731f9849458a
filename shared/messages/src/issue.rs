//! A node's question for the issuer. It always travels sealed.

use std::collections::BTreeMap;

use jiff::Timestamp;
use keyrail_pki::{Certificate, KeyType, PublicKey};
use keyrail_volume::{
    File, Notice, ObjectName, PodId, Reason,
    options::{Password, Renewal, RenewalMode},
};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize, Serializer};

use crate::{
    Question, Service,
    follow::{Trust, TrustRevision},
    listeners::Resolution,
};

/// The audience of the token that a node shows.
pub const AUDIENCE: &str = "issuer.keyrail.dev";

/// Asks for a volume's content. It carries no options and no names: those come from the API server.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Issue {
    /// A token of csi-node's ServiceAccount, which names the caller's node.
    #[serde(serialize_with = "expose")]
    pub token: SecretString,
    /// The Pod, which must be on the caller's node.
    pub pod: PodId,
    /// The volume's name in the Pod's spec.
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
    /// With a check: the node is to write a new truststore, whose password is in a Secret.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_password: bool,
    /// In a renewal, the [`Revision::source`] of the content that is being replaced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
}

/// Asks which of a Pod's volumes each PersistentVolume belongs to. The kubelet names its
/// directories after PersistentVolumes, and a node may not read claims.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WhichClaims {
    /// A token of csi-node's ServiceAccount, which names the caller's node.
    #[serde(serialize_with = "expose")]
    pub token: SecretString,
    /// The Pod, which must be on the caller's node.
    pub pod: PodId,
}

impl Question for WhichClaims {
    const SERVICE: Service = Service::Claims;
    /// A map from each PersistentVolume's name to the volume's name in the Pod.
    type Answer = Resolution<BTreeMap<ObjectName, ObjectName>>;
}

/// Identifies the inputs that content was made from, so that a check can tell whether it is
/// current. It is kept in a volume's record, so nothing secret goes into it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Revision {
    /// A hash of the inputs. Only the issuer interprets it.
    pub digest: String,
    /// The fingerprints of the keys of the class's CAs that the content trusts.
    pub authorities: Vec<String>,
    /// The name of the Secret that k8sSearch has copied, so that the volume keeps it in a tie.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// A hash of the inputs that the class's volumes in one namespace and on one node share, apart
    /// from trust. While [`Follow`](crate::follow::Follow) gives the same, no check is needed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sources: Option<String>,
    /// Set if the class's own CA made the content. The node then replaces its trust by itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signed: Option<Signed>,
}

/// Tells a certificate from the trust beside it, so that new trust takes no signature.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Signed {
    /// Like [`Revision::digest`], without the trust.
    pub digest: String,
    /// The id of the CA that verifies the certificate. `None` if there are only public parts.
    pub signer: Option<String>,
    /// The trust that the volume has.
    pub trust: TrustRevision,
}

impl Revision {
    /// Notes that the content's trust is now `trust`.
    pub fn set_trust(&mut self, trust: &Trust) {
        self.authorities = trust.cas.iter().map(|ca| ca.name.clone()).collect();
        if let Some(signed) = &mut self.signed {
            signed.trust = trust.revision.clone();
        }
    }

    /// The id of the class's own CA that has signed the certificate, if one has.
    pub fn signer(&self) -> Option<&str> {
        self.signed.as_ref()?.signer.as_deref()
    }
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

    /// Without the API server, each replica goes by what it has cached.
    fn is_provisional(answer: &Verdict) -> bool {
        matches!(
            answer,
            Verdict::Waiting(cause) | Verdict::WaitingForFiles(cause) if cause.is(Reason::ApiServerUnavailable)
        )
    }
}

/// The issuer's answer to an [`Issue`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Verdict {
    /// The request is granted, and this is the volume's content.
    Issued(Box<Content>),
    /// Ask again with a public key of this type.
    NeedsKey(KeyType),
    /// Ask again for a throwaway certificate.
    PodIsDeleting,
    /// Something is missing that may yet come.
    Waiting(Notice),
    /// Like `Waiting`, but the backend serves files, which no throwaway certificate can replace.
    WaitingForFiles(Notice),
    /// Asking again will not help until someone changes something.
    Refused(Notice),
    /// Answers a check of a revision without `sources`: the content is still current.
    Unchanged,
    /// Answers any other check: the content is still current, apart from trust that the node can
    /// replace.
    Current {
        /// What [`Revision::sources`] is now.
        sources: Option<String>,
        /// If the node needs it.
        password: Option<Password>,
        /// What [`Content::mode`] is now.
        mode: Option<RenewalMode>,
    },
    /// Answers a check: the content is out of date.
    Changed {
        /// From this time on, peers may have certificates that the content does not trust.
        by: Option<Timestamp>,
    },
}

/// What goes into a volume, and how to keep it current.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Content {
    /// The certificates or files.
    pub body: Body,
    /// Whether it is renewed in place or by restarting the Pod.
    pub renewal: Renewal,
    /// The mode that this follows from. `None` for a claim's default, and from 0.1.0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<RenewalMode>,
    /// What to send as [`Issue::check`] to ask whether it is still current.
    pub revision: Revision,
    /// When it must be replaced.
    #[serde(flatten)]
    pub times: Times,
    /// Problems that did not prevent issuing, for the node to report as Events.
    pub warnings: Vec<Notice>,
}

/// The material that a backend gives.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Body {
    /// A certificate for the node's own key. The node makes the files from it.
    Certificate {
        /// The leaf first. It is empty if the volume asks for public parts only.
        chain: Vec<Certificate>,
        /// The CA certificates that the Pod should trust.
        trust: Vec<Certificate>,
        /// The password for PKCS#12 stores.
        password: Password,
    },
    /// Finished files, which the node writes as they are.
    Files(Vec<File>),
}

/// The schedule of some content. All times are unset for content that does not expire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Times {
    /// When the Pod should be restarted to get new content.
    pub restart_at: Option<Timestamp>,
    /// When the node should ask for new content.
    pub renew_at: Option<Timestamp>,
    /// When the content stops being valid.
    pub expires_at: Option<Timestamp>,
}
