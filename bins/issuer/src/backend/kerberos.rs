//! The kerberosKeytab backend: decides which principals a volume gets, and asks the keytab-maker for their keys.

mod passwords;
mod settings;

use std::{sync::Arc, time::Duration};

use keyrail_bus::{
    AskError, Bus, UNAVAILABLE,
    issue::{Body, Content, Times, Verdict},
    keytabs::{Access, Account, Database, IN_PROGRESS, MakeKeytab},
};
use keyrail_kerberos::{Keytab, Principal};
use keyrail_kube::Key;
use keyrail_pki::Certificate;
use keyrail_volume::{
    File, Notice,
    options::{Format, Renewal},
};
use kube::Client;

use self::settings::Admin;
pub use self::settings::Kerberos;
use crate::{
    order::Order,
    watches::{Contents, Place, Watches},
};

/// Shorter than the node's own patience, so that the node hears who is silent.
const MAKER_PATIENCE: Duration = Duration::from_secs(1);

pub struct Keytabs {
    client: Client,
    bus: Bus,
    pub secrets: Watches<Contents>,
    /// Held while passwords are saved, so that a burst of mounts does not become one of conflicts.
    saving: tokio::sync::Mutex<()>,
}

impl Keytabs {
    pub fn new(client: &Client, bus: Bus) -> Self {
        Self {
            client: client.clone(),
            bus,
            secrets: Watches::new(client, |it| it),
            saving: Default::default(),
        }
    }

    pub async fn deliver(&self, settings: &Kerberos, order: Order<'_>) -> Result<Content, Verdict> {
        if let Some(name) = order.names.iter().find(|name| {
            is_another_namespaces(
                &name.to_string(),
                order.pod.id.namespace.as_str(),
                &order.domain.to_string(),
            )
        }) {
            let cause = format_args!(
                "{name} is a name in another namespace, whose keys this Pod may not have: correct the listener's address"
            );
            return Err(Verdict::Refused(Notice::new("NotAllowed", cause)));
        }
        let principals = settings
            .principals(&order.options, &order.names)
            .map_err(Verdict::Refused)?;
        let config = settings.config(order.domain).to_string();
        let revision = order.revision(&config);
        // A check that will lead to a renewal waits for the keys, so that the renewal finds them ready.
        if order.renewal == Renewal::Restart || order.question.check.as_ref() == Some(&revision) {
            order.answer_check(&revision, |_| None)?;
        }
        let keytab = self.keytab(settings, principals).await.map_err(|cause| {
            match cause.reason == IN_PROGRESS {
                true => order.in_progress(cause),
                false => Verdict::Waiting(cause),
            }
        })?;
        order.answer_check(&revision, |_| None)?;
        let names = order.options.output.file_names(Format::Kerberos);
        let file = |(position, name)| match position {
            0 => File::new(name, config.as_str()),
            _ => File::key(name, keytab.to_bytes().as_slice()),
        };
        let files = names.iter().enumerate().map(file).collect();
        Ok(order.content(Body::Files(files), revision, Times::default()))
    }

    /// Whether the class's Secrets are in order. Only a mount finds out about its servers.
    pub fn health(&self, settings: &Kerberos) -> Result<(), Notice> {
        let cache = settings
            .password_cache()
            .map(|cache| self.secret("passwordCacheSecret", cache));
        self.access(settings).and(cache.transpose()).map(drop)
    }

    async fn keytab(
        &self,
        settings: &Kerberos,
        principals: Vec<Principal>,
    ) -> Result<Keytab, Notice> {
        if principals.is_empty() {
            return Ok(Keytab::default());
        }
        futures::future::join_all(
            settings
                .secrets()
                .iter()
                .map(|place| self.secrets.warm_up(place)),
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
        let answer = self
            .bus
            .ask_sealed(&question, MAKER_PATIENCE)
            .await
            .map_err(|error| match error {
                AskError::Nobody(_) => Notice::new(
                    UNAVAILABLE,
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
        let _turn = self.saving.lock().await;
        passwords::provide(&self.client, cache, principals).await
    }

    fn access(&self, settings: &Kerberos) -> Result<Access, Notice> {
        let database = match &settings.admin {
            Admin::Mit(kadmin) => Ok(Database::Mit {
                kadmin: kadmin.clone(),
            }),
            Admin::ActiveDirectory {
                directory, trust, ..
            } => self.read("ldapTlsCaSecret", trust, "ca.crt", |pem| {
                let roots = Certificate::all_from_pem(pem)
                    .ok()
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

    fn secret(&self, field: &str, secret: &Key) -> Result<Arc<Contents>, Notice> {
        let found = self.secrets.peek(&Place::Secret(secret.clone()))?;
        found.ok_or_else(|| unusable(field, secret, "does not exist: create it"))
    }
}

fn unusable(field: &str, secret: &Key, fault: &str) -> Notice {
    Notice::new(
        "WaitingForSecret",
        format_args!("Secret {secret}, the class's {field}, {fault}"),
    )
}

/// A principal's keys are shared and never expire, and a listener's host name could be anyone's.
fn is_another_namespaces(host: &str, namespace: &str, domain: &str) -> bool {
    let host = host.to_ascii_lowercase();
    let within = host
        .strip_suffix(&format!(".svc.{domain}"))
        .or(host.strip_suffix(".svc"));
    within.is_some_and(|within| within.rsplit('.').next() != Some(namespace))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_its_own_namespaces_service_names_are_a_pods() {
        let hosts = [
            "nn.a.svc.cluster.local",
            "lb.example",
            "NN.Prod.svc.cluster.local",
            "a.prod.svc",
        ];
        assert_eq!(
            hosts.map(|host| super::is_another_namespaces(host, "a", "cluster.local")),
            [false, false, true, true]
        );
    }
}
