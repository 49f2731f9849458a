use keyrail_api::listeners::{POD_LISTENERS_PREFIX, PodListeners};
use keyrail_bus::{Bus, listeners::ListenerVolumes, subjects::Topic};
use keyrail_kube::{Key, Mirror};
use keyrail_runtime::Server;
use keyrail_volume::{Notice, address::ListenerAddresses};
use kube::{Api, Client, core::DeserializeGuard, runtime::watcher};
use prometheus_client::metrics::{counter::Counter, family::Family};

use crate::entry::Entry;

/// Answers from a watch of all PodListeners.
pub struct Resolver {
    entries: Mirror<Entry>,
    answers: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Resolver {
    pub fn start(server: &Server, client: Client) -> Self {
        let api = Api::<DeserializeGuard<PodListeners>>::all(client);
        let entries = Mirror::start("PodListeners", api, watcher::Config::default(), |object| {
            Some(
                object
                    .0
                    .map_or(Entry::Unreadable, |object| Entry::from(object.spec)),
            )
        });
        server.readiness.require(entries.loaded());
        Self {
            entries,
            answers: server.metrics.add(
                "resolver_answers",
                "Questions answered",
                Family::default(),
            ),
        }
    }

    pub fn resolve(&self, asked: &ListenerVolumes) -> Result<ListenerAddresses, Notice> {
        let key = Key::new(
            &asked.pod.namespace,
            format_args!("{POD_LISTENERS_PREFIX}{}", asked.pod.uid),
        );
        let resolved = match self.entries.get(&key) {
            Some(entry) => entry
                .addresses(&asked.volumes)
                .map_err(|fault| format!("PodListeners {key} {fault}")),
            None => Err(self.why_absent(&key)),
        };
        self.answers
            .get_or_create(&[(
                "outcome",
                if resolved.is_ok() { "ready" } else { "waiting" },
            )])
            .inc();
        resolved.map_err(|cause| {
            let volumes = asked
                .volumes
                .iter()
                .map(ToString::to_string)
                .collect::<Vec<_>>()
                .join(", ");
            Notice::new(
                "WaitingForListener",
                format_args!("waiting for the addresses of listener volume {volumes}: {cause}"),
            )
        })
    }

    fn why_absent(&self, key: &Key) -> String {
        if let Some(cause) = self.entries.loaded().cause() {
            format!("the listener-resolver has not listed PodListeners yet ({cause})")
        } else if self.entries.kind_is_missing() {
            "the cluster has no PodListeners CRD: install listener-operator".to_owned()
        } else {
            format!(
                "PodListeners {key} does not exist yet. listener-operator writes it when it mounts that volume, \
                 so check that operator and the Listener's status"
            )
        }
    }

    /// Tells waiting nodes to ask again. After a relist they are left to find out by their timers.
    pub async fn announce_changes(&self, bus: &Bus) {
        let mut changes = self.entries.changes();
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
