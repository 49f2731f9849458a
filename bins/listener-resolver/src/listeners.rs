//! The current addresses of each Listener.
//!
//! listener-operator writes a Pod's PodListeners once, at the mount. When a load balancer's address
//! changes later, only the Listener shows it.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use keyrail_api::listeners::{CLASS_ANNOTATION, Listener, NAME_ANNOTATION};
use keyrail_fair::weight;
use keyrail_kube::{Changes, Key, Mirror, Quota};
use keyrail_runtime::Server;
use keyrail_volume::{Notice, PodId, Reason};
use kube::{Api, Client, ResourceExt, core::PartialObjectMeta, runtime::watcher};
use parking_lot::Mutex;

use crate::pod_addresses::Addresses;

/// Each has room for about 20,000.
const CLAIMS: Quota<String> = Quota {
    mib_per_namespace: 8,
    weigh: |name| weight::of_strings([name]),
};
const LISTENERS: Quota<Addresses> = Quota {
    mib_per_namespace: 16,
    weigh: Addresses::weight,
};

pub struct Listeners {
    /// The name of each listener claim's Listener.
    names: Mirror<String>,
    addresses: Mirror<Addresses>,
    /// For each Listener, the Pods that were given its addresses since it last changed.
    followers: Mutex<HashMap<Key, HashSet<PodId>>>,
}

impl Listeners {
    pub fn start(server: &Server, client: &Client) -> Self {
        let all = watcher::Config::default;
        let name = |claim: PartialObjectMeta<PersistentVolumeClaim>| {
            let own = claim
                .annotations()
                .contains_key(CLASS_ANNOTATION)
                .then(|| claim.name_any());
            claim.annotations().get(NAME_ANNOTATION).cloned().or(own)
        };
        let addresses = |listener: Listener| {
            let ingresses = listener
                .status?
                .ingress_addresses
                .filter(|it| !it.is_empty())?;
            Some(Addresses::of(&ingresses))
        };
        let names = Mirror::with_quota("claims", Api::all(client.clone()), all(), CLAIMS, name);
        let addresses = Mirror::with_quota(
            "Listeners",
            Api::all(client.clone()),
            all(),
            LISTENERS,
            addresses,
        );
        server.readiness.require(names.loaded());
        server.readiness.require(addresses.loaded());
        Self {
            names,
            addresses,
            followers: Mutex::default(),
        }
    }

    /// Fails while an answer could lack a change, and so bring an old address back.
    pub fn check_loaded(&self) -> Result<(), Notice> {
        match self
            .names
            .loaded()
            .cause()
            .or(self.addresses.loaded().cause())
        {
            None => Ok(()),
            Some(cause) => Err(Notice::new(
                Reason::KeyrailUnavailable,
                format_args!(
                    "the listener-resolver has not listed Listeners and their claims yet ({cause})"
                ),
            )),
        }
    }

    /// The addresses of the Listener behind `claim`, if it has any. `pod` follows it from now on.
    pub fn follow(&self, pod: &PodId, claim: &str) -> Option<Arc<Addresses>> {
        let name = self.names.get(&Key::new(&pod.namespace, claim))?;
        let key = Key::new(&pod.namespace, name);
        self.followers
            .lock()
            .entry(key.clone())
            .or_default()
            .insert(pod.clone());
        self.addresses.get(&key)
    }

    pub fn changes(&self) -> Changes {
        self.addresses.changes()
    }

    /// The Pods that must ask again, now that this Listener has changed.
    pub fn take_followers(&self, listener: &Key) -> HashSet<PodId> {
        self.followers.lock().remove(listener).unwrap_or_default()
    }

    pub fn retain_followers(&self, is_alive: impl Fn(&PodId) -> bool) {
        self.followers.lock().retain(|_, pods| {
            pods.retain(&is_alive);
            !pods.is_empty()
        });
    }
}
