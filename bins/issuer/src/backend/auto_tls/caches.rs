//! What all autoTls classes share. It outlives a change of any one class.

use std::{collections::HashMap, sync::Arc, time::Duration};

use keyrail_kube::Key;
use keyrail_volume::ObjectName;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    ca_secret::{self, CaSecret},
    remote::Fetched,
    roots::{Roots, UnreadableRoots},
    spiffe::{federation::Federation, jwt_keys::JwtKeys},
    vault::Upstream,
};
use crate::{
    cluster_bundles::ClusterBundles,
    namespaces::Namespaces,
    pods::Pods,
    watches::{Watcher, Watches},
};

pub struct Caches {
    pub(super) ca_secrets: Watches<CaSecret>,
    pub(super) roots: Watches<Result<Roots, UnreadableRoots>>,
    pub(super) jwt_keys: Watches<JwtKeys>,
    pub(super) federations: Watches<Federation>,
    pub(super) fetched: Watches<Fetched>,
    /// On the Lease holder, why each of those Secrets cannot be written.
    pub store_faults: Mutex<HashMap<Key, String>>,
    pub cluster_bundles: ClusterBundles,
    /// Keyrail's own.
    pub(super) namespace: String,
    pub(super) pods: Arc<Pods>,
    pub(super) namespaces: Arc<Namespaces>,
    /// For each class, the longest lifetime in use, and when that was worked out.
    pub(super) lifetimes: Mutex<HashMap<ObjectName, (Instant, Duration)>>,
    /// For each class, its UID and the Secret in which this process last saw its CA.
    pub(super) seen: Mutex<HashMap<ObjectName, (Option<String>, Key)>>,
    /// For each class under Vault, what the keeper has got from it.
    pub(super) upstreams: Mutex<HashMap<ObjectName, Arc<Upstream>>>,
}

impl Caches {
    pub fn new(
        watcher: &Watcher,
        namespace: &str,
        pods: Arc<Pods>,
        namespaces: Arc<Namespaces>,
    ) -> Self {
        Self {
            ca_secrets: Watches::new(watcher, |secret| ca_secret::read(&secret)),
            roots: Watches::new(watcher, Roots::read),
            jwt_keys: Watches::new(watcher, |secret| JwtKeys::read(&secret)),
            federations: Watches::new(watcher, Federation::read),
            fetched: Watches::new(watcher, Fetched::read),
            store_faults: Mutex::default(),
            cluster_bundles: ClusterBundles::default(),
            namespace: namespace.to_owned(),
            pods,
            namespaces,
            lifetimes: Mutex::default(),
            seen: Mutex::default(),
            upstreams: Mutex::default(),
        }
    }

    pub fn close_unused(&self, since: Instant) {
        self.ca_secrets.close_unused(since);
        self.roots.close_unused(since);
        self.jwt_keys.close_unused(since);
        self.federations.close_unused(since);
        self.fetched.close_unused(since);
    }
}
