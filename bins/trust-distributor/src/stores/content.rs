//! What one ConfigMap holds.

use std::collections::BTreeMap;

use aws_lc_rs::digest::{Context, SHA256};
use k8s_openapi::{ByteString, api::core::v1::ConfigMap};
use keyrail_api::cluster_trust_store::{ClusterTrustStoreSpec, TrustFormat};
use keyrail_pki::{Certificate, bundle, truststore};
use keyrail_volume::{Notice, Reason};

/// Kubernetes' limit for a ConfigMap.
const LARGEST: usize = 1 << 20;

#[derive(Debug, Default)]
pub struct Content {
    pub data: BTreeMap<String, String>,
    pub binary_data: BTreeMap<String, ByteString>,
}

/// How a store's certificates are written.
pub struct Form {
    format: TrustFormat,
    key: String,
}

impl Form {
    /// The admission policy has the same endings, so that a stolen token can write no program's
    /// settings.
    pub fn of(spec: &ClusterTrustStoreSpec) -> Result<Self, Notice> {
        let (usual, endings) = match spec.format {
            TrustFormat::TlsPem => ("ca.crt", &[".crt", ".pem"][..]),
            TrustFormat::TlsPkcs12 => ("truststore.p12", &[".p12", ".pfx", "cacerts"][..]),
        };
        let key = spec
            .key
            .as_deref()
            .map(str::trim)
            .filter(|it| !it.is_empty());
        let key = key.unwrap_or(usual);
        let is_plain = |it: char| it.is_ascii_alphanumeric() || "-_.".contains(it);
        let is_name = key.chars().all(is_plain) && !key.starts_with("..");
        if !(is_name && endings.iter().any(|it| key.ends_with(it))) {
            let endings = endings.join(" or ");
            let cause = format_args!(
                "key is {key:?}: for this format, write a file name that ends in {endings}"
            );
            return Err(Notice::new(Reason::InvalidSpec, cause));
        }
        Ok(Self {
            format: spec.format,
            key: key.to_owned(),
        })
    }
}

impl Content {
    /// The same certificates give the same bytes in any order, so nothing is written while they stay.
    pub fn new<'a>(
        certificates: impl Iterator<Item = &'a Certificate>,
        form: &Form,
    ) -> Result<Self, Notice> {
        let mut certificates = Vec::from_iter(certificates.cloned());
        certificates.sort_by_cached_key(|it| (it.subject(), it.not_before(), it.sha256()));
        certificates.dedup();
        let mut content = Self::default();
        match form.format {
            TrustFormat::TlsPem => {
                content.data = [(form.key.clone(), bundle(&certificates))].into()
            }
            TrustFormat::TlsPkcs12 => {
                let store = ByteString(truststore(&certificates, ""));
                content.binary_data = [(form.key.clone(), store)].into();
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

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::stores::roots;

    fn form(format: &str, key: Option<&str>) -> Result<Form, Notice> {
        Form::of(&from_value(json!({"format": format, "key": key})).unwrap())
    }

    #[test]
    fn a_key_is_a_file_name_of_its_format() {
        for (format, key, expected) in [
            ("tls-pem", None, Some("ca.crt")),
            ("tls-pem", Some(""), Some("ca.crt")),
            (
                "tls-pem",
                Some(" ca-certificates.crt "),
                Some("ca-certificates.crt"),
            ),
            ("tls-pem", Some("truststore.p12"), None),
            ("tls-pem", Some("certs/ca.pem"), None),
            ("tls-pem", Some("..a.pem"), None),
            ("tls-pkcs12", None, Some("truststore.p12")),
            ("tls-pkcs12", Some("cacerts"), Some("cacerts")),
        ] {
            let found = form(format, key).ok().map(|it| it.key);
            assert_eq!(found.as_deref(), expected, "{key:?}");
        }
    }

    #[test]
    fn the_public_roots_fit_and_give_the_same_bytes_in_any_order() {
        let roots = roots::public().trusted;
        assert_eq!(roots.len(), webpki_root_certs::TLS_SERVER_ROOT_CERTS.len());
        for format in ["tls-pem", "tls-pkcs12"] {
            let form = form(format, None).unwrap();
            let [forward, backward] = [
                Content::new(roots.iter(), &form),
                Content::new(roots.iter().rev().chain(&roots), &form),
            ];
            assert_eq!(forward.unwrap().digest(), backward.unwrap().digest());
        }
    }
}
