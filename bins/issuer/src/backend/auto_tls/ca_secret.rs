//! A CA Secret, as the issuer knows it.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use keyrail_issuance::rotation::{CaWindow, ForcedTimes};
use keyrail_pki::{Authority, CLOCK_SKEW, Certificate, stored};
use serde::{Deserialize, Serialize};

use super::vault::roots::{self, Root};
use crate::{
    digest::digest,
    watches::{ObjectData, resource_version},
};

/// The annotation that holds the [`Ledger`]. It is on the Secret, so that it changes in one step
/// with the CAs.
pub const LEDGER: &str = "keyrail.dev/rotations";

/// What rotations on demand have decided. Later releases may only add optional fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    /// The last request of each class that was acted on.
    pub requests: BTreeMap<String, String>,
    /// The forced times of each CA, by its certificate's fingerprint.
    pub cas: BTreeMap<String, ForcedTimes>,
}

impl Ledger {
    /// The last successor that is not itself being replaced.
    pub fn successor(&self) -> Option<(&String, &ForcedTimes)> {
        let staying = self.cas.iter().filter(|(_, it)| it.retires.is_none());
        let last = staying.max_by_key(|(_, it)| it.signs_from);
        last.filter(|(_, it)| it.signs_from.is_some())
    }

    /// Notes on the successor when the others go, if its entry lacks that, as those of 0.1.0 do.
    fn migrated(mut self) -> Self {
        let last = self.cas.values().filter_map(|it| it.retires).max();
        let successor = self.successor().map(|(ca, _)| ca.clone());
        if let Some(times) = successor.and_then(|ca| self.cas.get_mut(&ca)) {
            times.withdraws = times.withdraws.or(last);
        }
        self
    }
}

pub type CaSecret = Result<Arc<Cas>, UnreadableCa>;

/// What is wrong with a CA Secret, and the fix.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct UnreadableCa(String);

pub struct Cas {
    pub authorities: Vec<Authority>,
    /// One for each authority.
    pub windows: Vec<CaWindow>,
    /// The CAs whose keys are in Vault.
    pub roots: Vec<Root>,
    /// One for each root.
    pub root_windows: Vec<CaWindow>,
    /// Of each of [`Self::certificates`].
    pub fingerprints: Vec<String>,
    /// Of each of those, together with what its leaves have in their chains.
    pub ids: Vec<String>,
    /// The Secret's resource version.
    pub version: u64,
    pub ledger: Ledger,
    pub is_legacy: bool,
    pub last_write: Timestamp,
    /// For each authority, whether a rewrite could drop it.
    pub can_drop: Vec<bool>,
}

pub fn read(
    ObjectData {
        metadata,
        data,
        last_write,
    }: &ObjectData,
) -> CaSecret {
    let ledger = metadata
        .annotations
        .as_ref()
        .and_then(|annotations| serde_json::from_str(annotations.get(LEDGER)?).ok());
    let ledger = Ledger::migrated(ledger.unwrap_or_default());
    let authorities = stored::read(data).map_err(|fault| UnreadableCa(fault.explain(data)))?;
    let windows = authorities
        .iter()
        .map(|authority| window(authority, &ledger))
        .collect();
    let can_drop = authorities
        .iter()
        .map(|authority| stored::can_drop(data, authority))
        .collect();
    let roots = roots::read(data).map_err(|_| {
        let key = roots::LIST;
        UnreadableCa(format!(
            "its key {key} is damaged: restore it, or remove it"
        ))
    })?;
    let own = authorities.iter().map(|it| it.certificate().fingerprint());
    let id = |ca: &Authority| digest(ca.chain().chain([ca.certificate()]).map(Certificate::der));
    let ids = authorities.iter().map(id);
    Ok(Arc::new(Cas {
        ids: ids.chain(roots.iter().map(Root::fingerprint)).collect(),
        version: resource_version(metadata),
        fingerprints: own.chain(roots.iter().map(Root::fingerprint)).collect(),
        root_windows: roots
            .iter()
            .map(|root| root_window(root, &ledger))
            .collect(),
        roots,
        authorities,
        windows,
        ledger,
        is_legacy: stored::is_legacy(data),
        last_write: *last_write,
        can_drop,
    }))
}

pub fn window(authority: &Authority, ledger: &Ledger) -> CaWindow {
    let starts = authority.certificate().not_before();
    CaWindow {
        starts,
        // A generated CA is backdated by this much. For a supplied one, its start is all that
        // is known.
        published: starts.saturating_add(CLOCK_SKEW).unwrap_or(starts),
        expires: authority.expiry(),
        forced: ledger
            .cas
            .get(&authority.certificate().fingerprint())
            .copied()
            .unwrap_or_default(),
    }
}

pub fn root_window(root: &Root, ledger: &Ledger) -> CaWindow {
    let certificate = &root.source.certificate;
    let forced = ledger
        .cas
        .get(&root.fingerprint())
        .copied()
        .unwrap_or_default();
    CaWindow {
        // It starts at its forced signing time, so that the order does not depend on the CAs' ages.
        // A supplied CA's age is only guessed.
        starts: forced.signs_from.unwrap_or(certificate.not_before()),
        published: root.published,
        expires: certificate.not_after(),
        forced,
    }
}

impl Cas {
    pub fn is_empty(&self) -> bool {
        self.authorities.is_empty() && self.roots.is_empty()
    }

    /// What goes into trust bundles: the authorities, and then the roots.
    pub fn certificates(&self) -> impl Iterator<Item = &Certificate> {
        let roots = self.roots.iter().map(|root| &root.source.certificate);
        self.authorities
            .iter()
            .map(Authority::certificate)
            .chain(roots)
    }

    /// What revisions call each of those. A root that is hurried gets a longer name, so that the
    /// volumes which have it already are still told of its new times.
    pub fn names(&self) -> impl Iterator<Item = String> {
        let hurried = self.roots.iter().map(|root| root.hurried);
        let hurried = self.authorities.iter().map(|_| None).chain(hurried);
        self.certificates().zip(hurried).map(|(ca, hurried)| {
            let suffix = hurried.map(|time| format!("@{}", time.as_second()));
            ca.public_key().fingerprint() + &suffix.unwrap_or_default()
        })
    }

    /// The windows of those. A supplied CA may have been made long before it was put in the Secret, so
    /// the newest counts as published no earlier than the Secret's last write.
    pub fn windows(&self, is_generated: bool) -> Vec<CaWindow> {
        let mut windows = self.windows.clone();
        if let Some(newest) = windows
            .iter_mut()
            .max_by_key(|window| window.starts)
            .filter(|_| !is_generated)
        {
            newest.published = newest.published.max(self.last_write);
        }
        windows.extend(&self.root_windows);
        windows
    }
}
