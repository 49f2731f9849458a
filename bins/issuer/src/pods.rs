//! The Pods that have Keyrail volumes.

use std::{sync::Arc, time::Duration};

use keyrail_api::pod::{PodFacts, PodView};
use keyrail_kube::{CallError, Key, Mirror, call};
use keyrail_runtime::Server;
use keyrail_volume::{ObjectName, PodId, options::Options};
use kube::{Api, Client, runtime::watcher};

pub struct Pods {
    client: Client,
    mirror: Mirror<PodFacts>,
}

impl Pods {
    pub fn start(server: &Server, client: Client) -> Self {
        let scheduled = watcher::Config::default().fields("spec.nodeName!=");
        let mirror = Mirror::start(
            "Pods",
            Api::<PodView>::all(client.clone()),
            scheduled,
            |pod| pod.facts(),
        );
        server.readiness.require(mirror.loaded());
        Self { client, mirror }
    }

    /// The longest lifetime that any Pod asks of `class`, or `None` while that is not known.
    pub fn longest_lifetime(&self, class: &ObjectName) -> Option<Duration> {
        let pods = self
            .mirror
            .loaded()
            .cause()
            .is_none()
            .then(|| self.mirror.values())?;
        let options = pods
            .iter()
            .flat_map(|pod| &pod.volumes)
            .filter_map(|volume| Options::parse(&volume.options).ok());
        Some(
            options
                .filter(|options| options.class == *class)
                .map(|options| options.lifetime.wanted())
                .max()
                .unwrap_or_default(),
        )
    }

    pub fn cached(&self, key: &Key) -> Option<Arc<PodFacts>> {
        self.mirror.get(key)
    }

    /// The Pod, from memory unless the node has seen something that our watch has not shown yet.
    pub async fn find(
        &self,
        id: &PodId,
        is_current: impl Fn(&PodFacts) -> bool,
    ) -> Result<Option<Arc<PodFacts>>, CallError> {
        let cached = self.mirror.get(&Key::new(&id.namespace, &id.name));
        if let Some(pod) = cached.filter(|pod| pod.id == *id && is_current(pod)) {
            return Ok(Some(pod));
        }
        let pods = Api::<PodView>::namespaced(self.client.clone(), id.namespace.as_str());
        let fetched = call(pods.get_opt(id.name.as_str())).await?;
        Ok(fetched
            .and_then(|pod| pod.facts())
            .filter(|pod| pod.id == *id)
            .map(Arc::new))
    }
}
