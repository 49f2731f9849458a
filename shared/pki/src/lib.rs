//! Keys, certificate authorities and leaf certificates.

mod authority;
mod certificate;
mod constraints;
pub mod files;
mod key;
mod leaf;
mod pkcs12;
pub mod rollover;
pub mod stored;

pub use authority::Authority;
pub use certificate::{Certificate, bundle};
pub use key::{KeyType, PrivateKey, PublicKey};
pub use leaf::{Leaf, Usage};

/// Certificates start this much in the past, for peers whose clocks are behind.
pub const CLOCK_SKEW: jiff::SignedDuration = jiff::SignedDuration::from_mins(5);

/// No message repeats its input, which may be a private key.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it holds no PEM certificate that can be read")]
    Certificate,
    #[error("it holds no unencrypted RSA, ECDSA or Ed25519 private key in PEM form")]
    PrivateKey,
    #[error("the public key is not RSA of 2048, 3072 or 4096 bits, or ECDSA P-256 or P-384")]
    PublicKey,
    #[error("the private key does not belong to the certificate")]
    KeyMismatch,
    #[error("the certificate is marked as not being a CA")]
    NotAnAuthority,
    #[error("the name {0:?} is not ASCII")]
    NotAscii(String),
    #[error("the validity does not fit in a certificate")]
    Validity,
    #[error("the cryptography library failed: {0}")]
    Crypto(String),
}

impl From<rcgen::Error> for Error {
    fn from(error: rcgen::Error) -> Self {
        Self::Crypto(error.to_string())
    }
}

/// The PEM blocks whose label ends in `label`, whatever text surrounds them. A damaged block hides all.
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
