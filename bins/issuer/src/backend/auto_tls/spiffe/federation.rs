//! The ConfigMap of a class's `federatedBundles`.

use keyrail_spiffe::{Bundle, Bundles, TrustDomain};

use crate::{digest::digest, watches::ObjectData};

/// Every workload of the class gets all of it, with each SVID.
const MOST_BYTES: usize = 256 << 10;
/// `kubectl create configmap --from-file` makes keys of file names.
const ENDINGS: [&str; 3] = [".json", ".pem", ".crt"];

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
            if let Err(cause) = federation.add(key, text) {
                federation
                    .faults
                    .push(format!("has the key {key}, which is left out: {cause}"));
            }
        }
        federation
    }

    fn add(&mut self, key: &str, text: &[u8]) -> Result<(), String> {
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
        let bundle = Bundle::parse(text).map_err(|fix| fix.to_string())?;
        self.bundles.insert(domain, bundle);
        self.length += text.len();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use keyrail_pki::{Authority, KeyType};

    use super::*;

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
