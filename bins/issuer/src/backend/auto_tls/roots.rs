//! One object of `additionalTrustRoots`.

use keyrail_pki::Certificate;

use crate::watches::Contents;

pub struct Roots {
    /// In the order of their keys. An error names the key that cannot be read.
    pub certificates: Result<Vec<Certificate>, String>,
    pub skipped: Vec<String>,
}

impl Roots {
    pub fn read(Contents { data, .. }: Contents) -> Self {
        let (mut certificates, mut skipped) = (Vec::new(), Vec::new());
        for (key, value) in data {
            let found = match key
                .rsplit('.')
                .next()
                .unwrap_or_default()
                .to_ascii_lowercase()
                .as_str()
            {
                // Windows saves DER as `.crt` too.
                "crt" | "der" => Certificate::all_from_pem(&value)
                    .or_else(|_| Certificate::from_der(value).map(|one| vec![one])),
                _ => {
                    skipped.push(key);
                    continue;
                }
            };
            let Ok(found) = found else {
                return Self {
                    certificates: Err(format!(
                        "its key {key} holds no certificate that can be read"
                    )),
                    skipped,
                };
            };
            certificates.extend(found);
        }
        Self {
            certificates: Ok(certificates),
            skipped,
        }
    }
}
