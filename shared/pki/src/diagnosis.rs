//! Says why bytes that should be a PEM certificate or key are not, and how to mend them.
//!
//! It only explains a failure. No message repeats the bytes, which may be a private key.

use base64::prelude::{BASE64_STANDARD, Engine};
use zeroize::Zeroizing;

use crate::{Certificate, Error, PrivateKey};

const DER_SEQUENCE: u8 = 0x30;
const JAVA_KEYSTORE: &[u8] = b"\xfe\xed\xfe\xed";
/// The encoded object identifiers that these containers have near their start.
const PKCS7_SIGNED_DATA: &[u8] = b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x07\x02";
const PKCS7_DATA: &[u8] = b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x07\x01";
const CONTAINER_HEADER: usize = 32;

/// The cause of `error`, which reading `bytes` gave, with the fix.
pub fn explain(bytes: &[u8], error: &Error) -> String {
    let cause = match error {
        Error::Certificate => encoding(bytes).or_else(|| not_a_certificate(bytes)),
        Error::PrivateKey => encoding(bytes).or_else(|| not_a_key(bytes)),
        _ => None,
    };
    cause.map_or_else(|| error.to_string(), str::to_owned)
}

fn encoding(bytes: &[u8]) -> Option<&'static str> {
    let has = |part: &str| count(bytes, part.as_bytes()) > 0;
    let header = &bytes[..bytes.len().min(CONTAINER_HEADER)];
    Some(if bytes.trim_ascii().is_empty() {
        "it is empty"
    } else if has("B\0E\0G\0I\0N\0") {
        "it is UTF-16 text: save it as UTF-8, as with `iconv -f UTF-16 -t UTF-8`"
    } else if has(r"-----\n") || has(r"-----\r") {
        r"it has the two characters `\n` where its lines should end: write real line breaks"
    } else if has("-----BEGIN PKCS7")
        || has("-----BEGIN CMS")
        || count(header, PKCS7_SIGNED_DATA) > 0
    {
        "it is PKCS#7: convert it with `openssl pkcs7 -print_certs`"
    } else if count(header, PKCS7_DATA) > 0 {
        "it is PKCS#12: take its certificate and key out with `openssl pkcs12 -nodes`"
    } else if bytes.starts_with(JAVA_KEYSTORE) {
        "it is a Java keystore: export its certificate and key as PEM"
    } else if count(bytes, b"-----BEGIN ") > count(bytes, b"-----END ") {
        "it is cut off, with no END line: store the whole file"
    } else if !has("-----BEGIN ") {
        return without_armour(bytes);
    } else if pem::parse_many(bytes).is_err() {
        "its PEM is damaged between the BEGIN and END lines: store the file again"
    } else {
        return None;
    })
}

fn without_armour(bytes: &[u8]) -> Option<&'static str> {
    let text = bytes
        .iter()
        .copied()
        .filter(|byte| !byte.is_ascii_whitespace());
    let decoded = BASE64_STANDARD
        .decode(Zeroizing::new(text.collect::<Vec<_>>()))
        .map(Zeroizing::new);
    Some(match decoded {
        Ok(decoded) if count(&decoded, b"-----BEGIN ") > 0 => {
            "it is in base64 twice: put the PEM in `stringData`, or encode it once for `data`"
        }
        Ok(decoded) if decoded.starts_with(&[DER_SEQUENCE]) => {
            "it is base64 with no BEGIN and END lines: add them"
        }
        _ if Certificate::from_der(bytes.to_vec()).is_ok() => {
            "it is a certificate in DER, and not PEM: convert it with `openssl x509 -inform DER`"
        }
        _ if PrivateKey::from_der(bytes).is_ok() => {
            "it is a key in DER, and not PEM: convert it with `openssl pkey -inform DER`"
        }
        _ => return None,
    })
}

fn not_a_certificate(bytes: &[u8]) -> Option<&'static str> {
    first_match(
        bytes,
        &[
            (
                "CERTIFICATE-----",
                "its certificate is damaged: store the file again",
            ),
            (
                "CERTIFICATE REQUEST-----",
                "it is a signing request: store the certificate that was signed for it",
            ),
            (
                "PRIVATE KEY-----",
                "it is a private key: store the certificate here, and the key beside it",
            ),
            (
                "PUBLIC KEY-----",
                "it is a bare public key: store the certificate",
            ),
        ],
    )
}

fn not_a_key(bytes: &[u8]) -> Option<&'static str> {
    first_match(
        bytes,
        &[
            (
                "ENCRYPTED",
                "it is encrypted: remove the passphrase with `openssl pkey`",
            ),
            (
                "OPENSSH PRIVATE KEY-----",
                "it is an OpenSSH key: convert it with `ssh-keygen -p -m PKCS8`",
            ),
            (
                "PRIVATE KEY-----",
                "its key is damaged, or is not RSA of 2048 to 8192 bits, ECDSA on P-256, P-384 or P-521, or Ed25519",
            ),
            (
                "PUBLIC KEY-----",
                "it is a public key: store the private one",
            ),
            (
                "CERTIFICATE-----",
                "it is a certificate: store the private key here, and the certificate beside it",
            ),
        ],
    )
}

fn first_match(bytes: &[u8], signs: &[(&str, &'static str)]) -> Option<&'static str> {
    let found = signs
        .iter()
        .find(|(sign, _)| count(bytes, sign.as_bytes()) > 0);
    found.map(|(_, cause)| *cause)
}

fn count(bytes: &[u8], part: &[u8]) -> usize {
    bytes
        .windows(part.len())
        .filter(|window| *window == part)
        .count()
}
