//! What a record keeps of the files that a volume's program has read.
//!
//! This is only the history. `issued::program` says what follows from it.

use std::{collections::BTreeSet, net::IpAddr};

use jiff::Timestamp;
use keyrail_api::summary::CertificateSummary;
use serde::{Deserialize, Serialize};

use super::record::Record;

/// Many programs read one of these again, and not the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Part {
    /// The key, keystore or keytab. In a copy that has none, whatever is not trust.
    Key,
    /// The trust bundle or truststore.
    Trust,
}

impl Part {
    pub const ALL: [Self; 2] = [Self::Key, Self::Trust];
}

/// By default, and so with no history, the program holds what the files have.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Holding {
    pub key: Read,
    pub trust: Read,
    /// Set while the program must get newer files than it has.
    pub deadline: Option<Deadline>,
    /// The last withdrawal of CAs that neither the files nor the program still have.
    pub dropped: Option<Timestamp>,
    /// Its containers were ready with only the trust opened, so they do without the key.
    pub was_ready: bool,
}

/// What the program has of one part.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Read {
    /// Nothing opened it, up to the swap that `older` tells of, or else up to now.
    pub is_unopened: bool,
    pub older: Option<Older>,
}

/// What the files had before a swap that the program is not known to have followed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Older {
    /// When that swap was.
    pub since: Timestamp,
    /// From when its expiry is a reason to act. A swap that only adds the Pod's address is none.
    pub due_at: Timestamp,
    /// When a swap first brought other names, other roots or another copy.
    pub changed_at: Option<Timestamp>,
    /// Something has opened the newest files. That may not have been the program.
    pub is_reread: bool,
    pub expires_at: Option<Timestamp>,
    pub certificate: Option<CertificateSummary>,
    pub signer: Option<String>,
    pub authorities: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Deadline {
    pub cause: Cause,
    pub part: Part,
    /// When the Pod is replaced, or else when its owner is warned.
    pub act_at: Timestamp,
    /// When the program must have the new files.
    pub by: Timestamp,
    pub restarts: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Cause {
    /// Its certificate expires.
    Expiry,
    /// The CA of its certificate leaves the class's trust.
    SignerGoes,
    /// A CA signs that it does not trust.
    NewCa,
    /// It trusts a CA that a rotation on demand has withdrawn.
    RootWithdrawn,
    /// Its names, its further roots or the Secret that it is a copy of have changed.
    Source,
}

/// Why new files differ from the old.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Change {
    Routine,
    PodAddress,
    Source,
}

impl Older {
    /// What the files of `record` have, as of `now`.
    pub fn of(record: &Record, now: Timestamp) -> Self {
        Self {
            since: now,
            due_at: Timestamp::MAX,
            changed_at: None,
            is_reread: false,
            expires_at: record.expiry(),
            certificate: record.certificate.clone(),
            signer: record.revision.signer().map(str::to_owned),
            authorities: record.revision.authorities.clone(),
        }
    }
}

impl Read {
    /// Whether the next open would tell anything.
    pub fn awaits_open(&self) -> bool {
        self.older
            .as_ref()
            .map_or(self.is_unopened, |it| !it.is_reread)
    }

    pub fn note_open(&mut self) {
        match &mut self.older {
            Some(older) => older.is_reread = true,
            None => self.is_unopened = false,
        }
    }

    /// Forgets the older files, if the opens so far show that the program does not hold them.
    /// `is_proof` says that whatever opened the new ones is all that held the old.
    pub fn settle(&mut self, is_proof: bool) {
        let is_past = |it: &mut Older| self.is_unopened || (it.is_reread && is_proof);
        if let Some(older) = self.older.take_if(is_past) {
            self.is_unopened &= !older.is_reread;
        }
    }
}

impl Holding {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    pub fn part(&self, part: Part) -> &Read {
        match part {
            Part::Key => &self.key,
            Part::Trust => &self.trust,
        }
    }

    pub fn part_mut(&mut self, part: Part) -> &mut Read {
        match part {
            Part::Key => &mut self.key,
            Part::Trust => &mut self.trust,
        }
    }

