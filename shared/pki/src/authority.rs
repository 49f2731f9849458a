use jiff::Timestamp;
use keyrail_volume::address::Address;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, KeyUsagePurpose,
};
use secrecy::ExposeSecret;

use crate::{
    CLOCK_SKEW, Certificate, Error, KeyType, Leaf, PrivateKey, Usage, chain, constraints,
    flaws::{self, Flaw},
    random_serial,
    rollover::Window,
    x509_time,
};

/// A CA certificate with the key that belongs to it.
#[derive(Debug)]
pub struct Authority {
    certificate: Certificate,
    key: PrivateKey,
    /// The CAs above it, as far as they were supplied, nearest first.
    parents: Vec<Certificate>,
}

impl Authority {
    /// Pairs a certificate with its key. Fails if they do not match, or it has `CA:FALSE`.
    pub fn new(certificate: Certificate, key: PrivateKey) -> Result<Self, Error> {
        if matches!(certificate.parsed()?.basic_constraints(), Ok(Some(constraints)) if !constraints.value.ca)
        {
            return Err(Error::NotAnAuthority);
        }
        if *certificate.public_key() != key.public_key() {
            return Err(Error::KeyMismatch);
        }
        Ok(Self {
            certificate,
            key,
            parents: Vec::new(),
        })
    }

    /// Like [`Self::among`], from PEM.
    pub fn from_pem(certificates: &[u8], key: &[u8]) -> Result<Self, Error> {
        Self::among(
            Certificate::all_from_pem(certificates)?,
            PrivateKey::from_pem(key)?,
        )
    }

    /// The one of `certificates` that has this key, with those above it. Their order does not
    /// matter.
    pub fn among(mut certificates: Vec<Certificate>, key: PrivateKey) -> Result<Self, Error> {
        let own = certificates
            .iter()
            .position(|certificate| *certificate.public_key() == key.public_key());
        let own = own.ok_or_else(|| match certificates.as_slice() {
            [] => Error::Certificate,
            all if all.iter().any(Certificate::has_unnamed_curve) => Error::UnnamedCurve,
            _ => Error::KeyMismatch,
        })?;
        let own = certificates.remove(own);
        let parents = chain::path(&own, &certificates)
            .into_iter()
            .skip(1)
            .cloned()
            .collect();
        Ok(Self {
            parents,
            ..Self::new(own, key)?
        })
    }

    /// The intermediates to send with a leaf, starting at this CA. A self-signed root is left out.
    pub fn chain(&self) -> impl Iterator<Item = &Certificate> {
        self.and_parents()
            .filter(|certificate| !certificate.is_self_signed())
    }

    /// The earliest expiry of this CA and those above it.
    pub fn expiry(&self) -> Timestamp {
        chain::expiry(&Vec::from_iter(self.and_parents()))
    }

    /// Whether the name constraints of this CA, and of those above it, let a leaf have `name`.
    pub fn permits(&self, name: &Address) -> bool {
        self.and_parents()
            .all(|certificate| constraints::permit_name(certificate, name))
    }

    /// Whether no CA of the chain has name constraints that list the permitted subjects.
    pub fn permits_any_subject(&self) -> bool {
        self.and_parents().all(constraints::permit_any_subject)
    }

    /// What about this CA, or those above it, makes a common client refuse its leaves.
    pub fn flaws(&self) -> Vec<Flaw> {
        flaws::of(self.and_parents())
    }

    /// Whether `trust` has a self-signed CA at or above this one. OpenSSL ends a path at no other.
    pub fn has_root_in(&self, trust: &[Certificate]) -> bool {
        let paths = chain::paths(&self.certificate, trust.iter().chain(&self.parents));
        let mut tops = paths.iter().filter_map(|path| path.last());
        tops.any(|top| top.is_self_signed() && trust.contains(top))
    }

    fn and_parents(&self) -> impl Iterator<Item = &Certificate> {
        [&self.certificate].into_iter().chain(&self.parents)
    }

    /// Makes a self-signed CA. Blocks for as long as [`PrivateKey::generate`].
    pub fn generate(
        common_name: &str,
        key_type: KeyType,
        now: Timestamp,
        not_after: Timestamp,
    ) -> Result<Self, Error> {
        let key = PrivateKey::generate(key_type)?;
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        params
            .distinguished_name
            .push(DnType::CommonName, common_name);
        params.serial_number = Some(random_serial()?.to_vec().into());
        params.not_before = x509_time(now - CLOCK_SKEW)?;
        params.not_after = x509_time(not_after)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![
            KeyUsagePurpose::DigitalSignature,
            KeyUsagePurpose::KeyCertSign,
            KeyUsagePurpose::CrlSign,
        ];
        params.use_authority_key_identifier_extension = true;
        Self::new(
            Certificate::from_der(params.self_signed(key.pair())?.der().to_vec())?,
            key,
        )
    }

    /// The CA's own certificate.
    pub fn certificate(&self) -> &Certificate {
        &self.certificate
    }

    /// The key that it signs with.
    pub fn key(&self) -> &PrivateKey {
        &self.key
    }

    /// Signs `leaf` as it is. The caller checks its names and lifetime against the CA's.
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
        let certificate = self.sign(&Leaf {
            public_key,
            common_name,
            domain_components: &[],
            addresses,
            usage,
            now,
            not_after,
        })?;
        Ok(certificate.to_pem() + key.to_pem().expose_secret())
    }
}
