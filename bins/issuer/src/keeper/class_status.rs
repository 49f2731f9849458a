//! Says on each SecretClass whether it can serve volumes.

use std::fmt;

use jiff::Timestamp;
use keyrail_api::{
    condition::Condition,
    secret_class::{SecretClass, SecretClassStatus},
};
use keyrail_kube::{call, work_off};
use keyrail_volume::Notice;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;

use crate::{
    authorities::{Authorities, NO_SIGNER, ca_notice},
    class::Class,
    classes::{Classes, Entry},
    signing,
};

#[derive(Clone, PartialEq, Eq, Hash)]
struct Update(String, SecretClassStatus);

impl fmt::Display for Update {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "write the status of SecretClass {}", self.0)
    }
}

pub async fn keep(client: &Client, classes: &Classes, authorities: &Authorities) {
    let update = |entry: &Entry| {
        // A watch that has only just started says nothing about the class.
        if entry.class.as_ref().is_ok_and(|class| authorities.peek(&class.ca.secret).is_err()) {
            return None;
        }
        let health = entry.class.clone().and_then(|class| health(&class, authorities));
        let status = SecretClassStatus {
            backend: entry.backend.map(str::to_owned),
            ca_expires_at: health.as_ref().ok().map(|(_, expiry)| expiry.to_string()),
            conditions: vec![Condition::ready(
                health.map(|(notice, _)| notice),
                entry.generation,
                &entry.status.conditions,
            )],
        };
        // The status of an unreadable class is unreadable too, and would be written for ever.
        (status != entry.status && entry.backend.is_some()).then(|| Update(entry.name.clone(), status))
    };
    let write = async |Update(name, status): &Update| {
        let (api, mut status) = (Api::<SecretClass>::all(client.clone()), status.clone());
        status.conditions.iter_mut().for_each(|condition| condition.stamp(Timestamp::now()));
        call(api.patch_status(name, &PatchParams::default(), &Patch::Merge(json!({"status": status})))).await.map(drop)
    };
    let mut changes = classes.changes();
    work_off(
        || classes.entries().iter().filter_map(|entry| update(entry)).collect(),
        async || changes.any().await,
        write,
    )
    .await;
}

fn health(class: &Class, authorities: &Authorities) -> Result<(Notice, Timestamp), Notice> {
    let store = authorities.known_of(class)?;
    let authorities = store.authorities.as_deref().map_err(|fault| ca_notice(class, fault))?;
    let signer = signing::signer(authorities, class, class.longest_certificate, Timestamp::now());
    let signer = signer.ok_or_else(|| ca_notice(class, NO_SIGNER))?;
    let expiry = authorities.iter().map(|ca| ca.certificate().not_after()).max().unwrap_or_default();
    let notice = match signer.is_running_out {
        true => Notice::new(
            "CaRunningOut",
            format_args!("certificates are cut short: add a successor to Secret {}", class.ca.secret),
        ),
        false => Notice::new("Serving", "the class can serve volumes"),
    };
    Ok((notice, expiry))
}
