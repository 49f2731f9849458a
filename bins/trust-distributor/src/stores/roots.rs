//! A store's further roots. Of all ConfigMaps, only those of `additionalTrustRoots` are watched.

use std::{
    collections::{HashMap, HashSet},
    sync::LazyLock,
};

use futures::{StreamExt, stream::FuturesUnordered};
use k8s_openapi::api::core::v1::ConfigMap;
use keyrail_api::cluster_trust_store::{AdditionalRoots, ConfigMapKey, LABEL};
use keyrail_kube::{Changes, Key, Mirror};
use keyrail_pki::{Certificate, diagnosis, roots};
use keyrail_volume::{Notice, ObjectName, Reason};
use kube::{Api, Client, ResourceExt, runtime::watcher};

use super::content::Content;

struct Source {
    content: Content,
    /// A store that read its own output would never lose a certificate.
    is_output: bool,
}

pub struct Roots {
    client: Client,
    watches: HashMap<Key, (Mirror<Source>, Changes)>,
}

impl Roots {
    pub fn new(client: &Client) -> Self {
        Self {
            client: client.clone(),
            watches: HashMap::new(),
        }
    }

    pub fn watch_only<'a>(&mut self, sources: impl Iterator<Item = &'a AdditionalRoots>) {
        let wanted: HashSet<_> = sources.flat_map(|it| key_of(&it.config_map)).collect();
        self.watches.retain(|key, _| wanted.contains(key));
        for key in wanted {
            self.watches.entry(key).or_insert_with_key(|key| {
                let mirror = Mirror::start(
                    format!("ConfigMap {key}"),
                    Api::<ConfigMap>::namespaced(self.client.clone(), &key.namespace),
                    watcher::Config::default().fields(&format!("metadata.name={}", key.name)),
                    |config_map| {
                        Some(Source {
                            is_output: config_map.labels().contains_key(LABEL),
                            content: Content::of(config_map),
                        })
                    },
                );
                let changes = mirror.changes();
                (mirror, changes)
            });
        }
    }

    pub async fn changed(&mut self) {
        let each = self.watches.values_mut().map(|(_, changes)| changes.any());
        if FuturesUnordered::from_iter(each).next().await.is_none() {
            std::future::pending().await
        }
    }

    pub fn get(&self, source: &AdditionalRoots) -> Result<roots::Roots, Notice> {
        let (key, entry) = (key_of(&source.config_map)?, source.config_map.key.trim());
        let waiting = |cause: &str| {
            Notice::new(
                Reason::WaitingForTrustRoot,
                format_args!("ConfigMap {key} {cause}"),
            )
        };
        let watch = self
            .watches
            .get(&key)
            .filter(|it| !it.0.loaded().is_starting());
        let (mirror, _) = watch.ok_or_else(|| Notice::new(Reason::Starting, "not read yet"))?;
        if let Some(cause) = mirror.loaded().cause() {
            return Err(waiting(&format!("cannot be read: {cause}")));
        }
        let found = mirror
            .get(&key)
            .ok_or_else(|| waiting("does not exist: create it"))?;
        if found.is_output {
            return Err(waiting(
                "is written by a ClusterTrustStore: name that store's sources instead",
            ));
        }
        let bytes = found.content.get(entry);
        let bytes = bytes
            .ok_or_else(|| waiting(&format!("has no key {entry:?}: add it, or correct `key`")))?;
        // A placeholder that a GitOps tool puts back must not take the roots out of every namespace.
        if bytes.trim_ascii().is_empty() {
            return Err(waiting(&format!(
                "has an empty key {entry:?}: fill it, or remove the source"
            )));
        }
        roots::Roots::read(bytes).map_err(|error| {
            let cause = diagnosis::explain(bytes, &error);
            waiting(&format!(
                "has no certificate in {entry} that can be read: {cause}"
            ))
        })
    }
}

/// Mozilla's roots for TLS servers.
pub fn public() -> roots::Roots {
    static ALL: LazyLock<Vec<Certificate>> = LazyLock::new(|| {
        let all = webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter();
        all.flat_map(|der| Certificate::from_der(der.to_vec()))
            .collect()
    });
    roots::Roots {
        trusted: ALL.clone(),
        left_out: Vec::new(),
    }
}

fn key_of(source: &ConfigMapKey) -> Result<Key, Notice> {
    let name = |text: &str| {
        ObjectName::typed(text).map_err(|fix| {
            Notice::new(
                Reason::InvalidSpec,
                format_args!("additionalTrustRoots has {text:?}: {fix}"),
            )
        })
    };
    Ok(Key::new(name(&source.namespace)?, name(&source.name)?))
}
