//! What a node asks the issuer for, and what it can get.

use keyrail_api::pod::PodFacts;
use keyrail_bus::Retries;
use keyrail_fair::Permit;
use keyrail_messages::issue::{Content, Revision};
use keyrail_pki::PrivateKey;
use keyrail_volume::{
    Notice, ObjectName, PodId,
    options::{Options, Password, RenewalMode},
};

/// A request for one volume's content. Keep it between attempts, so that its key is made only once.
pub struct IssueRequest<'a> {
    /// The Pod that has the volume.
    pub pod: &'a PodId,
    /// The volume's name in the Pod's spec.
    pub volume: &'a ObjectName,
    /// The volume's options. The issuer does not get these, and reads them from the Pod itself.
    pub options: &'a Options,
    /// The key to be signed. It is made when first needed, and moves into [`Issued`] on success.
    pub key: Option<PrivateKey>,
    /// The Pod as we know it, if the volume is in use already.
    pub in_use_by: Option<&'a PodFacts>,
    /// The Secret that its content is a copy of, if the issuer has named one.
    pub source: Option<&'a str>,
    /// The timeout of the next question and the pause before it, which follow from earlier answers.
    pub retries: Retries,
}

impl<'a> IssueRequest<'a> {
    /// For a volume that is not in use yet.
    pub fn new(pod: &'a PodId, volume: &'a ObjectName, options: &'a Options) -> Self {
        Self {
            pod,
            volume,
            options,
            key: None,
            in_use_by: None,
            source: None,
            retries: Retries::default(),
        }
    }
}

/// The issuer's answer, with the key that goes with it.
pub struct Issued {
    /// What the issuer made.
    pub content: Content,
    /// The private key of the certificate, if the node made one.
    pub key: Option<PrivateKey>,
    /// The namespace's concurrency permit. Holding it bounds how many answers wait in memory to be
    /// written.
    pub permit: Option<Permit>,
}

/// Why an attempt gave no content.
#[derive(Clone, Debug)]
pub enum NotServed {
    /// Something is missing that may yet come, so try again.
    Waiting(Notice),
    /// Trying again will not help until someone changes something.
    Refused(Notice),
    /// The Pod is being deleted, which this node has not seen yet.
    PodIsDeleting,
}

/// The question whether a volume's content is still current.
#[derive(Clone, Copy)]
pub struct Check<'a> {
    /// Of the content that the volume has.
    pub revision: &'a Revision,
    /// It gives way to new mounts while the issuers are busy.
    pub can_wait: bool,
    /// The answer is to have the password of the volume's truststore.
    pub needs_password: bool,
}

/// The issuer's answer to a [`Check`].
#[derive(Clone, Debug)]
pub enum Freshness {
    /// The content is what the issuer would make now, apart from trust that the node can replace.
    Current {
        /// The sources that the issuer has compared it with.
        sources: Option<String>,
        /// If the check asked for it.
        password: Option<Password>,
        /// How the volume is to be renewed now, which its class may have changed.
        mode: Option<RenewalMode>,
    },
    /// The issuers are busy.
    Postponed,
    /// Something that the content was made from has changed.
    Stale,
}

impl Freshness {
    /// The content stays, and nothing more is known.
    pub const UNCHANGED: Self = Self::Current {
        sources: None,
        password: None,
        mode: None,
    };
}
