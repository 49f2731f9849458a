//! Reads a bundle of roots as people supply it, and loses none in silence.

use x509_parser::prelude::{FromDer, X509Certificate};
use yasna::{ASN1Result, BERReader, Tag, models::ObjectIdentifier};

use crate::{Certificate, Error};

const BEGIN: &str = "-----BEGIN ";
const END: &str = "-----END ";
/// serverAuth, clientAuth and anyExtendedKeyUsage.
const TLS_PURPOSES: [&[u64]; 3] = [
    &[1, 3, 6, 1, 5, 5, 7, 3, 1],
    &[1, 3, 6, 1, 5, 5, 7, 3, 2],
    &[2, 5, 29, 37, 0],
];

/// What a bundle holds.
#[derive(Debug, Default)]
pub struct Roots {
    /// The certificates to trust, in their order.
    pub trusted: Vec<Certificate>,
    /// What else it holds that may have been meant as a root.
    pub left_out: Vec<LeftOut>,
}

/// A part of a bundle that is not trusted. Its message completes "left out: …".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LeftOut {
    /// A `TRUSTED CERTIFICATE` with this subject, whose settings forbid a use in TLS. A plain
    /// bundle cannot carry such settings.
    #[error("{0}, which is marked as not trusted for TLS")]
    Distrusted(String),
    /// A certificate that lacks its start or its end.
    #[error("a certificate that is cut off")]
    CutOff,
    /// A certificate with this subject, which Go cannot parse. Only [`Roots::for_go`] leaves it out.
    #[error("{0}, whose serial number is negative, which Go refuses")]
    NegativeSerial(String),
    /// A PKCS#7 block.
    #[error("a PKCS#7 block, which `openssl pkcs7 -print_certs` converts")]
    Pkcs7,
}

impl Roots {
    /// Reads PEM, or DER certificates one after another. Finding no certificate is an error, unless
    /// the bundle is blank.
    pub fn read(bundle: &[u8]) -> Result<Self, Error> {
        let mut roots = Self::default();
        match X509Certificate::from_der(bundle) {
            Ok(_) => roots.add_der(bundle)?,
            Err(_) => roots.add_pem(&String::from_utf8_lossy(bundle))?,
        }
        let is_distrusted = |it: &LeftOut| matches!(it, LeftOut::Distrusted(_));
        let has_any = !roots.trusted.is_empty() || roots.left_out.iter().any(is_distrusted);
        match has_any || bundle.trim_ascii().is_empty() {
            true => Ok(roots),
            false => Err(Error::Certificate),
        }
    }

    /// Without what would make Kubernetes or go-spiffe refuse the whole bundle.
    #[must_use]
    pub fn for_go(mut self) -> Self {
        let refused = self.trusted.extract_if(.., |it| it.has_negative_serial());
        let refused = refused.map(|it| LeftOut::NegativeSerial(it.subject()));
        self.left_out.extend(refused);
        self
    }

    fn add_pem(&mut self, text: &str) -> Result<(), Error> {
        let mut blocks = text.split(BEGIN);
        let preamble = blocks.next().unwrap_or_default();
        self.note_headless(preamble);
        for block in blocks {
            let (label, rest) = block.split_once("-----").unwrap_or((block, ""));
            let ending = rest.split_once(END);
            let (body, after) = ending.unwrap_or((rest, ""));
            if label.ends_with("CERTIFICATE") {
                // A certificate states its own length, so it can be whole without its END line.
                let body = body.split('-').next().unwrap_or(body).trim();
                let block = pem::parse(format!("{BEGIN}{label}-----\n{body}\n{END}{label}-----"));
                let added = block
                    .map_err(|_| Error::Certificate)
                    .and_then(|it| self.add_der(it.contents()));
                match added {
                    Err(_) if ending.is_none() => self.left_out.push(LeftOut::CutOff),
                    added => added?,
                }
            } else if ["PKCS7", "CMS"].contains(&label) {
                self.left_out.push(LeftOut::Pkcs7);
            } else if !label.contains(char::is_lowercase) && ending.is_none() {
                self.left_out.push(LeftOut::CutOff);
            }
            self.note_headless(after);
        }
        Ok(())
    }

    fn note_headless(&mut self, between_blocks: &str) {
        if between_blocks.contains(END) {
            self.left_out.push(LeftOut::CutOff);
        }
    }

    fn add_der(&mut self, mut der: &[u8]) -> Result<(), Error> {
        loop {
            let (rest, _) = X509Certificate::from_der(der).map_err(|_| Error::Certificate)?;
            let root = Certificate::from_der(der[..der.len() - rest.len()].to_vec())?;
            let settings = yasna::parse_der(rest, allows_tls);
            match settings {
                Ok(false) => self.left_out.push(LeftOut::Distrusted(root.subject())),
                _ => self.trusted.push(root),
            }
            if settings.is_ok() || rest.trim_ascii().is_empty() {
                return Ok(());
            }
            if X509Certificate::from_der(rest).is_err() {
                self.left_out.push(LeftOut::CutOff);
                return Ok(());
            }
            der = rest;
        }
    }
}

/// Reads OpenSSL's `X509_CERT_AUX`, which follows a trusted certificate.
fn allows_tls(der: BERReader<'_, '_>) -> ASN1Result<bool> {
    let purposes = |der: BERReader<'_, '_>| der.collect_sequence_of(|it| it.read_oid());
    let has_tls = |purposes: Vec<ObjectIdentifier>| {
        purposes
            .iter()
            .any(|it| TLS_PURPOSES.contains(&it.components().as_slice()))
    };
    der.read_sequence(|der| {
        let only_for = der.read_optional(purposes)?;
        let never_for =
            der.read_optional(|der| der.read_tagged_implicit(Tag::context(0), purposes))?;
        while der.read_optional(|other| other.read_der())?.is_some() {}
        Ok(only_for.is_none_or(has_tls) && !never_for.is_some_and(has_tls))
    })
}
