//! The bus's keys and certificates, and which of them each binary gets.

use std::{collections::BTreeMap, time::Duration};

use aws_lc_rs::digest::{Context, SHA256};
use jiff::Timestamp;
use keyrail_bus::{Identity, credentials, seal};
use keyrail_pki::{
    Authority, Error, KeyType, Usage,
    rollover::{Generations, Window},
};
use keyrail_volume::address::Address;
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};

use super::nats_config;

/// The content of a Secret.
pub type Files = BTreeMap<&'static str, String>;

/// A short digest that changes whenever `files` do.
pub fn revision(files: &Files) -> String {
    let mut digest = Context::new(&SHA256);
    files
        .values()
        .for_each(|text| digest.update(text.as_bytes()));
    hex::encode(&digest.finish().as_ref()[..8])
}

#[derive(Default, Serialize, Deserialize)]
pub struct Keyring(Generations<BusKeys>);

/// Certificates are PEM, each followed by its key unless it is only there to be trusted.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct BusKeys {
    client_ca: String,
    client_ca_key: String,
    /// Routes have a CA of their own: with the clients', any client could join as a server.
    route_ca: String,
    route: String,
    server: String,
    clients: BTreeMap<String, String>,
    sealing_public: String,
    sealing_private: String,
    keytab_maker: Option<KeytabMaker>,
}

/// The keytab-maker's own sealing key, and the shared secret (`pass`) by which it authenticates the
/// issuer.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct KeytabMaker {
    sealing_public: String,
    sealing_private: String,
    pass: String,
}

impl KeytabMaker {
    fn mint() -> Self {
        let ((sealing_public, sealing_private), (_, random)) =
            (seal::generate_key(), seal::generate_key());
        Self {
            sealing_public,
            sealing_private,
            pass: format!("{}\n", crate::digest::digest([random])),
        }
    }
}

impl Keyring {
    pub fn refresh(
        &mut self,
        namespace: &str,
        lifetime: Duration,
        now: Timestamp,
    ) -> Result<(), Error> {
        self.0
            .roll(lifetime, now, |window| BusKeys::mint(namespace, window))?;
        // A new release may bring a new binary, which cannot wait for the next generation.
        self.0
            .trusted_mut()
            .try_for_each(|generation| generation.material.add_missing_clients(&generation.window))
    }

    pub fn client_files(&self, identity: Identity, now: Timestamp) -> Files {
        let mut files = Files::from([
            (
                credentials::TRUST,
                self.of_all(|material| &material.client_ca),
            ),
            (
                credentials::IDENTITY,
                self.in_use(now, |material| material.clients.get(identity.name())),
            ),
        ]);
        files.extend(match identity {
            Identity::CsiNode | Identity::TrustDistributor | Identity::WorkloadApi => Some((
                credentials::ISSUER_KEY,
                self.in_use(now, |material| Some(&material.sealing_public)),
            )),
            // Both are trusted with every Secret, so a key of its own would protect neither
            // from the other.
            Identity::Issuer | Identity::StoreSync => Some((
                credentials::SEALING_KEYS,
                self.of_all(|material| &material.sealing_private),
            )),
            _ => None,
        });
        files.extend(self.keytab_files(identity, now));
        files
    }

    fn keytab_files(&self, identity: Identity, now: Timestamp) -> Files {
        type Part = fn(&KeytabMaker) -> &String;
        let in_use =
            |part: Part| self.in_use(now, |material| material.keytab_maker.as_ref().map(part));
        let of_all = |part: Part| {
            self.0
                .trusted()
                .filter_map(|it| it.material.keytab_maker.as_ref())
                .map(|it| part(it).as_str())
                .collect()
        };
        match identity {
            Identity::Issuer => Files::from([
                (
                    credentials::KEYTAB_MAKER_KEY,
                    in_use(|it| &it.sealing_public),
                ),
                (credentials::PASS, in_use(|it| &it.pass)),
            ]),
            Identity::KeytabMaker => Files::from([
                (credentials::SEALING_KEYS, of_all(|it| &it.sealing_private)),
                (credentials::PASSES, of_all(|it| &it.pass)),
            ]),
            _ => Files::new(),
        }
    }

    pub fn server_files(&self, now: Timestamp) -> Files {
        Files::from([
            (nats_config::FILE, nats_config::render()),
            (
                nats_config::CLIENT_TRUST,
                self.of_all(|material| &material.client_ca),
            ),
            (
                nats_config::ROUTE_TRUST,
                self.of_all(|material| &material.route_ca),
            ),
            (
                nats_config::SERVER_IDENTITY,
                self.in_use(now, |material| Some(&material.server)),
            ),
            (
                nats_config::ROUTE_IDENTITY,
                self.in_use(now, |material| Some(&material.route)),
            ),
        ])
    }

    fn of_all(&self, part: impl Fn(&BusKeys) -> &String) -> String {
        self.0
            .trusted()
            .map(|generation| part(&generation.material).as_str())
            .collect()
    }

