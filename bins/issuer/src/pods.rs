//! The Pods that have Keyrail volumes, or `podCertificate` sources with a signer of Keyrail's.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use keyrail_api::pod::{Holds, PodFacts, PodView};
use keyrail_fair::weight;
use keyrail_issuance::ClassRules;
use keyrail_kube::{CallError, Changes, Key, Quota};
use keyrail_pods::{Entry, PodCache, Scope};
use keyrail_runtime::{Check, Server};
use keyrail_volume::{ObjectName, PodId, options::Options};
use kube::Client;

use crate::namespaces::Namespaces;

/// Room for about 20,000. Any further Pod is read for each question.
const QUOTA: Quota<Pod> = Quota {
    mib_per_namespace: 64,
    weigh: |pod| {
        let classes = pod.lifetimes.keys().chain(pod.dropped.keys());
        pod.facts.weight() + weight::of_strings(classes.map(ObjectName::as_str))
    },
};

pub struct Pods(PodCache<Pod>);

struct Pod {
    facts: Arc<PodFacts>,
    /// The longest lifetime that it asks of each class. Options are parsed once, as a tenant
    /// chooses their size.
    lifetimes: BTreeMap<ObjectName, Duration>,
    /// Each class whose files it has, with the last withdrawal whose CAs it is known to have dropped.
    dropped: BTreeMap<ObjectName, Option<Timestamp>>,
}

impl Entry for Pod {
    fn facts(self: Arc<Self>) -> Arc<PodFacts> {
        self.facts.clone()
    }
}

impl Pod {
    fn new(facts: PodFacts, spiffe_class: &ObjectName) -> Self {
        let mut lifetimes = BTreeMap::<_, Duration>::new();
        let (holds, mut dropped) = (Holds::of(&facts.annotations), BTreeMap::new());
        for volume in &facts.volumes {
            let Ok(options) = Options::parse(&volume.options) else {
                continue;
            };
            // Its node writes that at the mount, which may be long before a container starts.
            if volume.was_served || holds.is_some() {
                let time = holds
                    .as_ref()
                    .and_then(|it| it.dropped.get(options.class.as_str()));
                dropped.insert(options.class.clone(), time.copied());
            }
            let longest = lifetimes.entry(options.class).or_default();
            *longest = options.lifetime.wanted().max(*longest);
        }
        for source in facts.certificate_sources() {
            let longest = lifetimes.entry(source.class.clone()).or_default();
            *longest = source.longest.max(*longest);
        }
        // A socket asks for no lifetime. Its class says what it gets.
        for class in facts
            .sockets
            .iter()
            .flat_map(|it| it.class_or(spiffe_class))
        {
            lifetimes.entry(class.clone()).or_default();
        }
        Self {
            facts: Arc::new(facts),
            lifetimes,
            dropped,
        }
    }
}

impl Pods {
    pub fn start(server: &Server, client: Client, spiffe_class: ObjectName) -> Self {
        let (scope, keep) = (Scope::Scheduled, PodView::facts_for_issuer);
        let entry = move |facts| Some(Pod::new(facts, &spiffe_class));
        Self(PodCache::start(server, client, scope, QUOTA, keep, entry))
    }

    pub fn loaded(&self) -> &Check {
        self.0.mirror.loaded()
    }

    fn all(&self) -> Option<Vec<Arc<Pod>>> {
        self.loaded()
            .cause()
            .is_none()
            .then(|| self.0.mirror.values())
    }

    /// The longest lifetime that `class` has given, or is about to give, to a Pod that may still run.
    /// `None` while that is not known.
    pub fn longest_lifetime(
        &self,
        class: &ClassRules<'_>,
        namespaces: &Namespaces,
    ) -> Option<Duration> {
        namespaces.check_loaded().ok()?;
        let mut longest = Duration::ZERO;
        for pod in self.all()?.iter().filter(|it| !it.facts.is_finished) {
            // What a Pod asks for bounds what it gets, so few need a closer look.
            if pod
                .lifetimes
                .get(class.name)
                .is_some_and(|asked| *asked > longest)
            {
                let labels = namespaces.labels(pod.facts.id.namespace.as_str());
                let namespace_labels = labels.as_deref();
                let given = pod.facts.longest_lifetime(&ClassRules {
                    namespace_labels,
                    ..*class
                });
                longest = longest.max(given);
            }
        }
        Some(longest)
    }

    /// Of `homes`, which has a namespace for some classes, those whose class a Pod of another
    /// namespace uses.
    pub fn used_from_elsewhere<'a>(
        &self,
        homes: &HashMap<&ObjectName, &'a str>,
    ) -> HashSet<&'a str> {
        let pods = (!homes.is_empty()).then(|| self.0.mirror.values());
        let mut used = HashSet::<&str>::new();
        for pod in pods.into_iter().flatten() {
            let of_classes = pod.lifetimes.keys().filter_map(|class| homes.get(class));
            used.extend(of_classes.filter(|home| **home != pod.facts.id.namespace.as_str()));
        }
        used
    }

    /// The running Pods whose files of `class` are not known to be free of the CAs that it withdraws
    /// at `time`. `None` while that is not known.
    pub fn yet_to_drop(&self, class: &ObjectName, time: Timestamp) -> Option<Vec<Arc<PodFacts>>> {
        let lags = |pod: &&Arc<Pod>| {
            let is_old = pod.facts.created_at <= time && !pod.facts.is_finished;
            is_old && pod.dropped.get(class).is_some_and(|it| *it < Some(time))
        };
        Some(Vec::from_iter(
            self.all()?.iter().filter(lags).map(|it| it.facts.clone()),
        ))
    }

    pub fn with_projected(&self) -> impl Iterator<Item = Arc<PodFacts>> {
        let pods = self.0.mirror.select(|_, pod| pod.facts.projected.is_some());
        pods.into_iter().map(|(_, pod)| pod.facts.clone())
    }

    pub fn changes(&self) -> Changes {
        self.0.mirror.changes()
    }

    pub fn has(&self, id: &PodId) -> bool {
        self.0.cached(id).is_some()
    }

    pub fn cached(&self, key: &Key) -> Option<Arc<PodFacts>> {
        self.0.named(key)
    }

    /// The Pod, from memory unless the node has seen something that our watch has not shown yet.
    pub async fn find(
        &self,
        id: &PodId,
        is_current: impl Fn(&PodFacts) -> bool,
    ) -> Result<Option<Arc<PodFacts>>, CallError> {
        self.0.find(id, is_current).await?.into_pod()
    }
}
