//! Vault's roots in a CA Secret, from which every replica learns what is trusted, and since when.

use std::sync::Arc;

use jiff::Timestamp;
use keyrail_pki::{Authority, bundle, stored::Data};
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};

use super::{Intermediate, Observed};

/// The Secret's key that lists the roots. Later releases may only add optional fields.
pub const LIST: &str = "vault-roots.json";
/// The start of the keys that hold a stored intermediate.
const STORED: &str = "vault-intermediate-";

#[derive(Clone, Serialize, Deserialize)]
pub struct Root {
    #[serde(flatten)]
    pub source: Observed,
    pub published: Timestamp,
    /// When a rotation on demand last brought its times forward.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hurried: Option<Timestamp>,
    /// Only with `storeKey`.
    #[serde(skip)]
    pub stored: Option<Arc<Intermediate>>,
}

impl Root {
    pub fn fingerprint(&self) -> String {
        self.source.certificate.fingerprint()
    }

    fn stored_key(&self) -> String {
        format!("{STORED}{}.pem", self.fingerprint())
    }
}

pub fn read(data: &Data) -> serde_json::Result<Vec<Root>> {
    let mut roots: Vec<Root> = data
        .get(LIST)
        .map_or(Ok(Vec::new()), |list| serde_json::from_slice(list))?;
    for root in &mut roots {
        // One that cannot be read is only a spare, and the next write replaces it.
        let pem = data.get(&root.stored_key());
        let authority = pem.and_then(|pem| Authority::from_pem(pem, pem).ok());
        root.stored = authority.map(|authority| {
            let starts = authority.certificate().not_before();
            Arc::new(Intermediate {
                lifetime: authority.expiry().duration_since(starts).unsigned_abs(),
                authority,
                is_capped: false,
                is_signer_ending: false,
                made_for: String::new(),
            })
        });
    }
    Ok(roots)
}

/// Replaces all that `data` has of Vault.
pub fn write(data: &mut Data, roots: &[Root]) -> serde_json::Result<()> {
    data.retain(|key, _| key != LIST && !key.starts_with(STORED));
    if !roots.is_empty() {
        data.insert(LIST.to_owned(), serde_json::to_vec(roots)?);
    }
    for root in roots {
        if let Some(Intermediate { authority, .. }) = root.stored.as_deref() {
            let chain = bundle(authority.chain().chain([&root.source.certificate]));
            let pem = chain + authority.key().to_pem().expose_secret();
            data.insert(root.stored_key(), pem.into());
        }
    }
    Ok(())
}
