//! What one ConfigMap holds.

use std::collections::{BTreeMap, HashSet};

use aws_lc_rs::digest::{Context, SHA256};
use k8s_openapi::{ByteString, api::core::v1::ConfigMap};
use keyrail_api::cluster_trust_store::TrustFormat;
use keyrail_pki::{Certificate, bundle, truststore};
use keyrail_volume::{Notice, Reason};

/// Kubernetes' limit for a ConfigMap.
const LARGEST: usize = 1 << 20;

#[derive(Debug, Default)]
pub struct Content {
    pub data: BTreeMap<String, String>,
    pub binary_data: BTreeMap<String, ByteString>,
}

impl Content {
    /// Equal certificates give equal bytes, so nothing is written while they stay.
    pub fn new<'a>(
        certificates: impl Iterator<Item = &'a Certificate>,
        format: TrustFormat,
    ) -> Result<Self, Notice> {
        let mut seen = HashSet::new();
        let certificates: Vec<_> = certificates
            .filter(|it| seen.insert(it.der()))
            .cloned()
            .collect();
        let mut content = Self::default();
        match format {
            TrustFormat::TlsPem => {
                content.data = [("ca.crt".to_owned(), bundle(&certificates))].into()
            }
            TrustFormat::TlsPkcs12 => {
                let store = ByteString(truststore(&certificates, ""));
                content.binary_data = [("truststore.p12".to_owned(), store)].into();
            }
        }
        if content.parts().map(<[u8]>::len).sum::<usize>() > LARGEST {
            let count = certificates.len();
            let cause =
                format_args!("its {count} certificates do not fit in a ConfigMap: use fewer");
            return Err(Notice::new(Reason::InvalidSpec, cause));
        }
        Ok(content)
    }

    pub fn of(config_map: ConfigMap) -> Self {
        Self {
            data: config_map.data.unwrap_or_default(),
            binary_data: config_map.binary_data.unwrap_or_default(),
        }
    }

    /// The value of one key, of either kind.
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        let text = self.data.get(key).map(String::as_bytes);
        text.or_else(|| Some(&self.binary_data.get(key)?.0))
    }

    pub fn digest(&self) -> Vec<u8> {
        let mut digest = Context::new(&SHA256);
        for part in self.parts() {
            digest.update(&part.len().to_be_bytes());
            digest.update(part);
        }
        digest.finish().as_ref().to_vec()
    }

    /// Each key, and then its value.
    fn parts(&self) -> impl Iterator<Item = &[u8]> {
        let text = self
            .data
            .iter()
            .map(|(key, value)| [key.as_bytes(), value.as_bytes()]);
        let binary = self
            .binary_data
            .iter()
            .map(|(key, value)| [key.as_bytes(), &value.0]);
        text.chain(binary).flatten()
    }
}
