//! Answers requests from a cache of PodListeners, and announces changes to it.

use std::time::Duration;

use keyrail_api::listeners::{POD_LISTENERS_PREFIX, PodListeners};
use keyrail_bus::Bus;
use keyrail_kube::{Key, Mirror, Quota};
use keyrail_messages::{listeners::ListenerVolumes, subjects::Topic};
use keyrail_runtime::Server;
use keyrail_volume::{Notice, ObjectName, PodId, Reason, address::ListenerAddresses};
use kube::{Api, Client, runtime::watcher};
use prometheus_client::metrics::{counter::Counter, family::Family};

use crate::{listeners::Listeners, pod_addresses::PodAddresses};

/// Room for the listeners of about 50,000 Pods.
const QUOTA: Quota<PodAddresses> = Quota {
    mib_per_namespace: 32,
    weigh: PodAddresses::weight,
};

const FORGET_EVERY: Duration = Duration::from_secs(60);

/// A cache of the addresses in all PodListeners.
pub struct Resolver {
    cache: Mirror<PodAddresses>,
    listeners: Listeners,
    answers: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Resolver {
    pub fn start(server: &Server, client: Client) -> Self {
        let api = Api::<PodListeners>::all(client.clone());
        let all = watcher::Config::default();
        let cache = Mirror::with_quota("PodListeners", api, all, QUOTA, |object| {
            Some(PodAddresses::from(object.spec))
        });
        server.readiness.require(cache.loaded());
        Self {
            cache,
            listeners: Listeners::start(server, &client),
            answers: server.metrics.add(
                "resolver_answers",
                "Questions answered",
                Family::default(),
            ),
        }
    }

    pub fn resolve(&self, request: &ListenerVolumes) -> Result<ListenerAddresses, Notice> {
        if !request.claims.is_empty() {
            self.listeners.check_loaded()?;
        }
        let key = key_of(&request.pod);
        let current = |volume: &ObjectName| {
            self.listeners
                .follow(&request.pod, request.claims.get(volume)?)
        };
        let resolved = match self.cache.get(&key) {
            Some(pod_addresses) => pod_addresses
                .addresses(&request.volumes, current)
                .map_err(|error| format!("PodListeners {key} {error}")),
            None => Err(self.why_absent(&key)),
        };
        self.answers
            .get_or_create(&[(
                "outcome",
                if resolved.is_ok() { "ready" } else { "waiting" },
            )])
            .inc();
        resolved.map_err(|cause| {
            let volumes = request
                .volumes
                .iter()
                .map(ToString::to_string)
                .collect::<Vec<_>>()
                .join(", ");
            Notice::new(
                Reason::WaitingForListener,
                format_args!("waiting for the addresses of listener volume {volumes}: {cause}"),
            )
        })
    }

    fn why_absent(&self, key: &Key) -> String {
        if let Some(cause) = self.cache.loaded().cause() {
            format!("the listener-resolver has not listed PodListeners yet ({cause})")
        } else if let Some(cause) = self.cache.omission(key) {
            format!("PodListeners {key} cannot be read, because {cause}")
        } else if self.cache.kind_is_missing() {
            "the cluster has no PodListeners CRD: install listener-operator".to_owned()
        } else {
            format!(
                "PodListeners {key} does not exist yet. listener-operator writes it when it mounts that volume, \
                 so check that operator and the Listener's status"
            )
        }
    }

    /// Tells waiting nodes to ask again. A relist is not announced: their retry timers cover it.
    pub async fn announce_changes(&self, bus: &Bus) {
        tokio::join!(
            self.announce_pods(bus),
            self.announce_listeners(bus),
            self.forget_gone_pods()
        );
    }

    async fn announce_listeners(&self, bus: &Bus) {
        let mut changes = self.listeners.changes();
        loop {
            let changed = changes.next().await;
            for pod in changed
                .map(|key| self.listeners.take_followers(&key))
                .unwrap_or_default()
            {
                bus.announce(Topic::ListenersChanged, &pod.uid).await;
            }
        }
    }

    async fn forget_gone_pods(&self) {
        loop {
            tokio::time::sleep(FORGET_EVERY).await;
            self.listeners
                .retain_followers(|pod| self.cache.get(&key_of(pod)).is_some());
        }
    }

    async fn announce_pods(&self, bus: &Bus) {
        let mut changes = self.cache.changes();
        loop {
            let changed = changes.next().await;
            if let Some(pod) =
                changed.and_then(|key| key.name.strip_prefix(POD_LISTENERS_PREFIX)?.parse().ok())
            {
                bus.announce(Topic::ListenersChanged, &pod).await;
            }
        }
    }
}

fn key_of(pod: &PodId) -> Key {
    Key::new(
        &pod.namespace,
        format_args!("{POD_LISTENERS_PREFIX}{}", pod.uid),
    )
}
