//! PKCS#10 requests. Only the key and the names are taken from one, and never an extension.

use aws_lc_rs::signature::{ECDSA_P521_SHA512_ASN1, UnparsedPublicKey};
use keyrail_volume::address::Address;
use x509_parser::{
    oid_registry::OID_SIG_ECDSA_WITH_SHA512,
    prelude::{FromDer, ParsedExtension, X509CertificationRequest},
};

use crate::{PublicKey, UnsupportedKey, certificate::address};

/// Room for a thousand names.
const LARGEST: usize = 128 << 10;

/// What a request asks for. Whoever made it has the private key.
#[derive(Clone, Debug)]
pub struct SigningRequest {
    /// The key to certify.
    pub public_key: PublicKey,
    /// The subject's `CN`.
    pub common_name: Option<String>,
    /// Whether the subject has more than that, such as an organization.
    pub has_further_subject: bool,
    /// The subject alternative names.
    pub names: Vec<Address>,
}

/// Why a request cannot be signed, and the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says it")]
pub enum BadRequest {
    #[error("the request is over {} KiB: spread its names over several", LARGEST >> 10)]
    TooLarge,
    #[error("the request is no certificate request in PEM")]
    Unreadable,
    #[error("the request is not signed by its own key")]
    Signature,
    #[error("{0}: use one of those")]
    Key(#[from] UnsupportedKey),
    #[error("the subject has several common names: give it one")]
    CommonNames,
    #[error(
        "only DNS names, IP addresses and SPIFFE IDs are signed: remove its e-mail addresses and other names"
    )]
    OtherName,
}

impl SigningRequest {
    /// Reads the first request in `text`, and checks its signature.
    pub fn from_pem(text: &[u8]) -> Result<Self, BadRequest> {
        if text.len() > LARGEST {
            return Err(BadRequest::TooLarge);
        }
        let der = crate::first_pem_block(text, "CERTIFICATE REQUEST").unwrap_or_default();
        let (_, request) =
            X509CertificationRequest::from_der(&der).or(Err(BadRequest::Unreadable))?;
        let info = &request.certification_request_info;
        let public_key = PublicKey::from_der(info.subject_pki.raw)?;
        if !is_signed_by_its_key(&request) {
            return Err(BadRequest::Signature);
        }
        let common_names = info.subject.iter_common_name().map(|it| it.as_str());
        let common_names: Result<Vec<_>, _> = common_names.collect();
        let common_name = match common_names.or(Err(BadRequest::Unreadable))?[..] {
            [] => None,
            [one] => Some(one.to_owned()),
            _ => return Err(BadRequest::CommonNames),
        };
        let mut names = Vec::new();
        for extension in request.requested_extensions().into_iter().flatten() {
            match extension {
                ParsedExtension::SubjectAlternativeName(all) => {
                    names.extend(all.general_names.iter().map(address));
                }
                // It may be the names, and a certificate without them would be less than was asked.
                ParsedExtension::ParseError { .. } => return Err(BadRequest::Unreadable),
                _ => {}
            }
        }
        Ok(Self {
            public_key,
            has_further_subject: info.subject.iter_attributes().count()
                > usize::from(common_name.is_some()),
            common_name: common_name.filter(|it| !it.is_empty()),
            names: Option::from_iter(names).ok_or(BadRequest::OtherName)?,
        })
    }
}

fn is_signed_by_its_key(request: &X509CertificationRequest<'_>) -> bool {
    if request.signature_algorithm.algorithm != OID_SIG_ECDSA_WITH_SHA512 {
        return request.verify_signature().is_ok();
    }
    // x509-parser does not know P-521.
    let info = &request.certification_request_info;
    let key = &info.subject_pki.subject_public_key.data;
    UnparsedPublicKey::new(&ECDSA_P521_SHA512_ASN1, key)
        .verify(info.raw, &request.signature_value.data)
        .is_ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair, SanType};

    use super::*;

    fn pem(
        algorithm: &'static rcgen::SignatureAlgorithm,
        change: fn(&mut CertificateParams),
    ) -> String {
        let mut params = CertificateParams::new(["web.example".into(), "10.0.0.1".into()]).unwrap();
        params.distinguished_name = DistinguishedName::new();
        change(&mut params);
        let request = params.serialize_request(&KeyPair::generate_for(algorithm).unwrap());
        request.unwrap().pem().unwrap()
    }

    #[test]
    fn each_key_that_cert_manager_makes_is_read_with_its_names() {
        for algorithm in [
            &rcgen::PKCS_RSA_SHA256,
            &rcgen::PKCS_RSA_SHA512,
            &rcgen::PKCS_ECDSA_P256_SHA256,
            &rcgen::PKCS_ECDSA_P384_SHA384,
            &rcgen::PKCS_ECDSA_P521_SHA512,
            &rcgen::PKCS_ED25519,
        ] {
            let request = SigningRequest::from_pem(pem(algorithm, |_| {}).as_bytes()).unwrap();
            let names = Vec::from_iter(request.names.iter().map(Address::to_string));
            assert_eq!(names, ["web.example", "10.0.0.1"], "{algorithm:?}");
            assert_eq!(
                (request.common_name, request.has_further_subject),
                (None, false)
            );
        }
    }

    #[test]
    fn the_subject_gives_its_common_name_and_an_email_address_is_refused() {
        let read = |change| SigningRequest::from_pem(pem(&rcgen::PKCS_ED25519, change).as_bytes());
        let named = read(|it| {
            it.distinguished_name
                .push(DnType::OrganizationName, "system:masters");
            it.distinguished_name.push(DnType::CommonName, "web");
        });
        let named = named.unwrap();
        assert_eq!(
            (named.common_name.as_deref(), named.has_further_subject),
            (Some("web"), true)
        );
        let with_email = read(|it| {
            it.subject_alt_names
                .push(SanType::Rfc822Name("a@example.com".try_into().unwrap()));
        });
        assert_eq!(with_email.unwrap_err(), BadRequest::OtherName);
        assert_eq!(
            SigningRequest::from_pem(b"text").unwrap_err(),
            BadRequest::Unreadable
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::with_cases(128) })]

        #[test]
        fn no_change_to_what_was_signed_is_accepted(position in 4..140_usize, bit in 0..8_u8) {
            let block = pem::parse(pem(&rcgen::PKCS_ECDSA_P256_SHA256, |_| {})).unwrap();
            let mut der = block.contents().to_vec();
            der[position] ^= 1 << bit;
            let changed = pem::encode(&pem::Pem::new(block.tag(), der));
            prop_assert!(SigningRequest::from_pem(changed.as_bytes()).is_err());
        }
    }
}
