//! The ConfigMap of a class's `federatedBundles`.

use std::collections::BTreeSet;

use keyrail_spiffe::{Bundle, Bundles, Parsed, TrustDomain};

use crate::{backend::stored_files::left_out, digest::digest, watches::ObjectData};

/// Every workload of the class gets all of it, with each SVID.
pub const MOST_BYTES: usize = 256 << 10;
/// `kubectl create configmap --from-file` makes keys of file names.
const ENDINGS: [&str; 3] = [".json", ".pem", ".crt"];
/// What is left of the keys that SPIRE and others write a bundle under.
const FILE_NAMES: [&str; 3] = ["bundle", "bundle.spiffe", "ca"];

#[derive(Default)]
pub struct Federation {
    pub bundles: Bundles,
    /// Each completes "the ConfigMap …".
    pub faults: Vec<String>,
    /// About how many bytes the bundles take.
    pub length: usize,
    /// Of the data alone, since a change goes to every socket of the class.
    pub digest: String,
    /// The ConfigMap's resource version, or the one at which it was found absent.
    pub version: u64,
    pub is_absent: bool,
}

impl Federation {
    pub fn read(object: ObjectData) -> Self {
        let data = &object.data;
        let mut federation = Self {
            version: object.resource_version(),
            digest: digest(data.iter().flat_map(|(key, text)| [key.as_bytes(), text])),
            ..Self::default()
        };
        for (key, text) in data {
            let faults = federation.add(key, text);
            let faults = faults.unwrap_or_else(|cause| vec![format!("is left out: {cause}")]);
            let faults = faults
                .iter()
                .map(|it| format!("has the key {key}, which {it}"));
            federation.faults.extend(faults);
        }
        federation
    }

    /// Returns what may be wrong with a bundle that is trusted all the same.
    fn add(&mut self, key: &str, text: &[u8]) -> Result<Vec<String>, String> {
        let key = key.to_ascii_lowercase();
        let name = ENDINGS.iter().find_map(|ending| key.strip_suffix(ending));
        let domain = name
            .unwrap_or(&key)
            .parse::<TrustDomain>()
            .map_err(|fix| fix.to_string())?;
        if self.bundles.contains_key(&domain) {
            return Err(format!("another key is for {domain} too"));
        }
        if self.length + text.len() > MOST_BYTES {
            return Err(format!(
                "with it the bundles are over {} KiB",
                MOST_BYTES >> 10
            ));
        }
        let Parsed {
            bundle, skipped, ..
        } = Bundle::parse(text).map_err(|fix| fix.to_string())?;
        let faults = [
            left_out(&skipped),
            misnamed(&domain, &bundle.named_domains()),
        ];
        self.bundles.insert(domain, bundle);
        self.length += text.len();
        Ok(faults.into_iter().flatten().collect())
    }
}

/// The key decides, since a partner could write any domain into its CA.
fn misnamed(domain: &TrustDomain, named: &BTreeSet<TrustDomain>) -> Option<String> {
    let is_file_name = FILE_NAMES.contains(&&*domain.to_string());
    let fix = match named.first() {
        Some(own) if !named.contains(domain) => {
            format!("its CA is of {own}, so name the key after that")
        }
        None if is_file_name => "name the key after the domain".to_owned(),
        _ => return None,
    };
    Some(format!("is taken for the trust domain {domain}: {fix}"))
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use keyrail_pki::{Authority, KeyType};

    use super::*;

    #[test]
    fn a_key_that_is_not_its_bundles_domain_gets_a_warning() {
        for (key, named, expected) in [
            ("a.example", "a.example", None),
            ("a.example", "", None),
            ("bundle", "a.example", Some("its CA is of a.example")),
            ("bundle", "", Some("name the key after the domain")),
        ] {
            let found = misnamed(
                &key.parse().unwrap(),
                &BTreeSet::from_iter(named.parse().ok()),
            );
            assert_eq!(found.is_some(), expected.is_some(), "{key} {named}");
            assert!(
                found
                    .unwrap_or_default()
                    .contains(expected.unwrap_or_default())
            );
        }
    }

    #[test]
    fn a_bad_key_costs_only_its_own_domain() {
        let now = Timestamp::UNIX_EPOCH;
        let ca = Authority::generate("ca", KeyType::P256, now, now).unwrap();
        let pem = ca.certificate().to_pem();
        let data = [
            ("A.example.PEM", pem.clone()),
            ("a.example", pem.clone()),
            ("b.example", "{}".to_owned()),
            ("c.example", pem.repeat(1000)),
            ("d_e.example", pem),
        ];
        let federation = Federation::read(ObjectData {
            data: data.map(|(key, text)| (key.to_owned(), text.into())).into(),
            ..ObjectData::default()
        });
        let domains = federation.bundles.keys().map(ToString::to_string);
        assert_eq!(Vec::from_iter(domains), ["a.example", "d_e.example"]);
        let causes = ["another key", "neither a SPIFFE bundle", "over 256 KiB"];
        assert_eq!(federation.faults.len(), causes.len());
        for (fault, cause) in federation.faults.iter().zip(causes) {
            assert!(fault.contains(cause), "{fault}");
        }
    }
}
