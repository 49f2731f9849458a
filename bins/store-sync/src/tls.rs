//! The two keys of a `kubernetes.io/tls` Secret, each from a file that may hold both.

use keyrail_pki::{Certificate, PrivateKey, bundle, chain};
use pem::{EncodeConfig, LineEnding, Pem};
use secrecy::ExposeSecret;
use yasna::{ASN1Result, Tag, models::ObjectIdentifier};

const RSA: &[u64] = &[1, 2, 840, 113_549, 1, 1, 1];
const EC: &[u64] = &[1, 2, 840, 10_045, 2, 1];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadTls {
    #[error(
        "is binary, such as PKCS#12 or DER: have the provider deliver PEM, or sync it with the type Opaque"
    )]
    Binary,
    #[error("holds no PEM certificate: point tls.crt at one that does")]
    NoCertificate,
    #[error(
        "holds no unencrypted RSA, ECDSA or Ed25519 key in PEM form: point tls.key at one that does"
    )]
    NoKey,
}

pub fn certificates(file: &[u8]) -> Result<Vec<u8>, BadTls> {
    let blocks = pem::parse_many(file).unwrap_or_default();
    let blocks = blocks.iter().filter(|block| block.tag() == "CERTIFICATE");
    let read = |block: &Pem| Certificate::from_der(block.contents().to_vec());
    let chain: Vec<_> = match blocks.clone().map(read).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) => bundle(chain::in_order(&certificates)).into(),
        // The program may understand a certificate that we do not.
        Err(_) => blocks.flat_map(encode).collect(),
    };
    if chain.is_empty() {
        Err(fault(file, BadTls::NoCertificate))
    } else {
        Ok(chain)
    }
}

/// RSA as PKCS#1 and EC as SEC 1, which is what the Secrets Store CSI Driver gives. Ed25519 has
/// only PKCS#8.
pub fn key(file: &[u8]) -> Result<Vec<u8>, BadTls> {
    let key = PrivateKey::from_pem(file).map_err(|_| fault(file, BadTls::NoKey))?;
    let pkcs8 = pem::parse(key.to_pem().expose_secret()).map_err(|_| BadTls::NoKey)?;
    Ok(encode(
        &unwrapped(pkcs8.contents()).ok().flatten().unwrap_or(pkcs8),
    ))
}

fn unwrapped(pkcs8: &[u8]) -> ASN1Result<Option<Pem>> {
    let ((algorithm, curve), bare): ((ObjectIdentifier, _), _) = yasna::parse_der(pkcs8, |der| {
        der.read_sequence(|der| {
            der.next().read_u8()?;
            let algorithm = der
                .next()
                .read_sequence(|der| Ok((der.next().read_oid()?, der.next().read_der()?)))?;
            let bare = der.next().read_bytes()?;
            der.read_optional(|attributes| attributes.read_der())?;
            Ok((algorithm, bare))
        })
    })?;
    Ok(match algorithm.components().as_slice() {
        RSA => Some(Pem::new("RSA PRIVATE KEY", bare)),
        EC => Some(Pem::new("EC PRIVATE KEY", with_curve(&bare, &curve)?)),
        _ => None,
    })
}

/// Inside PKCS#8, an EC key need not name its curve. On its own it must.
fn with_curve(sec1: &[u8], curve: &[u8]) -> ASN1Result<Vec<u8>> {
    let mut fields = yasna::parse_der(sec1, |der| {
        der.collect_sequence_of(|field| field.read_der())
    })?;
    let named =
        yasna::construct_der(|der| der.write_tagged(Tag::context(0), |der| der.write_der(curve)));
    if !fields.contains(&named) {
        fields.insert(fields.len().min(2), named);
    }
    Ok(yasna::construct_der(|der| {
        der.write_sequence(|der| fields.iter().for_each(|it| der.next().write_der(it)))
    }))
}

fn encode(block: &Pem) -> Vec<u8> {
    pem::encode_config(block, EncodeConfig::new().set_line_ending(LineEnding::LF)).into_bytes()
}

fn fault(file: &[u8], if_text: BadTls) -> BadTls {
    if str::from_utf8(file).is_ok() {
        if_text
    } else {
        BadTls::Binary
    }
}
