use jiff::Timestamp;
use keyrail_volume::address::Address;
use serde::{Deserialize, Serialize};
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

use crate::{Error, PublicKey};

/// An X.509 certificate. In messages it is PEM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Certificate {
    der: Vec<u8>,
    public_key: PublicKey,
    not_before: Timestamp,
    not_after: Timestamp,
}

impl Certificate {
    /// Reads the first certificate in `text`.
    pub fn from_pem(text: &[u8]) -> Result<Self, Error> {
        Self::from_der(crate::first_pem_block(text, "CERTIFICATE").ok_or(Error::Certificate)?)
    }

    /// Reads every certificate in `text`. Only text that is blank may have none.
    pub fn all_from_pem(text: &[u8]) -> Result<Vec<Self>, Error> {
        let blocks = crate::pem_blocks(text, "CERTIFICATE")
            .filter(|blocks| !blocks.is_empty() || text.trim_ascii().is_empty());
        blocks
            .ok_or(Error::Certificate)?
            .into_iter()
            .map(|block| Self::from_der(block.into_contents()))
            .collect()
    }

    pub fn from_der(mut der: Vec<u8>) -> Result<Self, Error> {
        // OpenSSL's "trusted certificate" has settings after the certificate itself.
        let (rest, _) = X509Certificate::from_der(&der).map_err(|_| Error::Certificate)?;
        der.truncate(der.len() - rest.len());
        let parsed = parse(&der)?;
        // "No expiry" is written as the last second of 9999, which is past the end of `Timestamp`.
        let time = |seconds| Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX);
        let public_key = PublicKey(parsed.public_key().raw.to_vec());
        let (not_before, not_after) = (
            parsed.validity.not_before.timestamp(),
            parsed.validity.not_after.timestamp(),
        );
        Ok(Self {
            der,
            public_key,
            not_before: time(not_before),
            not_after: time(not_after),
        })
    }

    pub fn to_pem(&self) -> String {
        let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
        pem::encode_config(&pem::Pem::new("CERTIFICATE", self.der.clone()), config)
    }

    pub fn issuer(&self) -> String {
        self.parsed()
            .map(|parsed| parsed.issuer().to_string())
            .unwrap_or_default()
    }

    pub fn der(&self) -> &[u8] {
        &self.der
    }

    /// The start of its SHA-256 fingerprint.
    pub fn fingerprint(&self) -> String {
        hex::encode(
            &aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &self.der).as_ref()[..16],
        )
    }

    pub(crate) fn is_issued_by(&self, issuer: &Self) -> bool {
        matches!((self.parsed(), issuer.parsed()), (Ok(own), Ok(issuer)) if own.issuer().as_raw() == issuer.subject().as_raw())
    }

    /// Its alternative names, as far as they can be read.
    pub fn names(&self) -> Vec<Address> {
        let Ok(parsed) = self.parsed() else {
            return Vec::new();
        };
        let address = |name: &GeneralName<'_>| match *name {
            GeneralName::DNSName(name) => Some(Address::Dns(name.to_owned())),
            GeneralName::URI(uri) => Some(Address::Uri(uri.to_owned())),
            GeneralName::IPAddress(bytes) => {
                let v4 = <[u8; 4]>::try_from(bytes).map(Into::into);
                v4.or(<[u8; 16]>::try_from(bytes).map(Into::into))
                    .ok()
                    .map(Address::Ip)
            }
            _ => None,
        };
        let extension = parsed.subject_alternative_name().ok().flatten();
        extension
            .iter()
            .flat_map(|it| &it.value.general_names)
            .filter_map(address)
            .collect()
    }

    pub fn public_key(&self) -> &PublicKey {
        &self.public_key
    }

    pub fn not_before(&self) -> Timestamp {
        self.not_before
    }

    pub fn not_after(&self) -> Timestamp {
        self.not_after
    }

    pub(crate) fn parsed(&self) -> Result<X509Certificate<'_>, Error> {
        parse(&self.der)
    }
}

fn parse(der: &[u8]) -> Result<X509Certificate<'_>, Error> {
    X509Certificate::from_der(der)
        .map(|(_, certificate)| certificate)
        .map_err(|_| Error::Certificate)
}

/// The PEM of several certificates, as in a `ca.crt`.
pub fn bundle<'a>(certificates: impl IntoIterator<Item = &'a Certificate>) -> String {
    certificates.into_iter().map(Certificate::to_pem).collect()
}

impl TryFrom<String> for Certificate {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        Self::from_pem(text.as_bytes())
    }
}

impl From<Certificate> for String {
    fn from(certificate: Certificate) -> Self {
        certificate.to_pem()
    }
}
