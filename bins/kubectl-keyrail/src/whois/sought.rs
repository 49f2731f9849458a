//! The certificate to look for, as people and programs name one.

use std::{fmt, fs::File, io::Read, path::Path};

use anyhow::{Context, Result, ensure};
use keyrail_pki::{Certificate, chain};
use serde_json::Value;

const LARGEST_FILE: u64 = 1 << 20;

/// A serial number or a SHA-256 fingerprint, in lower-case hex.
#[derive(Debug, PartialEq)]
pub struct Sought(String);

impl Sought {
    pub fn from_argument(argument: &str) -> Result<Self> {
        if argument == "-" {
            return Self::read(std::io::stdin()).context("cannot read standard input");
        }
        match Self::typed(argument) {
            Some(typed) if !Path::new(argument).is_file() => Ok(typed),
            _ => File::open(argument)
                .map_err(Into::into)
                .and_then(Self::read)
                .with_context(|| {
                    format!("{argument:?} is no serial number in hex, and no certificate's file")
                }),
        }
    }

    /// As OpenSSL, keytool, Vault and browsers print it.
    fn typed(text: &str) -> Option<Self> {
        let text = text.to_ascii_lowercase();
        let labels = ["serial number", "serial", "sha256 fingerprint", "sha256"];
        let text = text.trim();
        let text = labels
            .iter()
            .find_map(|it| text.strip_prefix(it))
            .unwrap_or(text);
        let is_separator = |it: char| it.is_whitespace() || ":-=".contains(it);
        let hex = text.replace(is_separator, "");
        let hex = hex.strip_prefix("0x").unwrap_or(&hex);
        let is_hex = (1..=128).contains(&hex.len()) && hex.chars().all(|it| it.is_ascii_hexdigit());
        is_hex.then(|| Self(hex.to_owned()))
    }

    /// By its fingerprint, since two CAs may use one serial. Of a chain, the leaf is meant.
    fn read(source: impl Read) -> Result<Self> {
        let mut bytes = Vec::new();
        source.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
        ensure!(
            bytes.len() as u64 <= LARGEST_FILE,
            "it is larger than 1 MiB"
        );
        let all = Certificate::all_from_pem(&bytes)
            .or_else(|_| Certificate::from_der(bytes).map(|it| vec![it]));
        let leaf = all.ok().and_then(|all| chain::leaf(&all).cloned());
        let leaf = leaf.context("it holds no certificate in PEM or DER. From PKCS#12, pipe `openssl pkcs12 -nokeys` to `whois -`")?;
        Ok(Self(leaf.sha256()))
    }

    pub fn hex(&self) -> &str {
        &self.0
    }

    /// Whether it is this serial or fingerprint. Leading zeros do not count.
    pub fn is(&self, hex: &str) -> bool {
        hex.trim_start_matches('0') == self.0.trim_start_matches('0')
    }

    /// The line as an audit record, if it is one of this certificate.
    pub fn record_in(&self, line: &str) -> Option<Value> {
        let digits = self.0.trim_start_matches('0');
        let record: Value =
            serde_json::from_str(Some(line).filter(|it| it.contains(digits))?).ok()?;
        let is_it = |field| {
            record["certificate"][field]
                .as_str()
                .is_some_and(|it| self.is(it))
        };
        (record["audit"].is_string() && (is_it("serial") || is_it("sha256"))).then_some(record)
    }
}

impl fmt::Display for Sought {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use keyrail_pki::{Authority, KeyType};

    use super::*;
    use crate::fixtures::{NOW, at};

    #[test]
    fn a_serial_is_the_same_however_it_was_printed() {
        for text in [
            "0a1bff",
            " 0A1BFF\r\n",
            "serial=0A1BFF",
            "Serial Number:\n    0a:1b:ff",
            "0a-1b-ff",
            "0A 1B FF",
            "0x0a1bff",
            "sha256 Fingerprint=0A:1B:FF",
        ] {
            assert_eq!(Sought::typed(text).unwrap().hex(), "0a1bff", "{text}");
        }
        for text in ["", "serial=", "tls.crt", "../0a", "0a/1b"] {
            assert_eq!(Sought::typed(text), None, "{text}");
        }
    }

    #[test]
    fn a_file_is_pem_with_any_text_around_it_or_der() {
        let ca = Authority::generate("ca", KeyType::P256, NOW, at(60)).unwrap();
        let (certificate, pem) = (ca.certificate(), ca.certificate().to_pem());
        for bytes in [
            pem.clone().into_bytes(),
            format!("\u{feff}CONNECTED\n{pem}---\n")
                .replace('\n', "\r\n")
                .into_bytes(),
            certificate.der().to_vec(),
        ] {
            assert_eq!(
                Sought::read(&bytes[..]).unwrap().hex(),
                certificate.sha256()
            );
        }
        assert!(Sought::read(&b""[..]).is_err());
    }

    #[test]
    fn only_a_record_of_that_certificate_counts() {
        let sought = Sought::typed("a1b").unwrap();
        for (line, is_record) in [
            (
                r#"{"audit":"keyrail.dev/v1","certificate":{"serial":"0a1b"}}"#,
                true,
            ),
            (
                r#"{"audit":"keyrail.dev/v1","certificate":{"serial":"0a1b2c"}}"#,
                false,
            ),
            (r#"{"audit":"keyrail.dev/v1","volume":"a1b"}"#, false),
            ("INFO got an intermediate serial=a1b", false),
        ] {
            assert_eq!(sought.record_in(line).is_some(), is_record, "{line}");
        }
    }
}
