//! Whether the kinds that policies name exist, so that a misspelt one does not pass for a working
//! gate.

use std::{collections::HashMap, time::Duration};

use keyrail_api::gate::GroupKind;
use keyrail_kube::{CallError, call};
use kube::{Client, discovery};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::timeout};

use crate::gate::Gate;

const POLL_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct ServedKinds(Mutex<HashMap<GroupKind, bool>>);

impl ServedKinds {
    /// `None` while that is not known.
    pub fn is_served(&self, kind: &GroupKind) -> Option<bool> {
        self.0.lock().get(kind).copied()
    }

    pub async fn run(&self, gate: &Gate, changed: &Notify) {
        let mut changes = gate.policies.changes();
        loop {
            let wanted: Vec<_> = gate
                .usable()
                .iter()
                .flat_map(|policy| policy.kinds.clone())
                .collect();
            self.0.lock().retain(|kind, _| wanted.contains(kind));
            for kind in wanted
                .into_iter()
                .filter(|kind| self.is_served(kind) != Some(true))
            {
                match look_up(&gate.client, &kind).await {
                    Ok(is_served) => drop(self.0.lock().insert(kind, is_served)),
                    Err(error) => tracing::warn!(%kind, %error, "could not look the kind up"),
                }
                changed.notify_one();
            }
            let _ = timeout(POLL_INTERVAL, changes.any()).await;
        }
    }
}

async fn look_up(client: &Client, wanted: &GroupKind) -> Result<bool, CallError> {
    call(async {
        match discovery::group(client, &wanted.group).await {
            Ok(group) => Ok(group.resources_by_stability().iter().any(|(resource, it)| {
                resource.kind.eq_ignore_ascii_case(&wanted.kind)
                    && it.scope == discovery::Scope::Namespaced
            })),
            Err(kube::Error::Discovery(_)) => Ok(false),
            Err(error) => Err(error),
        }
    })
    .await
}
