//! Removes the cert-manager Certificates and Secrets of Pods that have been gone for longer than
//! the retention time.
//!
//! An owner reference would remove them with the Pod, and each restart of a StatefulSet would cost
//! a new signing.

use std::{collections::HashMap, fmt};

use k8s_openapi::api::core::v1::Secret;
use keyrail_api::{
    cert_manager::Certificate,
    pod::{PodFacts, PodView},
};
use keyrail_kube::{CallError, Key, call, next_second, run_fair_work_queue};
use keyrail_volume::options::Options;
use kube::{
    Api, Resource,
    api::{DeleteParams, ObjectMeta, Preconditions},
};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use crate::{
    backend::cert_manager::objects::{Holder, is_secret_of},
    context::Context,
};

#[derive(Clone, PartialEq, Eq, Hash)]
struct Leftover {
    key: Key,
    holder: Holder,
    is_secret: bool,
    /// So that nothing is removed that a returning Pod has just changed.
    version: Option<String>,
}

impl fmt::Display for Leftover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "remove the unused {} {}",
            if self.is_secret {
                "Secret"
            } else {
                "Certificate"
            },
            self.key
        )
    }
}

impl Leftover {
    fn new(key: Key, object: &ObjectMeta, is_secret: bool) -> Option<Self> {
        Some(Self {
            key,
            holder: Holder::of(object)?,
            is_secret,
            version: object.resource_version.clone(),
        })
    }

    fn is_used_by(&self, pod: &PodFacts) -> bool {
        let options = pod
            .volume(&self.holder.volume)
            .and_then(|volume| Options::parse(&volume.options).ok());
        !pod.is_finished && options.is_some_and(|options| options.class == self.holder.class)
    }
}

pub async fn reconcile(context: &Context) {
    let watched = context.backends.cert_manager.watched().await;
    watched.certificates.until_loaded().await;
    // A new Lease holder starts counting anew, which only ever keeps things longer.
    let unused_since = Mutex::new(HashMap::new());
    let due = || {
        let certificates = watched.certificates.entries().into_iter();
        // cert-manager would write a Secret again for as long as its Certificate is there.
        let secrets = watched.secrets.select(|key, secret| {
            watched.certificates.get(key).is_none() && is_secret_of(&secret.metadata, &key.name)
        });
        let mut unused: Vec<_> = (certificates
            .filter_map(|(key, it)| Leftover::new(key, &it.metadata, false)))
        .chain(
            secrets
                .into_iter()
                .filter_map(|(key, it)| Leftover::new(key, &it.metadata, true)),
        )
        .filter(|it| {
            !context
                .pods
                .cached(&Key::new(&it.key.namespace, &it.holder.pod))
                .is_some_and(|pod| it.is_used_by(&pod))
        })
        .collect();
        let mut since = unused_since.lock();
        *since = unused
            .iter()
            .map(|it| {
                (
                    it.key.clone(),
                    since.get(&it.key).copied().unwrap_or_else(Instant::now),
                )
            })
            .collect();
        unused.retain(|it| {
            since
                .get(&it.key)
                .is_some_and(|since| since.elapsed() >= it.holder.retention)
        });
        unused
    };
    let remove = async |leftover: &Leftover| {
        // The watch shows no Pod that is waiting for a node.
        let pods = Api::<PodView>::namespaced(context.client.clone(), &leftover.key.namespace);
        let pod = call(pods.get_opt(leftover.holder.pod.as_str()))
            .await?
            .and_then(|pod| pod.facts());
        if pod.is_some_and(|pod| leftover.is_used_by(&pod)) {
            unused_since.lock().remove(&leftover.key);
            return Ok(());
        }
        match leftover.is_secret {
            true => delete::<Secret>(context, leftover).await,
            false => delete::<Certificate>(context, leftover).await,
        }
    };
    run_fair_work_queue(due, |leftover| &leftover.key.namespace, next_second, remove).await;
}

async fn delete<K>(context: &Context, leftover: &Leftover) -> Result<(), CallError>
where
    K: Resource<DynamicType = (), Scope = k8s_openapi::NamespaceResourceScope>
        + Clone
        + DeserializeOwned
        + fmt::Debug,
{
    let unchanged = Preconditions {
        resource_version: leftover.version.clone(),
        uid: None,
    };
    let api = Api::<K>::namespaced(context.client.clone(), &leftover.key.namespace);
    match call(api.delete(
        &leftover.key.name,
        &DeleteParams::default().preconditions(unchanged),
    ))
    .await
    {
        Ok(_) => {
            tracing::info!(kind = %K::kind(&()), name = %leftover.key, "removed, since its Pod has not returned")
        }
        Err(error) if error.is_not_found() || error.is_conflict() => {}
        Err(error) => return Err(error),
    }
    Ok(())
}
