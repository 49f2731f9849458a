//! Mints and rotates the bus's credentials.
//!
//! Everything lives in the Secret `bus-authority`. Each binary's Secret is a pure function of that
//! one and the time, so a Secret that was lost or edited is simply written again.

mod delivery;
mod keyring;
mod nats_config;

use std::time::Duration;

use k8s_openapi::{ByteString, api::core::v1::Secret};
use keyrail_bus::Identity;
use keyrail_kube::{CallError, Key, Mirror, save};
use keyrail_runtime::{Check, clock};
use keyring::{Files, Keyring};
use kube::{Api, Client, ResourceExt, runtime::watcher};
use tokio::{sync::watch, time::timeout};

const PREFIX: &str = "bus-";
const AUTHORITY: &str = "authority";
const NATS: &str = "nats";
const KEYRING: &str = "generations.json";
const RETRY_AFTER: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub async fn reconcile(client: &Client, namespace: &str, lifetime: Duration) {
    let api = Api::<Secret>::namespaced(client.clone(), namespace);
    let ours = |secret: Secret| secret.name_any().starts_with(PREFIX).then_some(secret);
    let secrets = Secrets {
        mirror: Mirror::start("bus Secrets", api.clone(), watcher::Config::default(), ours),
        api,
        namespace,
    };
    let (revisions, watched_revisions) = watch::channel(delivery::Revisions::new());
    let minting = async {
        let (current, mut changes) = (Check::detached("bus credentials"), secrets.mirror.changes());
        secrets.mirror.until_loaded().await;
        loop {
            let outcome = secrets.update(lifetime).await;
            // A rotation's steps are a quarter of a lifetime apart, so each may be a little late.
            let pause = match outcome {
                Ok(_) => (lifetime / 240).clamp(RETRY_AFTER, LONGEST_PAUSE),
                Err(_) => RETRY_AFTER,
            };
            match outcome {
                Ok(written) => {
                    revisions.send_if_modified(|known| {
                        std::mem::replace(known, written.clone()) != written
                    });
                    current.pass();
                }
                // Our own last write has not come back through the watch yet.
                Err(error) if error.downcast_ref().is_some_and(CallError::is_conflict) => {}
                Err(error) => current.pend(format_args!("{error:#}")),
            }
            let _ = timeout(pause, changes.any()).await;
        }
    };
    tokio::join!(
        minting,
        delivery::deliver(client, namespace, watched_revisions)
    );
}

struct Secrets<'a> {
    api: Api<Secret>,
    mirror: Mirror<Secret>,
    namespace: &'a str,
}

impl Secrets<'_> {
    async fn update(&self, lifetime: Duration) -> anyhow::Result<delivery::Revisions> {
        let now = clock::now();
        let authority = self.get(AUTHORITY);
        // Nothing outside depends on these keys, so damaged ones are replaced.
        let stored = authority
            .data
            .as_ref()
            .and_then(|data| serde_json::from_slice(&data.get(KEYRING)?.0).ok());
        let mut keyring: Keyring = stored.unwrap_or_default();
        keyring.refresh(self.namespace, lifetime, now)?;
        self.put(
            authority,
            &Files::from([(KEYRING, serde_json::to_string(&keyring)?)]),
        )
        .await?;

        let clients =
            Identity::ALL.map(|identity| (identity.name(), keyring.client_files(identity, now)));
        let mut revisions = delivery::Revisions::new();
        for (owner, files) in clients
            .into_iter()
            .chain([(NATS, keyring.server_files(now))])
        {
            self.put(self.get(owner), &files).await?;
            revisions.insert(owner, keyring::revision(&files));
        }
        Ok(revisions)
    }

    fn get(&self, owner: &str) -> Secret {
        let name = format!("{PREFIX}{owner}");
        let mut secret = self
            .mirror
            .get(&Key::new(self.namespace, &name))
            .as_deref()
            .cloned()
            .unwrap_or_default();
        secret.metadata.name = Some(name);
        secret
    }

    async fn put(&self, mut secret: Secret, files: &Files) -> Result<(), CallError> {
        let data = Some(
            files
                .iter()
                .map(|(name, text)| ((*name).to_owned(), ByteString(text.clone().into())))
                .collect(),
        );
        if secret.data != data {
            secret.data = data;
            secret.labels_mut().insert(
                "app.kubernetes.io/managed-by".to_owned(),
                "keyrail".to_owned(),
            );
            save(&self.api, &secret).await?;
            tracing::info!(secret = secret.name_any(), "wrote bus credentials");
        }
        Ok(())
    }
}
