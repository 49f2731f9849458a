use std::fmt;

use rcgen::{KeyPair, PublicKeyData, RsaKeySize, SigningKey};
use secrecy::SecretString;
use serde::{Deserialize, Serialize};
use x509_parser::{
    oid_registry::{OID_EC_P256, OID_NIST_EC_P384},
    prelude::FromDer,
    public_key,
    x509::SubjectPublicKeyInfo,
};
use zeroize::Zeroizing;

use crate::Error;

/// The kinds of key that Keyrail generates, and issues certificates for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum KeyType {
    /// RSA of 2048 bits.
    Rsa2048,
    /// RSA of 3072 bits.
    Rsa3072,
    /// RSA of 4096 bits.
    Rsa4096,
    /// ECDSA on the NIST curve P-256.
    P256,
    /// ECDSA on the NIST curve P-384.
    P384,
}

/// A private key. It is wiped when dropped, and is never printed.
pub struct PrivateKey(Zeroizing<KeyPair>);

impl PrivateKey {
    /// Makes a new key. RSA can take seconds, so keep this off the async threads.
    pub fn generate(key_type: KeyType) -> Result<Self, Error> {
        let rsa = |size| KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, size);
        let pair = match key_type {
            KeyType::Rsa2048 => rsa(RsaKeySize::_2048),
            KeyType::Rsa3072 => rsa(RsaKeySize::_3072),
            KeyType::Rsa4096 => rsa(RsaKeySize::_4096),
            KeyType::P384 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384),
            KeyType::P256 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256),
        };
        Ok(Self(Zeroizing::new(pair?)))
    }

    /// Reads PKCS#8, PKCS#1 or SEC1.
    pub fn from_pem(text: &[u8]) -> Result<Self, Error> {
        let block = crate::pem_blocks(text, "PRIVATE KEY")
            .and_then(|blocks| blocks.into_iter().next())
            .ok_or(Error::PrivateKey)?;
        let (is_pkcs8, der) = (
            block.tag() == "PRIVATE KEY",
            Zeroizing::new(block.into_contents()),
        );
        let key = Self::from_der(&der)?;
        // rcgen keeps a key in the form that it came in, and a keystore needs PKCS#8.
        if is_pkcs8 {
            Ok(key)
        } else {
            Self::from_der(&key.wrap_in_pkcs8(&der)?)
        }
    }

    pub(crate) fn from_der(der: &[u8]) -> Result<Self, Error> {
        KeyPair::try_from(der)
            .map(|pair| Self(Zeroizing::new(pair)))
            .map_err(|_| Error::PrivateKey)
    }

    fn wrap_in_pkcs8(&self, bare: &[u8]) -> Result<Zeroizing<Vec<u8>>, Error> {
        let parts = yasna::parse_der(&self.public_key().0, |der| {
            der.read_sequence(|der| Ok((der.next().read_der()?, der.next().read_der()?)))
        });
        let (algorithm, _) = parts.map_err(|_| Error::PrivateKey)?;
        Ok(Zeroizing::new(yasna::construct_der(|der| {
            der.write_sequence(|der| {
                der.next().write_u8(0);
                der.next().write_der(&algorithm);
                der.next().write_bytes(bare);
            });
        })))
    }

    /// The key as unencrypted PKCS#8.
    pub fn to_pem(&self) -> SecretString {
        self.0.serialize_pem().into()
    }

    /// The key as unencrypted PKCS#8, in DER.
    pub fn pkcs8(&self) -> &[u8] {
        self.0.serialized_der()
    }

    /// Its public half.
    pub fn public_key(&self) -> PublicKey {
        PublicKey(self.0.subject_public_key_info())
    }

    /// A PKCS#10 request for its public half, as PEM. It is left to the signer to name the subject.
    pub fn signing_request(&self) -> Result<String, Error> {
        let mut params = rcgen::CertificateParams::default();
        params.distinguished_name = rcgen::DistinguishedName::new();
        Ok(params.serialize_request(self.pair())?.pem()?)
    }

    pub(crate) fn pair(&self) -> &KeyPair {
        &self.0
    }

    pub(crate) fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        Ok(self.0.sign(message)?)
    }
}

impl fmt::Debug for PrivateKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PrivateKey(..)")
    }
}

/// A SubjectPublicKeyInfo. In messages it is PEM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PublicKey(pub(crate) Vec<u8>);

impl PublicKey {
    /// The type of the key, if it is one that we issue certificates for.
    pub fn key_type(&self) -> Option<KeyType> {
        let info = self.parsed().ok()?;
        match info.parsed().ok()? {
            public_key::PublicKey::RSA(rsa) => match rsa.key_size() {
                2048 => Some(KeyType::Rsa2048),
                3072 => Some(KeyType::Rsa3072),
                4096 => Some(KeyType::Rsa4096),
                _ => None,
            },
            public_key::PublicKey::EC(_) => match info.algorithm.parameters?.as_oid().ok()? {
                curve if curve == OID_EC_P256 => Some(KeyType::P256),
                curve => (curve == OID_NIST_EC_P384).then_some(KeyType::P384),
            },
            _ => None,
        }
    }

    /// Its DER encoding.
    pub fn der(&self) -> &[u8] {
        &self.0
    }

    /// The first 16 bytes of its SHA-256 digest, in hex.
    pub fn fingerprint(&self) -> String {
        hex::encode(&aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &self.0).as_ref()[..16])
    }

    /// The key identifier of RFC 5280, section 4.2.1.2. It is a label: nothing rests on SHA-1's
    /// strength.
    pub(crate) fn identifier(&self) -> Result<Vec<u8>, Error> {
        use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
        Ok(digest(
            &SHA1_FOR_LEGACY_USE_ONLY,
            &self.parsed()?.subject_public_key.data,
        )
        .as_ref()
        .to_vec())
    }

    fn parsed(&self) -> Result<SubjectPublicKeyInfo<'_>, Error> {
        match SubjectPublicKeyInfo::from_der(&self.0) {
            Ok(([], info)) => Ok(info),
            _ => Err(Error::PublicKey),
        }
    }
}

impl TryFrom<String> for PublicKey {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        let given =
            crate::first_pem_block(text.as_bytes(), "PUBLIC KEY").ok_or(Error::PublicKey)?;
        // The key is copied into a certificate, so it must be a key and nothing more.
        let canonical =
            rcgen::SubjectPublicKeyInfo::from_der(&given).map_err(|_| Error::PublicKey)?;
        let key = Self(canonical.subject_public_key_info());
        key.key_type().map(|_| key).ok_or(Error::PublicKey)
    }
}

impl From<PublicKey> for String {
    fn from(key: PublicKey) -> Self {
        pem::encode(&pem::Pem::new("PUBLIC KEY", key.0))
    }
}
