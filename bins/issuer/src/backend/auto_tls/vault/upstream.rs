//! What this replica has from Vault for one class. It is in memory only.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use keyrail_pki::{Authority, Certificate};
use keyrail_volume::Notice;

use super::settings::Path;

#[derive(Clone, Default)]
pub struct Upstream {
    /// The root that the spec's Vault signs under now, once it has signed for us.
    pub observed: Option<Observed>,
    /// When the round that found this began.
    pub asked_at: Timestamp,
    /// What is wrong with that Vault, or with that of a root which still signs.
    pub fault: Option<Notice>,
    /// The best that each root has given, by its fingerprint. A root that is missing here has yet
    /// to be asked.
    pub intermediates: HashMap<String, Result<Arc<Intermediate>, Notice>>,
    /// The settings that Vault has lacked a feature for, by their [`Intermediate::made_for`]. With
    /// its warning, and when it was asked.
    pub unsupported: HashMap<String, (String, Timestamp)>,
}

/// A root, and where to get a signature under it.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Observed {
    pub certificate: Certificate,
    /// The [`super::Vault::id`].
    pub vault: String,
    /// The ID of the mount's issuer, which stays valid when another becomes the default.
    pub issuer: Path,
}

pub struct Intermediate {
    pub authority: Authority,
    /// From when it was signed, which is later than its certificate starts.
    pub lifetime: Duration,
    /// Vault gave it less time than was asked.
    pub is_capped: bool,
    /// Less was asked than the class wants, because its signer ends soon.
    pub is_signer_ending: bool,
    /// A digest of the settings that it was made for.
    pub made_for: String,
}

impl Intermediate {
    pub fn time_left(&self, now: Timestamp) -> Duration {
        let seconds = self.authority.expiry().duration_since(now).as_secs();
        Duration::from_secs(seconds.try_into().unwrap_or_default())
    }

    /// The other two thirds are how long Vault may be away.
    pub fn is_due(&self, now: Timestamp) -> bool {
        self.time_left(now) < self.lifetime * 2 / 3
    }

    pub fn longest_certificate(&self) -> Duration {
        Duration::from_secs((self.lifetime.as_secs() / 4).max(1))
    }
}
