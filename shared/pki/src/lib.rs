//! Keys, certificate authorities and leaf certificates.

#![warn(missing_docs)]
// Callers pass the time in, so that tests can choose it. clippy.toml lists the clock reads.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod authority;
mod certificate;
pub mod chain;
mod constraints;
pub mod diagnosis;
pub mod files;
mod flaws;
mod key;
mod leaf;
mod pkcs12;
mod requested_key;
pub mod rollover;
pub mod roots;
mod signing_request;
pub mod stored;

pub use authority::Authority;
pub use certificate::{Certificate, bundle};
pub use flaws::Flaw;
pub use key::{KeyType, PrivateKey, PublicKey};
pub use leaf::{Leaf, Usage};
pub use pkcs12::truststore;
pub use requested_key::UnsupportedKey;
pub use signing_request::{BadRequest, SigningRequest};

/// Certificates start this much in the past, for peers whose clocks are behind.
pub const CLOCK_SKEW: jiff::SignedDuration = jiff::SignedDuration::from_mins(5);

/// Why a key or certificate cannot be read or made.
///
/// No message repeats its input, which may be a private key.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// A certificate is missing or damaged.
    #[error("it holds no PEM certificate that can be read")]
    Certificate,
    /// A private key is missing, damaged, encrypted or of an unsupported kind.
    #[error("it holds no unencrypted RSA, ECDSA or Ed25519 private key in PEM form")]
    PrivateKey,
    /// A public key is damaged, or is not of any [`KeyType`].
    #[error("the public key is not RSA of 2048, 3072 or 4096 bits, or ECDSA P-256 or P-384")]
    PublicKey,
    /// A private key is not the one that the certificate is for.
    #[error("the private key does not belong to the certificate")]
    KeyMismatch,
    /// A certificate's key has its curve's numbers where the name belongs. Go and Java refuse that.
    #[error(
        "the certificate spells out its curve instead of naming it, as LibreSSL does: convert the key with \
         `openssl ec -param_enc named_curve`, and issue the certificate again"
    )]
    UnnamedCurve,
    /// A certificate that is to sign has `CA:FALSE`.
    #[error("the certificate is marked as not being a CA")]
    NotAnAuthority,
    /// This name is not ASCII, so X.509 cannot hold it.
    #[error("the name {0:?} is not ASCII")]
    NotAscii(String),
    /// A time is outside the range that X.509 can hold.
    #[error("the validity does not fit in a certificate")]
    Validity,
    /// The cryptography library failed, with this message.
    #[error("the cryptography library failed: {0}")]
    Crypto(String),
}

impl From<rcgen::Error> for Error {
    fn from(error: rcgen::Error) -> Self {
        Self::Crypto(error.to_string())
    }
}

/// The PEM blocks whose label ends in `label`, whatever text surrounds them. `None` if any block is
/// damaged.
fn pem_blocks(text: &[u8], label: &str) -> Option<Vec<pem::Pem>> {
    Some(
        pem::parse_many(text)
            .ok()?
            .into_iter()
            .filter(|block| block.tag().ends_with(label))
            .collect(),
    )
}

fn first_pem_block(text: &[u8], label: &str) -> Option<Vec<u8>> {
    pem_blocks(text, label)?
        .into_iter()
        .next()
        .map(pem::Pem::into_contents)
}

fn x509_time(time: jiff::Timestamp) -> Result<time::OffsetDateTime, Error> {
    let time =
        time::OffsetDateTime::from_unix_timestamp(time.as_second()).map_err(|_| Error::Validity)?;
    if time.year() < 1950 {
        Err(Error::Validity)
    } else {
        Ok(time)
    }
}

/// A positive serial number of 126 random bits.
fn random_serial() -> Result<[u8; 16], Error> {
    let mut serial = [0; 16];
    aws_lc_rs::rand::fill(&mut serial).map_err(|_| Error::Crypto("no randomness".into()))?;
    serial[0] = serial[0] & 0x7f | 0x40;
    Ok(serial)
}
