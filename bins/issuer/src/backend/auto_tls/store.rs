//! A CA Secret, as the issuer knows it.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use keyrail_pki::{
    Authority, CLOCK_SKEW,
    stored::{self, BadStore},
};
use serde::{Deserialize, Serialize};

use super::schedule::{Hastened, Term};
use crate::watches::Contents;

/// On the Secret, so that it changes in one step with the CAs.
pub const LEDGER: &str = "keyrail.dev/rotations";

/// What rotations on demand have decided. Later releases may only add optional fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    /// The last request of each class that was acted on.
    pub requests: BTreeMap<String, String>,
    /// By fingerprint.
    pub cas: BTreeMap<String, Hastened>,
}

pub type Store = Result<Arc<Cas>, BadStore>;

pub struct Cas {
    pub authorities: Vec<Authority>,
    /// One for each authority.
    pub terms: Vec<Term>,
    pub ledger: Ledger,
    pub is_legacy: bool,
    last_write: Timestamp,
    /// For each authority, whether a rewrite could drop it.
    pub can_drop: Vec<bool>,
}

pub fn read(
    Contents {
        metadata,
        data,
        last_write,
    }: &Contents,
) -> Store {
    let ledger = metadata
        .annotations
        .as_ref()
        .and_then(|annotations| serde_json::from_str(annotations.get(LEDGER)?).ok());
    let (ledger, authorities): (Ledger, _) = (ledger.unwrap_or_default(), stored::read(data)?);
    let terms = authorities
        .iter()
        .map(|authority| term(authority, &ledger))
        .collect();
    let can_drop = authorities
        .iter()
        .map(|authority| stored::can_drop(data, authority))
        .collect();
    Ok(Arc::new(Cas {
        authorities,
        terms,
        ledger,
        is_legacy: stored::is_legacy(data),
        last_write: *last_write,
        can_drop,
    }))
}

pub fn term(authority: &Authority, ledger: &Ledger) -> Term {
    let starts = authority.certificate().not_before();
    Term {
        starts,
        // A generated CA is backdated by this much. Of a supplied one, its start is all that is known.
        published: starts.saturating_add(CLOCK_SKEW).unwrap_or(starts),
        expires: authority.expiry(),
        hastened: ledger
            .cas
            .get(&authority.certificate().fingerprint())
            .copied()
            .unwrap_or_default(),
    }
}

impl Cas {
    /// A CA that someone supplies may have been made long before it was put in the Secret.
    pub fn terms(&self, is_generated: bool) -> Vec<Term> {
        let mut terms = self.terms.clone();
        if let Some(newest) = terms
            .iter_mut()
            .max_by_key(|term| term.starts)
            .filter(|_| !is_generated)
        {
            newest.published = newest.published.max(self.last_write);
        }
        terms
    }
}
