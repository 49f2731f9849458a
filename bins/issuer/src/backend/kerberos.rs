//! The kerberosKeytab backend: decides which principals a volume gets, and asks the keytab-maker
//! for their keys.

mod keytabs;
mod outside;
mod owners;
mod passwords;
mod settings;

use std::sync::Arc;

use async_trait::async_trait;
use keyrail_api::secret_class::KerberosKeytab;
use keyrail_issuance::policy::Policy;
use keyrail_messages::issue::{Body, Times};
use keyrail_volume::{File, FileRole, Notice, ObjectName, Reason, options::Format};

pub use self::keytabs::Keytabs;
use self::settings::Settings;
use super::{
    Material,
    fields::BadClass,
    interface::{Backend, Capabilities},
    order::{NotServed, Order, Outcome},
};

pub struct Kerberos {
    settings: Settings,
    keytabs: Arc<Keytabs>,
}

impl Kerberos {
    pub fn new(
        spec: &KerberosKeytab,
        policy: &Policy,
        keytabs: Arc<Keytabs>,
    ) -> Result<Self, BadClass> {
        Ok(Self {
            settings: Settings::parse(spec, policy)?,
            keytabs,
        })
    }
}

#[async_trait]
impl Backend for Kerberos {
    fn capabilities(&self) -> Capabilities<'_> {
        Capabilities {
            signs_callers_key: false,
            // Pod IPs would leave a principal behind for every Pod.
            names_pod_ips: false,
            vouches_for_names: true,
            makes_certificates: false,
            trust: None,
            ca: None,
            search: None,
        }
    }

    async fn issue(&self, order: Order<'_>) -> Result<Outcome, NotServed> {
        let principals = self
            .settings
            .principals(&order.options, order.grant.names())
            .map_err(NotServed::Refused)?;
        // Also for a check, so that a running Pod's namespace owns the keys that it has.
        self.claim_outside_principals(&order, &principals).await?;
        let config = self.settings.config(order.grant.domain()).to_string();
        let revision = order.revision(&config);
        let is_adopted = order.held.is_some_and(|it| it.digest.is_empty());
        let checked = match order.check(&revision) {
            // A renewal will follow. The answer waits for the keys, so that the renewal finds
            // them ready.
            changed @ Some(Outcome::Changed { .. }) if !is_adopted => changed,
            Some(answer) => return Ok(answer),
            None => None,
        };
        order.charge(0)?;
        let keytab = match self
            .keytabs
            .keytab(&self.settings, principals.clone())
            .await
        {
            Ok(keytab) => keytab,
            Err(cause) if cause.is(Reason::WaitingForKdc) => {
                return Err(NotServed::InProgress(cause));
            }
            Err(cause) => return Err(NotServed::Waiting(cause)),
        };
        self.check_keys(&order, &principals, &keytab)?;
        if let Some(answer) = checked {
            return Ok(answer);
        }
        let files = order
            .options
            .output
            .files(Format::Kerberos)
            .into_iter()
            .map(|(role, name)| match role {
                FileRole::Key => File::key(&name, keytab.to_bytes().as_slice()),
                _ => File::new(&name, config.as_str()),
            });
        let (body, material) = (Body::Files(files.collect()), Material::of_keytab(&keytab));
        Ok(order.with_body(body, material, revision, Times::default()))
    }

    /// If a record is deleted, a check claims again what a running Pod has the keys of.
    fn sources(&self, namespace: &ObjectName) -> Result<String, Notice> {
        self.keytabs.owners.digest(namespace)
    }

    fn health(&self) -> Result<Option<Notice>, Notice> {
        self.keytabs.health(&self.settings).map(|()| None)
    }
}
