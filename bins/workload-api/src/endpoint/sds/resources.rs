//! An SVID and its bundles as Envoy's secrets, under SPIRE's names.

use std::collections::BTreeSet;

use keyrail_pki::Certificate;
use keyrail_spiffe_grpc::sds::{
    CertificateValidationContext, DataSource, Secret, SpiffeCertValidatorConfig, TlsCertificate,
    TypedExtensionConfig, spiffe_cert_validator_config::TrustDomain,
};
use prost::Message;
use prost_types::Any;
use secrecy::ExposeSecret;

use crate::svid::Svid;

pub const SECRET_TYPE: &str =
    "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret";
const VALIDATOR_TYPE: &str =
    "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.SPIFFECertValidatorConfig";
const VALIDATOR: &str = "envoy.tls.cert_validator.spiffe";

const CERTIFICATE: &str = "default";
const OWN_TRUST: &str = "ROOTCA";
const ALL_TRUST: &str = "ALL";
/// In characters.
const LONGEST_SHOWN: usize = 100;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BadRequest {
    #[error(
        "the Pod has no secret {0:?}: ask for {CERTIFICATE}, {OWN_TRUST}, {ALL_TRUST}, its own SPIFFE ID, or the ID of a trust domain that its class knows"
    )]
    Name(String),
    #[error("only secrets of version 3 are served: set resource_api_version to V3")]
    Type,
}

/// The secrets with these names. No names means all.
pub fn named(names: &BTreeSet<String>, svid: &Svid) -> Result<Vec<Any>, BadRequest> {
    let domains = trusted(svid).map(|(domain, _)| domain.id());
    let all = BTreeSet::from_iter(domains.chain([svid.id.to_string()]));
    let unknown = |name: &str| BadRequest::Name(name.chars().take(LONGEST_SHOWN).collect());
    let names = if names.is_empty() { &all } else { names };
    names
        .iter()
        .map(|name| {
            Ok(pack(
                SECRET_TYPE,
                &secret(name, svid).ok_or_else(|| unknown(name))?,
            ))
        })
        .collect()
}

fn secret(name: &str, svid: &Svid) -> Option<Secret> {
    let mut secret = Secret {
        name: name.to_owned(),
        ..Secret::default()
    };
    if name == CERTIFICATE || name == svid.id.to_string() {
        secret.tls_certificate = Some(TlsCertificate {
            certificate_chain: inline(&keyrail_pki::bundle(svid.chain())),
            private_key: inline(svid.key.to_pem().expose_secret()),
        });
    } else if name == ALL_TRUST || (name == OWN_TRUST && svid.revision.is_root_ca_all == Some(true))
    {
        secret.validation_context = Some(trust_in_all(svid));
    } else {
        let wanted = if name == OWN_TRUST {
            svid.id.domain().id()
        } else {
            name.to_owned()
        };
        let (_, cas) = trusted(svid).find(|(domain, _)| domain.id() == wanted)?;
        secret.validation_context = Some(CertificateValidationContext {
            trusted_ca: inline(&keyrail_pki::bundle(cas)),
            custom_validator_config: None,
        });
    }
    Some(secret)
}

/// With one list of CAs, any of the domains could sign for the others.
fn trust_in_all(svid: &Svid) -> CertificateValidationContext {
    let trust_domains = trusted(svid).map(|(domain, cas)| TrustDomain {
        name: domain.to_string(),
        trust_bundle: inline(&keyrail_pki::bundle(cas)),
    });
    let config = SpiffeCertValidatorConfig {
        trust_domains: trust_domains.collect(),
    };
    CertificateValidationContext {
        trusted_ca: None,
        custom_validator_config: Some(TypedExtensionConfig {
            name: VALIDATOR.to_owned(),
            typed_config: Some(pack(VALIDATOR_TYPE, &config)),
        }),
    }
}

/// The domains that have CAs.
fn trusted(svid: &Svid) -> impl Iterator<Item = (&keyrail_spiffe::TrustDomain, &[Certificate])> {
    let all = svid.bundles.iter();
    all.map(|(domain, bundle)| (domain, bundle.x509_authorities.as_slice()))
        .filter(|(_, cas)| !cas.is_empty())
}

fn inline(pem: &str) -> Option<DataSource> {
    Some(DataSource {
        inline_bytes: pem.into(),
    })
}

fn pack(type_url: &str, message: &impl Message) -> Any {
    Any {
        type_url: type_url.to_owned(),
        value: message.encode_to_vec(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::svid::tests::{ID, svid};

    #[test]
    fn each_of_spires_names_gives_its_secret_and_no_other_gives_any() {
        let svid = svid();
        let cas = Vec::from_iter(trusted(&svid).map(|(_, cas)| keyrail_pki::bundle(cas)));
        let (leaf, ours, theirs) = (svid.leaf.to_pem(), &cas[0], &cas[1]);
        for (name, expected) in [
            ("default", Some([true, false, false])),
            (ID, Some([true, false, false])),
            ("ROOTCA", Some([false, true, false])),
            ("spiffe://ours.example", Some([false, true, false])),
            ("spiffe://theirs.example", Some([false, false, true])),
            ("ALL", Some([false, true, true])),
            ("spiffe://ours.example/ns/bank/sa/web", None),
            ("spiffe://other.example", None),
            ("", None),
        ] {
            let found = named(&[name.to_owned()].into(), &svid).ok().map(|secrets| {
                let text = String::from_utf8_lossy(&secrets[0].value);
                assert_eq!(text.contains("PRIVATE KEY"), text.contains(&leaf));
                [&leaf, ours, theirs].map(|pem| text.contains(pem))
            });
            assert_eq!(found, expected, "{name}");
        }
        assert_eq!(named(&BTreeSet::new(), &svid).unwrap().len(), 3);
    }

    #[test]
    fn a_class_can_make_rootca_mean_all() {
        let mut svid = Svid::clone(&svid());
        svid.revision.is_root_ca_all = Some(true);
        let trust = |name| secret(name, &svid).unwrap().validation_context;
        assert!(trust("ROOTCA") == trust("ALL"));
        assert!(trust("spiffe://ours.example") != trust("ALL"));
    }
}