    fn in_use(&self, now: Timestamp, part: impl Fn(&BusKeys) -> Option<&String>) -> String {
        self.0
            .in_use(now)
            .and_then(|generation| part(&generation.material))
            .cloned()
            .unwrap_or_default()
    }
}

impl BusKeys {
    fn mint(namespace: &str, window: &Window) -> Result<Self, Error> {
        let authority =
            |name| Authority::generate(name, KeyType::P256, window.born, window.expires);
        let (client_ca, route_ca) = (
            authority("Keyrail bus clients")?,
            authority("Keyrail bus routes")?,
        );
        let server_names =
            [format!("nats.{namespace}.svc"), "localhost".to_owned()].map(Address::Dns);
        let route_names = [Address::Dns(format!("*.nats-routes.{namespace}.svc"))];
        let (sealing_public, sealing_private) = seal::generate_key();
        Ok(Self {
            client_ca: client_ca.certificate().to_pem(),
            client_ca_key: client_ca.key().to_pem().expose_secret().to_owned(),
            route_ca: route_ca.certificate().to_pem(),
            route: route_ca.new_identity("nats route", &route_names, Usage::Both, window)?,
            server: client_ca.new_identity("nats", &server_names, Usage::Server, window)?,
            clients: BTreeMap::new(),
            sealing_public,
            sealing_private,
            keytab_maker: None,
        })
    }

    fn add_missing_clients(&mut self, window: &Window) -> Result<(), Error> {
        self.keytab_maker.get_or_insert_with(KeytabMaker::mint);
        for identity in Identity::ALL {
            if !self.clients.contains_key(identity.name()) {
                let authority =
                    Authority::from_pem(self.client_ca.as_bytes(), self.client_ca_key.as_bytes())?;
                let pem = authority.new_identity(
                    identity.name(),
                    &[Address::Dns(identity.user())],
                    Usage::Client,
                    window,
                )?;
                self.clients.insert(identity.name().to_owned(), pem);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIFETIME: Duration = Duration::from_secs(60);

    fn files_at(keyring: &mut Keyring, second: i64) -> [Files; 3] {
        let now = Timestamp::from_second(second).unwrap();
        *keyring = serde_json::from_str(&serde_json::to_string(keyring).unwrap()).unwrap();
        keyring.refresh("ns", LIFETIME, now).unwrap();
        [
            keyring.client_files(Identity::CsiNode, now),
            keyring.client_files(Identity::Issuer, now),
            keyring.server_files(now),
        ]
    }

    #[test]
    fn a_node_gets_one_private_key_and_it_is_its_own() {
        let [node, ..] = files_at(&mut Keyring::default(), 0);
        assert_eq!(
            node.keys().copied().collect::<Vec<_>>(),
            ["ca.crt", "identity.pem", "issuer.pub"]
        );
        assert_eq!(
            node.values()
                .map(|text| text.matches("BEGIN PRIVATE KEY").count())
                .sum::<usize>(),
            1
        );
    }

    #[test]
    fn the_keytab_maker_knows_the_issuers_next_pass_and_key_and_cannot_open_what_nodes_ask() {
        let mut keyring = Keyring::default();
        let [_, first_issuer, _] = files_at(&mut keyring, 0);
        files_at(&mut keyring, 30);
        let maker =
            keyring.client_files(Identity::KeytabMaker, Timestamp::from_second(30).unwrap());
        let [node, next_issuer, _] = files_at(&mut keyring, 45);
        assert_ne!(
            first_issuer[credentials::PASS],
            next_issuer[credentials::PASS]
        );
        for issuer in [first_issuer, next_issuer] {
            assert!(maker[credentials::PASSES].contains(&issuer[credentials::PASS]));
            assert!(
                maker[credentials::SEALING_KEYS].contains(&issuer[credentials::KEYTAB_MAKER_KEY])
            );
        }
        assert!(!maker[credentials::SEALING_KEYS].contains(&node[credentials::ISSUER_KEY]));
    }

    #[test]
    fn nothing_changes_between_the_steps_of_a_rotation() {
        let mut keyring = Keyring::default();
        assert_eq!(files_at(&mut keyring, 0), files_at(&mut keyring, 29));
    }

    #[test]
    fn the_issuer_can_open_with_a_key_before_nodes_seal_to_it() {
        let mut keyring = Keyring::default();
        let [first_node, ..] = files_at(&mut keyring, 0);
        let [node_before, issuer_before, _] = files_at(&mut keyring, 30);
        let [node_after, ..] = files_at(&mut keyring, 45);
        assert_eq!(node_before["issuer.pub"], first_node["issuer.pub"]);
        assert_ne!(node_after["issuer.pub"], first_node["issuer.pub"]);
        assert!(issuer_before["sealing.keys"].contains(&node_after["issuer.pub"]));
    }
}
