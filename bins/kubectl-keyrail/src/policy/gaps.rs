//! What Pods and TrustStores have been given, and their classes do not allow by default.
//!
//! `doctor` prints the patches before an upgrade, and `migrate` applies them. Only volumes that were
//! served count, so a Pod gains nothing by waiting. Their listeners count as they are now.

mod principals;
mod survey;

use std::collections::{BTreeMap, BTreeSet};

use keyrail_api::{
    pod::{PodFacts, PodVolume},
    search::Query,
    secret_class::{Backend, SearchNamespace},
};
use keyrail_issuance::{
    AsWorkload, Facts, NameRequest, Neighbours,
    policy::{Addition, Unlisted},
    unlisted_names,
};
use keyrail_volume::{ObjectName, address::ListenerAddresses, options::Options};

pub use self::survey::Survey;
use super::ClassPolicy;
use crate::output::{self, Finding, State, quoted};

/// How many causes a finding quotes, and how many volumes are named. A tenant chooses their number.
const MOST_CAUSES: usize = 3;
const MOST_VOLUMES: usize = 20;

/// One patch of one class, and why it is needed.
pub struct Gap {
    pub class: ObjectName,
    pub addition: Addition,
    causes: BTreeSet<String>,
}

impl Gap {
    pub fn causes(&self) -> String {
        let shown = self
            .causes
            .iter()
            .take(MOST_CAUSES)
            .map(|it| output::cut(it, 300));
        let more = self.causes.len().saturating_sub(MOST_CAUSES);
        let more = (more > 0).then(|| format!("and {more} more"));
        Vec::from_iter(shown.chain(more)).join("; ")
    }

    pub fn finding(&self) -> Finding {
        Finding::stuck(
            format_args!("secretclass/{}", self.class),
            format_args!(
                "what is in use needs an entry in {}: {}",
                self.addition.field(),
                self.causes()
            ),
            self.addition.command(&self.class),
        )
    }
}

/// Which issuer will read the patched classes.
#[derive(Clone, Copy, PartialEq)]
pub enum ServedBy {
    ThisRelease,
    /// Perhaps the one before, to which `*` in `allowedServiceNames` is just another name.
    AnyRelease,
}

#[derive(Default)]
pub struct Gaps {
    by_field: BTreeMap<(ObjectName, &'static str), Gap>,
    /// Those that no policy closes: the volume or its Secret must change.
    pub of_volumes: Vec<Finding>,
}

/// A volume that was served, of a class that may still serve its namespace.
struct Use<'a> {
    class: &'a ClassPolicy,
    pod: &'a PodFacts,
    volume: &'a PodVolume,
    options: Options,
}

impl Gaps {
    pub fn find(survey: &Survey, served_by: ServedBy) -> Self {
        let mut gaps = Self::default();
        for (class, namespace) in &survey.trust_stores {
            if let Some(class) = survey.class(class) {
                gaps.admit(survey, class, namespace);
            }
        }
        let mut uses = Vec::new();
        for pod in &survey.pods {
            for volume in pod.volumes.iter().filter(|it| it.was_served) {
                if let Ok(options) = pod.options(volume)
                    && let Some(class) = survey.class(&options.class)
                    && gaps.admit(survey, class, &pod.id.namespace)
                {
                    uses.push(Use {
                        class,
                        pod,
                        volume,
                        options,
                    });
                }
            }
        }
        for it in &uses {
            gaps.allow_names(survey, it);
        }
        gaps.allow_principals(survey, &uses, served_by);
        let running = uses.iter().filter(|it| !it.pod.is_finished);
        let faults = running.filter_map(|it| near_miss(it).or_else(|| unasked_scope(survey, it)));
        gaps.of_volumes = faults.take(MOST_VOLUMES).collect();
        gaps
    }

    pub fn of_classes(&self) -> impl Iterator<Item = &Gap> {
        self.by_field.values()
    }

    fn add(&mut self, class: &ClassPolicy, Unlisted { cause, addition }: Unlisted) {
        let key = (class.name.clone(), addition.field());
        let gap = self.by_field.entry(key).or_insert_with(|| Gap {
            class: class.name.clone(),
            addition: addition.clone(),
            causes: BTreeSet::new(),
        });
        gap.addition.absorb(addition);
        gap.causes.insert(cause);
    }

