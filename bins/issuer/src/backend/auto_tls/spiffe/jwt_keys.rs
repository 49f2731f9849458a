//! The Secret that holds a class's JWT keys.
//!
//! It is apart from the CA's, which may be someone else's to write, or be shared by classes.

use jiff::Timestamp;
use keyrail_kube::Key;
use keyrail_pki::PrivateKey;
use keyrail_spiffe::{
    Jwk,
    jwt::SigningKey,
    schedule::{self, Plan, Turn},
};
use keyrail_volume::ObjectName;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};

use crate::{digest::digest, watches::ObjectData};

/// The Secret's one entry.
pub const ENTRY: &str = "keys.json";
const LONGEST_NAME: usize = 253;

/// Where the keys of `class` are. `namespace` is Keyrail's own.
pub fn secret(class: &ObjectName, namespace: &str) -> Key {
    let name = Some(format!("jwt-keys-{class}")).filter(|name| name.len() <= LONGEST_NAME);
    Key::new(
        namespace,
        name.unwrap_or_else(|| format!("jwt-keys.{}", digest([class.as_str()]))),
    )
}

/// Later releases may only add optional fields.
#[derive(Serialize, Deserialize)]
struct Stored {
    request: Option<String>,
    keys: Vec<StoredKey>,
}

#[derive(Serialize, Deserialize)]
struct StoredKey {
    #[serde(serialize_with = "expose")]
    key: SecretString,
    #[serde(flatten)]
    turn: Turn,
}

fn expose<S: serde::Serializer>(key: &SecretString, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(key.expose_secret())
}

#[derive(Default)]
pub struct JwtKeys {
    /// The last rotation on demand that was acted on.
    pub request: Option<String>,
    /// One for each key.
    pub turns: Vec<Turn>,
    keys: Vec<(SigningKey, SecretString)>,
    /// The Secret's resource version.
    pub version: u64,
}

impl JwtKeys {
    /// A damaged Secret has no keys, and so gets a new one. That costs only the tokens in use.
    pub fn read(secret: &ObjectData) -> Self {
        let parse = || {
            let stored: Stored = serde_json::from_slice(secret.data.get(ENTRY)?).ok()?;
            let turns = stored.keys.iter().map(|it| it.turn).collect();
            let parse_key = |StoredKey { key, .. }| {
                let private = PrivateKey::from_pem(key.expose_secret().as_bytes()).ok()?;
                Some((SigningKey::new(&private).ok()?, key))
            };
            Some(Self {
                version: secret.resource_version(),
                request: stored.request,
                turns,
                keys: stored
                    .keys
                    .into_iter()
                    .map(parse_key)
                    .collect::<Option<_>>()?,
            })
        };
        parse().unwrap_or_default()
    }

    /// The entry once `plan` has been carried out, with `successor` as its new key.
    pub fn rewritten(
        &self,
        plan: &Plan,
        successor: Option<&PrivateKey>,
        request: Option<&str>,
    ) -> serde_json::Result<Vec<u8>> {
        let old = self.keys.iter().map(|(_, pem)| Some(pem.clone()));
        let all = old.zip(plan.kept.iter().copied());
        let keys = all
            .chain([(successor.map(PrivateKey::to_pem), plan.successor)])
            .filter_map(|(key, turn)| {
                Some(StoredKey {
                    key: key?,
                    turn: turn?,
                })
            });
        serde_json::to_vec(&Stored {
            request: request.map(str::to_owned).or(self.request.clone()),
            keys: keys.collect(),
        })
    }

    pub fn signer(&self, now: Timestamp) -> Option<(&SigningKey, Turn)> {
        let position = schedule::signer(&self.turns, now)?;
        Some((&self.keys[position].0, self.turns[position]))
    }

    pub fn published(&self, now: Timestamp) -> impl Iterator<Item = &Jwk> {
        let all = self.keys.iter().zip(&self.turns);
        all.filter(move |(_, turn)| turn.is_published(now))
            .map(|((key, _), _)| key.public())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use keyrail_pki::KeyType;
    use keyrail_spiffe::schedule::Schedule;

    use super::*;

    fn read(entry: Vec<u8>) -> JwtKeys {
        JwtKeys::read(&ObjectData {
            data: [(ENTRY.to_owned(), entry)].into(),
            ..ObjectData::default()
        })
    }

    #[test]
    fn keys_keep_their_turns_through_rewrites() {
        let schedule = Schedule {
            key_lifetime: Duration::from_secs(80),
            token_lifetime: Duration::from_secs(20),
        };
        let (mut keys, mut made) = (read(b"damaged".into()), Vec::new());
        for (second, signer, published) in
            [(0, 0, 0..1), (40, 0, 0..2), (80, 1, 0..2), (120, 1, 1..3)]
        {
            let now = Timestamp::from_second(second).unwrap();
            let plan = schedule.plan(&keys.turns, None, now);
            let successor = plan
                .successor
                .map(|_| PrivateKey::generate(KeyType::P256).unwrap());
            made.extend(successor.iter().map(|key| key.public_key().fingerprint()));
            let request = (second == 0).then_some("first");
            keys = read(keys.rewritten(&plan, successor.as_ref(), request).unwrap());
            assert_eq!(keys.signer(now).unwrap().0.public().id(), made[signer]);
            assert_eq!(
                Vec::from_iter(keys.published(now).map(Jwk::id)),
                made[published]
            );
            assert_eq!(keys.request.as_deref(), Some("first"));
        }
    }

    #[test]
    fn every_class_has_a_valid_name_for_its_secret() {
        for length in [1, 244, 245, 253] {
            let class = "a".repeat(length).parse().unwrap();
            assert!(secret(&class, "ns").name.parse::<ObjectName>().is_ok());
        }
    }
}
