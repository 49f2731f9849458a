//! One volume's wish, once the desk has found it to be rightful.

use aws_lc_rs::digest::{Context, SHA256};
use jiff::Timestamp;
use keyrail_api::pod::PodFacts;
use keyrail_bus::issue::{Body, Content, Issue, Revision, Times, Verdict};
use keyrail_volume::{
    Notice, ObjectName,
    address::{Address, ClusterDomain},
    options::{Options, Password, Renewal},
};

use crate::class::Class;

pub struct Order<'a> {
    pub question: &'a Issue,
    pub pod: &'a PodFacts,
    pub node: &'a ObjectName,
    pub class: &'a Class,
    pub options: Options,
    pub renewal: Renewal,
    pub names: Vec<Address>,
    pub domain: &'a ClusterDomain,
    pub domain_components: Vec<String>,
    pub password: Password,
    /// Changes when the password does.
    pub password_version: String,
    pub warnings: Vec<Notice>,
}

pub fn digest<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> String {
    let mut digest = Context::new(&SHA256);
    for part in parts {
        digest.update(&part.as_ref().len().to_be_bytes());
        digest.update(part.as_ref());
    }
    hex::encode(&digest.finish().as_ref()[..16])
}

impl Order<'_> {
    /// The revision of content that is made from `source` and this order.
    pub fn revision(&self, source: &str) -> Revision {
        let own = [source.to_owned(), self.password_version.clone()];
        Revision {
            digest: digest(
                own.into_iter()
                    .chain(self.names.iter().map(Address::to_string)),
            ),
            ..Revision::default()
        }
    }

    /// Ends the work early if the node only asks whether it has `current`.
    pub fn answer_check(
        &self,
        current: &Revision,
        by: impl FnOnce(&Revision) -> Option<Timestamp>,
    ) -> Result<(), Verdict> {
        match &self.question.check {
            None => Ok(()),
            Some(held) if held == current => Err(Verdict::Unchanged),
            Some(held) => Err(Verdict::Changed { by: by(held) }),
        }
    }

    /// For work that only needs more time. A running Pod has its files, so its node just asks again, with no Event.
    pub fn in_progress(&self, cause: Notice) -> Verdict {
        let is_check = self.question.check.is_some();
        Verdict::Waiting(if is_check {
            Notice::new(keyrail_bus::UNAVAILABLE, cause)
        } else {
            cause
        })
    }

    /// Drops the names that are not allowed if they are the Pod's own IP addresses, and else returns the first.
    ///
    /// A Pod has none when its volumes are mounted, so to refuse them would only end its renewals.
    pub fn keep_allowed(
        &mut self,
        is_allowed: impl Fn(&Address) -> bool,
        by: &str,
    ) -> Result<(), Address> {
        for name in self.names.extract_if(.., |name| !is_allowed(name)) {
            if !self.pod.ips.iter().any(|ip| Address::Ip(*ip) == name) {
                return Err(name);
            }
            self.warnings.push(Notice::new(
                "NameLeftOut",
                format_args!("the Pod's address {name} is left out, because of {by}"),
            ));
        }
        Ok(())
    }

    pub fn content(self, body: Body, revision: Revision, times: Times) -> Content {
        Content {
            body,
            renewal: self.renewal,
            revision,
            times,
            warnings: self.warnings,
        }
    }
}