    /// False for a namespace that an administrator has shut out.
    fn admit(&mut self, survey: &Survey, class: &ClassPolicy, namespace: &ObjectName) -> bool {
        let labels = survey.namespaces.get(namespace.as_str());
        match class.policy.admit(&class.name, namespace, labels) {
            Err(_) if class.policy.namespaces.is_written() => return false,
            Err(unlisted) => self.add(class, unlisted),
            Ok(()) => {}
        }
        true
    }

    fn allow_names(
        &mut self,
        survey: &Survey,
        Use {
            class,
            pod,
            options,
            ..
        }: &Use<'_>,
    ) {
        let Some(node) = &pod.node else { return };
        let namespace = &pod.id.namespace;
        let listeners = options.listener_volumes().map(|volume| {
            let addresses = survey.listener(pod, volume).map(|(_, addresses)| addresses);
            (volume.clone(), addresses.unwrap_or_default())
        });
        let listeners: ListenerAddresses = listeners.collect();
        let services = survey.services.iter().take_while(|_| !listeners.is_empty());
        let facts = Facts {
            node,
            node_ips: survey
                .node_ips
                .get(node.as_str())
                .map_or(&[], Vec::as_slice),
            listeners: &listeners,
            neighbours: &Neighbours::of(
                namespace,
                listeners.values().flatten(),
                |name| survey.namespaces.contains_key(name),
                services.map(|it| (it.namespace.as_str(), &it.addresses[..])),
            ),
            domain: &survey.domain,
        };
        let (workload, request) = (pod.as_workload(), NameRequest::from(options));
        for unlisted in unlisted_names(&workload, &request, &class.rules(None), &facts) {
            let cause = format!("in namespace {namespace}, {}", unlisted.cause);
            self.add(class, Unlisted { cause, ..unlisted });
        }
    }
}

fn subject(pod: &PodFacts) -> String {
    format!("pod/{}/{}", pod.id.namespace, pod.id.name)
}

fn near_miss(Use { pod, volume, .. }: &Use<'_>) -> Option<Finding> {
    let faults = pod.options_to_mount(volume).err()?;
    let detail = format!(
        "its volume {} would not be mounted again: {faults}",
        volume.name
    );
    Some(Finding::new(subject(pod), State::Stuck, detail))
}

/// A copy of another namespace's Secret that is labelled for a scope which the volume lacks.
fn unasked_scope(
    survey: &Survey,
    Use {
        class,
        pod,
        volume,
        options,
    }: &Use<'_>,
) -> Option<Finding> {
    let namespace = searched_namespace(class)?;
    // Which labels a listener asks for is not known here.
    if options.listener_volumes().next().is_some() {
        return None;
    }
    let mut query = Query::new(&namespace, &pod.id, options, &[]);
    query.pin_to(pod.node.as_ref()?);
    let secrets = survey.secrets.get(&class.name)?.iter();
    let secrets: Vec<_> = secrets.filter(|it| query.has_labels(it)).collect();
    if secrets.iter().any(|it| query.matches(it)) {
        return None;
    }
    let secret = secrets[query.choose(&secrets, None)?.0];
    let name = secret.name.as_deref().unwrap_or_default();
    let labels = query
        .unasked_scopes(secret)
        .map(|it| quoted(&format!("{it}-")));
    Some(Finding::stuck(
        subject(pod),
        format_args!(
            "its volume {} lacks the scope that Secret {namespace}/{name} is labelled for: add that scope, or remove the label",
            volume.name
        ),
        format_args!(
            "kubectl -n {namespace} label secret {name} {}",
            Vec::from_iter(labels).join(" ")
        ),
    ))
}

/// For a k8sSearch class that searches one namespace for all Pods.
fn searched_namespace(class: &ClassPolicy) -> Option<ObjectName> {
    match &class.backend {
        Backend::K8sSearch(search) => match &search.search_namespace {
            SearchNamespace::Name(name) => ObjectName::typed(name).ok(),
            SearchNamespace::Pod {} => None,
        },
        _ => None,
    }
}

#[cfg(test)]
mod tests;
