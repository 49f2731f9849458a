use jiff::Timestamp;
use keyrail_volume::address::Address;
use rcgen::{BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, KeyUsagePurpose};
use secrecy::ExposeSecret;

use crate::{
    CLOCK_SKEW, Certificate, Error, KeyType, Leaf, PrivateKey, Usage, random_serial, rollover::Window, x509_time,
};

/// A CA certificate with the key that belongs to it.
#[derive(Debug)]
pub struct Authority {
    certificate: Certificate,
    key: PrivateKey,
}

impl Authority {
    pub fn new(certificate: Certificate, key: PrivateKey) -> Result<Self, Error> {
        if matches!(certificate.parsed()?.basic_constraints(), Ok(Some(constraints)) if !constraints.value.ca) {
            return Err(Error::NotAnAuthority);
        }
        if *certificate.public_key() != key.public_key() {
            return Err(Error::KeyMismatch);
        }
        Ok(Self { certificate, key })
    }

    pub fn from_pem(certificate: &[u8], key: &[u8]) -> Result<Self, Error> {
        Self::new(Certificate::from_pem(certificate)?, PrivateKey::from_pem(key)?)
    }

    /// Makes a self-signed CA. Blocks for as long as [`PrivateKey::generate`].
    pub fn generate(common_name: &str, key_type: KeyType, now: Timestamp, not_after: Timestamp) -> Result<Self, Error> {
        let key = PrivateKey::generate(key_type)?;
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::CommonName, common_name);
        params.serial_number = Some(random_serial()?.to_vec().into());
        params.not_before = x509_time(now - CLOCK_SKEW)?;
        params.not_after = x509_time(not_after)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages =
            vec![KeyUsagePurpose::DigitalSignature, KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        params.use_authority_key_identifier_extension = true;
        Self::new(Certificate::from_der(params.self_signed(key.pair())?.der().to_vec())?, key)
    }

    pub fn certificate(&self) -> &Certificate {
        &self.certificate
    }

    pub fn key(&self) -> &PrivateKey {
        &self.key
    }

    pub fn sign(&self, leaf: &Leaf<'_>) -> Result<Certificate, Error> {
        leaf.signed_by(&self.certificate.parsed()?, &self.key)
    }

    /// Makes a P-256 key and its certificate, as one PEM file with the certificate first.
    pub fn new_identity(
        &self,
        common_name: &str,
        addresses: &[Address],
        usage: Usage,
        window: &Window,
    ) -> Result<String, Error> {
        let key = PrivateKey::generate(KeyType::P256)?;
        let (public_key, now, not_after) = (&key.public_key(), window.born, window.expires);
        let certificate =
            self.sign(&Leaf { public_key, common_name, domain_components: &[], addresses, usage, now, not_after })?;
        Ok(certificate.to_pem() + key.to_pem().expose_secret())
    }
}
