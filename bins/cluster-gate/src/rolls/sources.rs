//! Every Secret and ConfigMap, with a digest in place of each value.

use std::{collections::BTreeMap, sync::Arc};

use aws_lc_rs::digest::{SHA256, digest};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use keyrail_api::gate::Kind;
use keyrail_kube::{Changes, Key, Mirror, Quota};
use kube::{Api, Client, api::ObjectMeta, runtime::watcher};

use super::wishes::is_true;
use crate::inventory::PAGE_SIZE;

/// For each kind. Room for about 30,000 objects with a few keys.
const QUOTA: Quota<Source> = Quota {
    mib_per_namespace: 32,
    weigh: |it| it.values.iter().map(|(key, _)| key.len() + 48).sum(),
};

pub struct Source {
    /// Ordered by key.
    pub values: Box<[(Box<str>, [u8; 16])]>,
    pub is_ignored: bool,
    /// It is for workloads that `search`.
    pub is_match: bool,
    pub last_write: Timestamp,
}

impl Source {
    pub fn new(metadata: &ObjectMeta, values: impl IntoIterator<Item = (String, Vec<u8>)>) -> Self {
        let short = |(key, value): (String, Vec<u8>)| {
            let mut bytes = [0; 16];
            bytes.copy_from_slice(&digest(&SHA256, &value).as_ref()[..16]);
            (key.into(), bytes)
        };
        let has = |key: &str| {
            metadata
                .annotations
                .as_ref()
                .and_then(|it| it.get(key))
                .is_some_and(|it| is_true(it))
        };
        let writes = metadata
            .managed_fields
            .iter()
            .flatten()
            .filter_map(|it| it.time.as_ref());
        Self {
            values: BTreeMap::from_iter(values.into_iter().map(short))
                .into_iter()
                .collect(),
            is_ignored: has("reloader.stakater.com/ignore"),
            is_match: has("reloader.stakater.com/match"),
            last_write: writes.map(|it| it.0).max().unwrap_or(Timestamp::MAX),
        }
    }

    pub fn value(&self, key: &str) -> Option<&[u8; 16]> {
        let position = self.values.binary_search_by(|it| (*it.0).cmp(key)).ok()?;
        Some(&self.values[position].1)
    }
}

/// What a workload's record is made from.
pub trait Lookup {
    /// An error says why it is not known whether that exists.
    fn get(&self, kind: Kind, key: &Key) -> Result<Option<Arc<Source>>, String>;
    fn names(&self, kind: Kind, namespace: &str) -> Vec<String>;
}

pub struct Sources {
    secrets: Mirror<Source>,
    config_maps: Mirror<Source>,
}

impl Sources {
    pub fn watch(client: &Client) -> Self {
        let config = || watcher::Config::default().page_size(PAGE_SIZE);
        let of_secret = |it: Secret| {
            let values = it
                .data
                .into_iter()
                .flatten()
                .map(|(key, value)| (key, value.0));
            Some(Source::new(&it.metadata, values))
        };
        let of_config_map = |it: ConfigMap| {
            let text = it
                .data
                .into_iter()
                .flatten()
                .map(|(key, value)| (key, value.into_bytes()));
            let binary = it
                .binary_data
                .into_iter()
                .flatten()
                .map(|(key, value)| (key, value.0));
            Some(Source::new(&it.metadata, text.chain(binary)))
        };
        Self {
            secrets: Mirror::with_quota(
                "Secrets' digests",
                Api::all(client.clone()),
                config(),
                QUOTA,
                of_secret,
            ),
            config_maps: Mirror::with_quota(
                "ConfigMaps' digests",
                Api::all(client.clone()),
                config(),
                QUOTA,
                of_config_map,
            ),
        }
    }

    pub fn changes(&self) -> [Changes; 2] {
        [self.secrets.changes(), self.config_maps.changes()]
    }

    pub fn is_current(&self) -> bool {
        self.secrets.staleness().is_none() && self.config_maps.staleness().is_none()
    }

    fn of(&self, kind: Kind) -> &Mirror<Source> {
        match kind {
            Kind::Secret => &self.secrets,
            _ => &self.config_maps,
        }
    }
}

impl Lookup for Sources {
    fn get(&self, kind: Kind, key: &Key) -> Result<Option<Arc<Source>>, String> {
        match self.of(kind).get(key) {
            None => self
                .of(kind)
                .omission(key)
                .map_or(Ok(None), |it| Err(it.to_string())),
            found => Ok(found),
        }
    }

    fn names(&self, kind: Kind, namespace: &str) -> Vec<String> {
        let all = self.of(kind).select_in(namespace, |_| true);
        all.into_iter().map(|(key, _)| key.name).collect()
    }
}
