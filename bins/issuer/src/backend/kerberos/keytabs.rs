//! Gets principals' keys from the keytab-maker, for all kerberosKeytab classes.

use std::{sync::Arc, time::Duration};

use keyrail_bus::{AskError, Bus};
use keyrail_kerberos::{Keytab, Principal};
use keyrail_kube::Key;
use keyrail_messages::keytabs::{Access, Account, Database, MakeKeytab};
use keyrail_pki::roots::Roots;
use keyrail_volume::{Notice, Reason};
use kube::Client;

use super::{
    owners::Owners,
    passwords,
    settings::{Admin, Settings},
};
use crate::watches::{ObjectData, ObjectRef, Watcher, Watches};

/// Shorter than the node's own timeout, so that the node learns which server did not answer.
const MAKER_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Keytabs {
    client: Client,
    bus: Bus,
    pub secrets: Watches<ObjectData>,
    pub(super) owners: Owners,
    /// Held while passwords are saved, so that a burst of mounts does not cause write conflicts.
    saving: tokio::sync::Mutex<()>,
}

impl Keytabs {
    /// `namespace` is Keyrail's own.
    pub fn new(watcher: &Watcher, bus: Bus, namespace: &str) -> Self {
        let client = &watcher.client;
        Self {
            client: client.clone(),
            bus,
            secrets: Watches::new(watcher, |it| it),
            owners: Owners::start(client, namespace),
            saving: Default::default(),
        }
    }

    /// Whether the class's Secrets are in order. Only a mount finds out about its servers.
    pub(super) fn health(&self, settings: &Settings) -> Result<(), Notice> {
        let cache = settings
            .password_cache()
            .map(|cache| self.secret("passwordCacheSecret", cache));
        self.access(settings).and(cache.transpose()).map(drop)
    }

    pub(super) async fn keytab(
        &self,
        settings: &Settings,
        principals: Vec<Principal>,
    ) -> Result<Keytab, Notice> {
        if principals.is_empty() {
            return Ok(Keytab::default());
        }
        futures::future::join_all(
            settings
                .secrets()
                .iter()
                .map(|secret| self.secrets.warm_up(secret)),
        )
        .await;
        let access = self.access(settings)?;
        let accounts = match settings.password_cache() {
            Some(cache) => self.with_passwords(cache, &principals).await?,
            None => principals
                .into_iter()
                .map(|principal| Account {
                    principal,
                    password: None,
                })
                .collect(),
        };
        let question = MakeKeytab {
            pass: self.bus.pass().map_err(AskError::from)?,
            access,
            accounts,
        };
        let answer =
            self.bus
                .ask_sealed(&question, MAKER_TIMEOUT)
                .await
                .map_err(|error| match error {
                    AskError::Nobody(_) => Notice::new(
                        Reason::KeyrailUnavailable,
                        format_args!("{error}, and that the component `kerberos` is installed"),
                    ),
                    other => other.into(),
                });
        answer?.into_result()
    }

    async fn with_passwords(
        &self,
        cache: &Key,
        principals: &[Principal],
    ) -> Result<Vec<Account>, Notice> {
        if let Some(accounts) =
            passwords::find(&self.secret("passwordCacheSecret", cache)?.data, principals)
        {
            return accounts;
        }
        let _lock = self.saving.lock().await;
        passwords::provide(&self.client, cache, principals).await
    }

    fn access(&self, settings: &Settings) -> Result<Access, Notice> {
        let database = match &settings.admin {
            Admin::Mit(kadmin) => Ok(Database::Mit {
                kadmin: kadmin.clone(),
            }),
            Admin::ActiveDirectory {
                directory, trust, ..
            } => self.read("ldapTlsCaSecret", trust, "ca.crt", |pem| {
                let roots = Roots::read(pem)
                    .ok()
                    .map(|roots| roots.trusted)
                    .filter(|roots| !roots.is_empty());
                let trust = keyrail_pki::bundle(
                    &roots.ok_or("it holds no PEM certificate: store the directory's CA")?,
                );
                Ok(Database::ActiveDirectory {
                    directory: directory.clone(),
                    trust,
                })
            }),
        };
        let admin = settings.admin_principal.clone();
        let admin_keytab = self.read(
            "adminKeytabSecret",
            &settings.admin_keytab,
            "keytab",
            |bytes| {
                let keytab = Keytab::parse(bytes).map_err(|fault| fault.to_string())?;
                keytab.of(&admin).ok_or_else(|| {
                    format!("it has no key for {admin}: compare adminPrincipal with `klist -k`")
                })
            },
        )?;
        Ok(Access {
            realm: settings.realm.clone(),
            kdcs: settings.kdcs.clone(),
            admin,
            admin_keytab,
            database: database?,
        })
    }

    fn read<T>(
        &self,
        field: &str,
        secret: &Key,
        key: &str,
        parse: impl FnOnce(&[u8]) -> Result<T, String>,
    ) -> Result<T, Notice> {
        let contents = self.secret(field, secret)?;
        let bytes = contents
            .data
            .get(key)
            .ok_or_else(|| unusable(field, secret, &format!("has no key {key}: add it")))?;
        parse(bytes).map_err(|fault| {
            unusable(
                field,
                secret,
                &format!("has a key {key} that is unusable: {fault}"),
            )
        })
    }

    fn secret(&self, field: &str, secret: &Key) -> Result<Arc<ObjectData>, Notice> {
        let found = self.secrets.peek(&ObjectRef::Secret(secret.clone()))?;
        found.ok_or_else(|| unusable(field, secret, "does not exist: create it"))
    }
}

fn unusable(field: &str, secret: &Key, fault: &str) -> Notice {
    Notice::new(
        Reason::WaitingForSecret,
        format_args!("Secret {secret}, the class's {field}, {fault}"),
    )
}