    /// Notes that `part` of `old` has been replaced by other bytes, which `new` describes.
    pub fn note_swap(
        &mut self,
        part: Part,
        (old, new): (&Record, &Record),
        pod_ips: &[IpAddr],
        now: Timestamp,
    ) {
        let change = match part {
            Part::Key => key_change(old, new, pod_ips),
            Part::Trust => Some(trust_change(old, new)),
        };
        let (Some(change), read) = (change, self.part_mut(part)) else {
            return;
        };
        // Its first open was of the files that go now.
        if read.is_unopened && !read.awaits_open() {
            *read = Read::default();
        }
        let older = read.older.get_or_insert_with(|| Older::of(old, now));
        let planned = old.times.renew_at.filter(|_| change == Change::PodAddress);
        older.due_at = older.due_at.min(planned.unwrap_or(now));
        older.changed_at = older
            .changed_at
            .or((change == Change::Source).then_some(now));
        older.is_reread = false;
    }
}

/// `None` if only a keystore's salt is new.
fn key_change(old: &Record, new: &Record, pod_ips: &[IpAddr]) -> Option<Change> {
    let is_opaque_copy = new.revision.signed.is_none() && new.certificate.is_none();
    if is_opaque_copy && new.expiry().is_some() && new.expiry() == old.expiry() {
        return None;
    }
    if new.times.renew_at.is_none() {
        return Some(Change::Source);
    }
    let Some((old, new)) = old.certificate.as_ref().zip(new.certificate.as_ref()) else {
        return Some(Change::Routine);
    };
    let [old, new] = [old, new].map(|it| BTreeSet::from_iter(&it.names));
    let ip = |name: &&String| name.parse::<IpAddr>().ok();
    let (lost, gained) = (old.difference(&new), new.difference(&old));
    // The issuer may have seen the Pod's new address before the node has.
    let is_behind =
        pod_ips.is_empty() || lost.clone().filter_map(ip).any(|it| pod_ips.contains(&it));
    let is_pods = |name| ip(name).is_some_and(|it| is_behind || pod_ips.contains(&it));
    let only_addresses = lost.clone().all(|it| ip(it).is_some()) && gained.clone().all(is_pods);
    Some(match only_addresses {
        _ if old == new => Change::Routine,
        true => Change::PodAddress,
        false => Change::Source,
    })
}

/// The class's own CAs come and go by their times.
fn trust_change(old: &Record, new: &Record) -> Change {
    let digest = |it: &Record| {
        it.revision
            .signed
            .as_ref()
            .map(|it| it.trust.digest.clone())
    };
    let is_own = old.revision.authorities != new.revision.authorities || digest(old) == digest(new);
    match new.revision.signed.is_some() && is_own {
        true => Change::Routine,
        false => Change::Source,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::issued::fixtures::signed;

    #[test]
    fn no_address_of_the_pod_is_a_change_of_source() {
        let named = |names: &str| {
            let mut record = signed(None);
            let summary = serde_json::json!({
                "names": Vec::from_iter(names.split(' ')), "expiresAt": Timestamp::UNIX_EPOCH,
                "subject": "", "issuer": "", "serial": "", "sha256": "",
            });
            record.certificate = Some(serde_json::from_value(summary).unwrap());
            record
        };
        for (old, new, pod_ips, expected) in [
            ("web", "web", "::1", Change::Routine),
            ("web", "web ::1", "::1", Change::PodAddress),
            ("web ::1", "web ::2", "::2", Change::PodAddress),
            // The node's watch is behind the issuer's.
            ("web", "web ::1", "", Change::PodAddress),
            ("web ::1", "web ::2", "::1", Change::PodAddress),
            // A listener's.
            ("web ::1", "web ::1 ::2", "::1", Change::Source),
            ("web", "www", "::1", Change::Source),
        ] {
            let pod_ips = Vec::from_iter(pod_ips.parse().ok());
            let change = key_change(&named(old), &named(new), &pod_ips);
            assert_eq!(change, Some(expected), "{old} to {new}");
        }
    }
}
