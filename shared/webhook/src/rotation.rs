//! What the Secret holds, and the rules by which it changes.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use keyrail_pki::{Authority, Certificate, Error, KeyType, Usage, rollover::Generations};
use keyrail_volume::address::Address;
use serde::{Deserialize, Serialize};

const GENERATIONS: &str = "generations.json";
/// The certificate to serve, and its key.
pub const IDENTITY: &str = "identity.pem";
const ITS_CA: &str = "ca.crt";

/// A CA signs one certificate, and its key is then forgotten.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct ServingKeys {
    ca: String,
    identity: String,
}

#[derive(Default)]
pub struct Stored {
    generations: Generations<ServingKeys>,
    served: ServingKeys,
}

pub fn entry<'a>(secret: &'a Secret, key: &str) -> &'a [u8] {
    secret
        .data
        .as_ref()
        .and_then(|data| data.get(key))
        .map_or(&[], |value| &value.0)
}

impl Stored {
    /// Nothing outside depends on these keys, so what is damaged counts as absent.
    pub fn read(secret: &Secret) -> Self {
        let text = |key| String::from_utf8_lossy(entry(secret, key)).into_owned();
        Self {
            generations: serde_json::from_slice(entry(secret, GENERATIONS)).unwrap_or_default(),
            served: ServingKeys {
                ca: text(ITS_CA),
                identity: text(IDENTITY),
            },
        }
    }

    pub fn write(&self, secret: &mut Secret) {
        let generations = serde_json::to_string(&self.generations).unwrap_or_default();
        let entries = [
            (GENERATIONS, &generations),
            (IDENTITY, &self.served.identity),
            (ITS_CA, &self.served.ca),
        ];
        secret.data = Some(
            entries
                .map(|(key, text)| (key.to_owned(), ByteString(text.clone().into())))
                .into(),
        );
    }

    /// Adds a successor if one is due, and says whether it did.
    pub fn roll(&mut self, host: &str, lifetime: Duration, now: Timestamp) -> Result<bool, Error> {
        let mut has_minted = false;
        self.generations.roll(lifetime, now, |window| {
            has_minted = true;
            let ca = Authority::generate(
                "Keyrail webhook",
                KeyType::P256,
                window.born,
                window.expires,
            )?;
            let identity = ca.new_identity(
                "webhook",
                &[Address::Dns(host.to_owned())],
                Usage::Server,
                window,
            )?;
            Ok::<_, Error>(ServingKeys {
                ca: ca.certificate().to_pem(),
                identity,
            })
        })?;
        Ok(has_minted)
    }

    /// The CA of what is served, and of all that may be served next.
    pub fn bundle(&self) -> String {
        let mut cas: Vec<&str> = self
            .generations
            .trusted()
            .map(|generation| generation.material.ca.as_str())
            .collect();
        if !cas.contains(&self.served.ca.as_str())
            && Certificate::from_pem(self.served.ca.as_bytes()).is_ok()
        {
            cas.insert(0, &self.served.ca);
        }
        cas.concat()
    }

    /// Starts serving the generation that is due, and says whether it did. Call it only while the
    /// bundle is trusted.
    pub fn switch(&mut self, has_trust_spread: bool, now: Timestamp) -> bool {
        let works = Certificate::from_pem(self.served.identity.as_bytes())
            .is_ok_and(|served| now < served.not_after());
        let due = self
            .generations
            .in_use(now)
            .map(|generation| &generation.material);
        let next = due.filter(|due| **due != self.served && (has_trust_spread || !works));
        next.map(|next| self.served = next.clone()).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIFETIME: Duration = Duration::from_secs(60);

    #[test]
    fn what_is_served_stays_in_the_bundle_however_late_the_switch_comes() {
        for switches_every in [1, 7, 50] {
            let (mut secret, start, mut certificates) =
                (Secret::default(), Timestamp::now(), Vec::new());
            for second in 0..300 {
                let (mut stored, now) =
                    (Stored::read(&secret), start + Duration::from_secs(second));
                stored.roll("a.b.svc", LIFETIME, now).unwrap();
                let (trusted, before) = (stored.bundle(), stored.served.ca.clone());
                if stored.switch(second % switches_every == 0, now) {
                    certificates.push(stored.served.identity.clone());
                }
                assert!(trusted.contains(&before) && trusted.contains(&stored.served.ca));
                assert!(
                    now < Certificate::from_pem(stored.served.identity.as_bytes())
                        .unwrap()
                        .not_after()
                );
                stored.write(&mut secret);
            }
            assert!(certificates.len() >= 5);
        }
    }

    #[test]
    fn a_damaged_secret_is_started_afresh() {
        let damage =
            [GENERATIONS, IDENTITY, ITS_CA].map(|key| (key.to_owned(), ByteString(b"\xff".into())));
        let mut stored = Stored::read(&Secret {
            data: Some(damage.into()),
            ..Secret::default()
        });
        assert!(stored.roll("a.b.svc", LIFETIME, Timestamp::now()).unwrap());
        assert!(
            stored.bundle().starts_with("-----BEGIN") && stored.switch(false, Timestamp::now())
        );
    }
}
