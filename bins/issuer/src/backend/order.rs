//! What a backend is asked, and what it can answer.

use jiff::Timestamp;
use keyrail_api::pod::PodFacts;
use keyrail_issuance::Grant;
use keyrail_messages::{
    MAX_MESSAGE,
    issue::{Body, Content, Revision, Times},
};
use keyrail_pki::{KeyType, PublicKey};
use keyrail_volume::{
    File, Notice, ObjectName, Reason,
    options::{BadOption, Options, Password, Renewal, RenewalMode},
};

use super::{Material, material::NO_MATERIAL};
use crate::{digest::digest, rate_limit::Meter};

/// The least that a file adds to a message, beside its name and its bytes.
const FILE_OVERHEAD: usize = 32;

/// A request that has passed authentication and the class's policy.
pub struct Order<'a> {
    pub grant: Grant,
    pub pod: &'a PodFacts,
    /// The one that the Pod is on.
    pub node: &'a ObjectName,
    pub volume: &'a ObjectName,
    pub options: Options,
    pub mode: Option<RenewalMode>,
    /// The key to sign. A node sends none until it knows which type the class wants.
    pub public_key: Option<&'a PublicKey>,
    /// The Pod is being deleted, and needs only something short-lived that lets its mount end.
    pub is_throwaway: bool,
    /// Set if the caller has content of this revision, and asks only whether that is current.
    pub held: Option<&'a Revision>,
    /// The source of the content that a renewal replaces, if its revision named one.
    pub held_source: Option<&'a str>,
    pub password: Password,
    /// Changes when the password does.
    pub password_version: String,
    pub meter: &'a Meter<'a>,
    /// They become Events on the Pod.
    pub warnings: Vec<Notice>,
}

#[derive(Debug)]
pub enum Outcome {
    Issued(Box<Content>, Box<Material>),
    /// The caller is to ask again, with a public key of this type.
    NeedsKey(KeyType),
    /// The content that the caller holds is current.
    Unchanged,
    /// The same, for a caller that follows the class. Only a front makes this.
    Current {
        sources: Option<String>,
        password: Option<Password>,
        mode: Option<RenewalMode>,
    },
    /// That content is stale. From `by` on, peers may have certificates that it does not trust.
    Changed {
        by: Option<Timestamp>,
    },
}

impl Outcome {
    /// What is given out, if anything is.
    pub fn material(&self) -> Option<&Material> {
        match self {
            Self::Issued(_, material) => Some(material),
            Self::Current { password, .. } => password.as_ref().map(|_| &NO_MATERIAL),
            _ => None,
        }
    }
}

#[derive(Clone, Debug)]
pub enum NotServed {
    /// Something is missing that may yet come.
    Waiting(Notice),
    /// Nothing is wrong, and the work only needs more time.
    InProgress(Notice),
    /// Asking again will not help until someone changes something.
    Refused(Notice),
}

impl NotServed {
    /// The cause, if the answer is no. A caller who is not allowed waits too, since that may change.
    pub fn as_refusal(&self) -> Option<&Notice> {
        match self {
            Self::Refused(cause) => Some(cause),
            Self::Waiting(cause)
                if cause.is(Reason::NotAllowed) || cause.is(Reason::NodeNotAuthenticated) =>
            {
                Some(cause)
            }
            _ => None,
        }
    }

    pub fn into_cause(self) -> Notice {
        let (Self::Waiting(cause) | Self::InProgress(cause) | Self::Refused(cause)) = self;
        cause
    }
}

impl From<BadOption> for NotServed {
    fn from(fault: BadOption) -> Self {
        Self::Refused(fault.into())
    }
}

/// Volumes' records have this, so a change of its formula would renew them all.
pub fn inputs_digest(source: &str, password_version: &str, grant: &Grant) -> String {
    let own = [source, password_version].map(str::to_owned);
    digest(own.into_iter().chain(grant.version()))
}

impl Order<'_> {
    pub fn renewal(&self) -> Renewal {
        self.mode.into()
    }

    /// The revision of content that is made for this order from version `source` of the backend's
    /// material.
    pub fn revision(&self, source: &str) -> Revision {
        Revision {
            digest: inputs_digest(source, &self.password_version, &self.grant),
            ..Revision::default()
        }
    }

    /// The answer, if the caller asks only whether it has `current`.
    pub fn check(&self, current: &Revision) -> Option<Outcome> {
        self.held.map(|held| {
            if held.digest == current.digest {
                Outcome::Unchanged
            } else {
                Outcome::Changed { by: None }
            }
        })
    }

    /// Counts work that moves about `bytes` against the namespace's rate limit.
    pub fn charge(&self, bytes: usize) -> Result<(), NotServed> {
        self.meter.charge(bytes).map_err(NotServed::Waiting)
    }

    /// Answers with files whose number and size a tenant may have chosen.
    pub fn with_files(
        self,
        files: Vec<File>,
        material: Material,
        revision: Revision,
        times: Times,
    ) -> Result<Outcome, NotServed> {
        let in_base64 =
            |file: &File| FILE_OVERHEAD + file.name.to_string().len() + file.bytes.len() / 3 * 4;
        if files.iter().map(in_base64).sum::<usize>() > MAX_MESSAGE {
            let (count, most) = (files.len(), MAX_MESSAGE >> 20);
            let cause = format_args!(
                "its {count} files take over {most} MiB to send: spread them over several volumes"
            );
            return Err(NotServed::Refused(Notice::new(Reason::OverBudget, cause)));
        }
        Ok(self.with_body(Body::Files(files), material, revision, times))
    }

    pub fn with_body(
        self,
        body: Body,
        material: Material,
        revision: Revision,
        times: Times,
    ) -> Outcome {
        let warnings = self
            .grant
            .warnings()
            .iter()
            .cloned()
            .chain(self.warnings)
            .collect();
        let content = Content {
            body,
            renewal: self.mode.into(),
            mode: self.mode,
            revision,
            times,
            warnings,
        };
        Outcome::Issued(Box::new(content), Box::new(material))
    }
}
