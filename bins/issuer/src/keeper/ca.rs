//! Creates the CAs of classes with `autoGenerate`, and their successors.

use std::fmt;

use anyhow::Context;
use jiff::Timestamp;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use keyrail_kube::{call, save, work_off};
use keyrail_pki::{Authority, stored};
use kube::{Api, Client};

use crate::{
    authorities::{Authorities, Store, data_of},
    class::CaSettings,
    classes::Classes,
    signing::needs_successor,
};

/// secret-operator's, because people and their scripts recognise the CA by it.
const COMMON_NAME: &str = "secret-operator self-signed";

#[derive(Clone, PartialEq, Eq, Hash)]
struct Upkeep(CaSettings);

impl fmt::Display for Upkeep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "write the CA in Secret {}", self.0.secret)
    }
}

pub async fn keep(client: &Client, classes: &Classes, authorities: &Authorities) {
    let is_due = |ca: &CaSettings| match authorities.peek(&ca.secret) {
        Ok(Some(store)) => needs_upkeep(&store, ca),
        Ok(None) => true,
        Err(_) => false,
    };
    let due = || {
        let generated = classes.usable().into_iter().filter(|class| class.ca.is_generated);
        generated.filter(|class| is_due(&class.ca)).map(|class| Upkeep(class.ca.clone())).collect()
    };
    let mut changes = classes.changes();
    let write = async |Upkeep(ca): &Upkeep| write(client, ca).await.map_err(|error| format!("{error:#}"));
    work_off(due, async || changes.any().await, write).await;
}

/// A Secret that cannot be read is someone's mistake to mend, and is never written over.
fn needs_upkeep(store: &Store, ca: &CaSettings) -> bool {
    store
        .authorities
        .as_ref()
        .is_ok_and(|authorities| store.is_legacy || needs_successor(authorities, ca, Timestamp::now()))
}

async fn write(client: &Client, ca: &CaSettings) -> anyhow::Result<()> {
    let secrets = Api::<Secret>::namespaced(client.clone(), &ca.secret.namespace);
    let mut secret = call(secrets.get_opt(&ca.secret.name)).await?.unwrap_or_default();
    let data = data_of(&secret);
    let store = Store::read(&data);
    if !needs_upkeep(&store, ca) {
        return Ok(());
    }
    let now = Timestamp::now();
    let mut successor = None;
    if needs_successor(&store.authorities?, ca, now) {
        let (key_type, expiry) =
            (ca.key_type, now.checked_add(ca.lifetime).context("caCertificateLifetime is too long")?);
        successor =
            Some(tokio::task::spawn_blocking(move || Authority::generate(COMMON_NAME, key_type, now, expiry)).await??);
    }
    let data = stored::rewrite(&data, successor.as_ref())?;
    secret.metadata.name = Some(ca.secret.name.clone());
    secret.data = Some(data.into_iter().map(|(entry, value)| (entry, ByteString(value))).collect());
    save(&secrets, &secret).await?;
    tracing::info!(secret = %ca.secret, new_ca = successor.is_some(), "wrote a CA Secret");
    Ok(())
}
