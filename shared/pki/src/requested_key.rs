//! Public keys that others have made, and that need not be of a [`KeyType`](crate::KeyType).

use rcgen::PublicKeyData;
use x509_parser::prelude::{FromDer, X509CertificationRequest};

use crate::PublicKey;

/// A public key that cannot be certified.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the public key is not RSA of 2048, 3072 or 4096 bits, P-256, P-384, P-521 or Ed25519")]
pub struct UnsupportedKey;

impl PublicKey {
    /// Reads a DER SubjectPublicKeyInfo of a [`KeyType`](crate::KeyType), P-521 or Ed25519.
    pub fn from_der(der: &[u8]) -> Result<Self, UnsupportedKey> {
        // The key is copied into a certificate, so it must be a key and nothing more.
        let info = rcgen::SubjectPublicKeyInfo::from_der(der).map_err(|_| UnsupportedKey)?;
        let key = Self(info.subject_public_key_info());
        match info.algorithm() == &rcgen::PKCS_RSA_SHA256 && key.key_type().is_none() {
            true => Err(UnsupportedKey),
            false => Ok(key),
        }
    }

    /// The key of a DER PKCS#10 request. Nothing else in the request is used, and its signature is
    /// not checked.
    pub fn from_signing_request(der: &[u8]) -> Result<Self, UnsupportedKey> {
        let (_, request) = X509CertificationRequest::from_der(der).map_err(|_| UnsupportedKey)?;
        Self::from_der(request.certification_request_info.subject_pki.raw)
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, KeyPair};

    use super::*;

    #[test]
    fn a_key_is_the_same_bare_and_in_a_request_and_never_read_from_a_part() {
        for algorithm in [
            &rcgen::PKCS_RSA_SHA256,
            &rcgen::PKCS_ECDSA_P256_SHA256,
            &rcgen::PKCS_ECDSA_P384_SHA384,
            &rcgen::PKCS_ECDSA_P521_SHA512,
            &rcgen::PKCS_ED25519,
        ] {
            let pair = KeyPair::generate_for(algorithm).unwrap();
            let request = CertificateParams::default().serialize_request(&pair);
            let (bare, request) = (pair.subject_public_key_info(), request.unwrap());
            let key = Ok(PublicKey(bare.clone()));
            assert_eq!(PublicKey::from_der(&bare), key);
            assert_eq!(PublicKey::from_signing_request(request.der()), key);
            for end in 0..bare.len() {
                assert!(PublicKey::from_der(&bare[..end]).is_err());
                assert!(PublicKey::from_signing_request(&request.der()[..end]).is_err());
            }
        }
    }
}
