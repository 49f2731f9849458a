use jiff::Timestamp;
use keyrail_volume::address::Address;
use serde::{Deserialize, Serialize};
use x509_parser::{
    asn1_rs::Tag,
    oid_registry::OID_KEY_TYPE_EC_PUBLIC_KEY,
    prelude::{AuthorityKeyIdentifier, FromDer, GeneralName, ParsedExtension, X509Certificate},
};

use crate::{Error, PublicKey, chain::Issuer};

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

    /// Reads every certificate in `text`. Finding none is an error, unless the text is blank.
    pub fn all_from_pem(text: &[u8]) -> Result<Vec<Self>, Error> {
        let blocks = crate::pem_blocks(text, "CERTIFICATE")
            .filter(|blocks| !blocks.is_empty() || text.trim_ascii().is_empty());
        blocks
            .ok_or(Error::Certificate)?
            .into_iter()
            .map(|block| Self::from_der(block.into_contents()))
            .collect()
    }

    /// Reads one certificate, and drops any bytes after it.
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

    /// One PEM block, with LF line ends.
    pub fn to_pem(&self) -> String {
        let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
        pem::encode_config(&pem::Pem::new("CERTIFICATE", self.der.clone()), config)
    }

    /// The distinguished name of the CA that signed it, for people to read.
    pub fn issuer(&self) -> String {
        self.parsed()
            .map(|parsed| parsed.issuer().to_string())
            .unwrap_or_default()
    }

    /// Its DER encoding.
    pub fn der(&self) -> &[u8] {
        &self.der
    }

    /// The first 16 bytes of its SHA-256 fingerprint, in hex.
    pub fn fingerprint(&self) -> String {
        hex::encode(
            &aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &self.der).as_ref()[..16],
        )
    }

    /// Its whole SHA-256 fingerprint, in hex.
    pub fn sha256(&self) -> String {
        hex::encode(aws_lc_rs::digest::digest(
            &aws_lc_rs::digest::SHA256,
            &self.der,
        ))
    }

    /// Its serial number in hex, with the digits that `openssl x509 -serial` shows.
    pub fn serial(&self) -> String {
        self.parsed()
            .map(|parsed| hex::encode(parsed.serial.to_bytes_be()))
            .unwrap_or_default()
    }

    /// The identifier of the key that signed it, in hex. It tells CAs of one name apart.
    pub fn authority_key_id(&self) -> Option<String> {
        let parsed = self.parsed().ok()?;
        Some(hex::encode(
            authority_identifier(&parsed)?.key_identifier.as_ref()?.0,
        ))
    }

    /// How many CAs may be below it, if it is a CA that limits them.
    pub fn path_length(&self) -> Option<u32> {
        self.parsed()
            .ok()?
            .basic_constraints()
            .ok()??
            .value
            .path_len_constraint
    }

    pub(crate) fn is_self_signed(&self) -> bool {
        self.parsed()
            .is_ok_and(|parsed| Issuer::of(&parsed).is(&parsed))
    }

    pub(crate) fn has_unnamed_curve(&self) -> bool {
        self.parsed().is_ok_and(|parsed| {
            let it = &parsed.public_key().algorithm;
            let is_name = it.parameters().is_some_and(|it| it.tag() == Tag::Oid);
            it.algorithm == OID_KEY_TYPE_EC_PUBLIC_KEY && !is_name
        })
    }

    /// Go cannot parse such a certificate, and some of its programs then drop all that came with it.
    pub fn has_negative_serial(&self) -> bool {
        let is_negative = |it: X509Certificate<'_>| it.raw_serial().first() >= Some(&0x80);
        self.parsed().is_ok_and(is_negative)
    }

    /// Whether it has `CA:TRUE`.
    pub fn is_authority(&self) -> bool {
        self.parsed().is_ok_and(|parsed| parsed.is_ca())
    }

    /// Its distinguished name, for people to read.
    pub fn subject(&self) -> String {
        self.parsed()
            .map(|parsed| parsed.subject().to_string())
            .unwrap_or_default()
    }

    /// The DNS names, IP addresses and URIs among its subject alternative names.
    pub fn names(&self) -> Vec<Address> {
        let Ok(parsed) = self.parsed() else {
            return Vec::new();
        };
        let extension = parsed.subject_alternative_name().ok().flatten();
        extension
            .iter()
            .flat_map(|it| &it.value.general_names)
            .filter_map(address)
            .collect()
    }

    /// The key that it certifies.
    pub fn public_key(&self) -> &PublicKey {
        &self.public_key
    }

    /// When it becomes valid.
    pub fn not_before(&self) -> Timestamp {
        self.not_before
    }

    /// When it expires. [`Timestamp::MAX`] if it never does.
    pub fn not_after(&self) -> Timestamp {
        self.not_after
    }

    pub(crate) fn parsed(&self) -> Result<X509Certificate<'_>, Error> {
        parse(&self.der)
    }
}

/// `None` for any other kind of name, such as an e-mail address.
pub(crate) fn address(name: &GeneralName<'_>) -> Option<Address> {
    match *name {
        GeneralName::DNSName(name) => Some(Address::Dns(name.to_owned())),
        GeneralName::URI(uri) => Some(Address::Uri(uri.to_owned())),
        GeneralName::IPAddress(bytes) => {
            let v4 = <[u8; 4]>::try_from(bytes).map(Into::into);
            v4.or(<[u8; 16]>::try_from(bytes).map(Into::into))
                .ok()
                .map(Address::Ip)
        }
        _ => None,
    }
}

fn parse(der: &[u8]) -> Result<X509Certificate<'_>, Error> {
    X509Certificate::from_der(der)
        .map(|(_, certificate)| certificate)
        .map_err(|_| Error::Certificate)
}

pub(crate) fn key_identifier<'a>(certificate: &'a X509Certificate<'_>) -> Option<&'a [u8]> {
    certificate
        .iter_extensions()
        .find_map(|extension| match extension.parsed_extension() {
            ParsedExtension::SubjectKeyIdentifier(identifier) => Some(identifier.0),
            _ => None,
        })
}

pub(crate) fn authority_identifier<'a>(
    certificate: &'a X509Certificate<'_>,
) -> Option<&'a AuthorityKeyIdentifier<'a>> {
    certificate
        .iter_extensions()
        .find_map(|extension| match extension.parsed_extension() {
            ParsedExtension::AuthorityKeyIdentifier(identifier) => Some(identifier),
            _ => None,
        })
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
