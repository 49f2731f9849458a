//! Why Pods wait. A cause comes from objects where the user may read them, and else from Events.

mod certificate;
mod claim;
mod class;
mod doubts;
mod files;
mod namespace;
mod node;
mod pod;
mod reported;
mod signer;
mod socket;
mod steps;
mod summary;
pub mod sync;
mod workload;

use anyhow::Result;
use futures::{StreamExt, stream};
use jiff::Timestamp;
use keyrail_api::trust_store::TrustStore;
use kube::{ResourceExt, api::ObjectMeta};
use serde::Serialize;

pub use self::pod::signer_troubles;
use self::summary::Answer;
use crate::{
    cluster::{AT_ONCE, Cluster},
    output::{Finding, State},
    selection,
    target::{TargetFlags, Type},
};

/// What there is to say of one object.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    subject: String,
    /// The detail of the first step that a path stands at.
    cause: Option<String>,
    fix: Option<String>,
    paths: Vec<Path>,
    #[serde(skip)]
    kind: Type,
    /// Text that is in this object's messages, and not in those of another with the same cause.
    #[serde(skip)]
    own_words: Vec<String>,
}

impl Explanation {
    fn new(kind: Type, object: &ObjectMeta, paths: Vec<Path>) -> Self {
        let name = object.name.clone().unwrap_or_default();
        let standing = || paths.iter().filter_map(Path::standing);
        let first = standing()
            .find(|step| step.state == State::Stuck)
            .or(standing().next());
        Self {
            subject: match &object.namespace {
                Some(namespace) => format!("{kind} {namespace}/{name}"),
                None => format!("{kind} {name}"),
            },
            cause: first.map(|step| step.detail.clone()),
            fix: first.and_then(|step| step.fix.clone()),
            paths,
            kind,
            own_words: object.uid.iter().cloned().chain([name]).collect(),
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Path {
    of: String,
    /// The first step that is stuck, or failing that the first that is not done.
    stands_at: Option<String>,
    since: Option<Timestamp>,
    /// Set if that step's detail is the text of an Event: when that was written.
    reported_at: Option<Timestamp>,
    steps: Vec<Finding>,
}

impl Path {
    fn new(of: String, since: Option<Timestamp>, steps: Vec<Finding>) -> Self {
        let stands_at = standing(&steps).map(|step| step.subject.clone());
        Self {
            of,
            since: since.filter(|_| stands_at.is_some()),
            stands_at,
            reported_at: None,
            steps,
        }
    }

    /// For an object that has only one thing to check.
    fn of_one(step: Finding) -> Vec<Self> {
        vec![Self::new("it".to_owned(), None, vec![step])]
    }

    fn standing(&self) -> Option<&Finding> {
        standing(&self.steps)
    }
}

fn standing(steps: &[Finding]) -> Option<&Finding> {
    let first = |state| steps.iter().find(|step| step.state == state);
    first(State::Stuck).or(first(State::Waiting))
}

pub async fn explain(cluster: &Cluster, flags: &TargetFlags) -> Result<Answer> {
    let cluster = &cluster.snapshot();
    let found = selection::select(cluster, flags).await?;
    let named = |namespace: Option<&str>, name: &dyn ToString| ObjectMeta {
        namespace: namespace.map(str::to_owned),
        name: Some(name.to_string()),
        ..ObjectMeta::default()
    };
    let mut items = Vec::new();
    for name in &found.namespaces {
        let paths = vec![namespace::path(cluster, name).await?];
        items.push(Explanation::new(Type::Namespace, &named(None, name), paths));
    }
    for name in &found.classes {
        let namespace = (!flags.all_namespaces).then_some(cluster.namespace.as_str());
        let paths = Path::of_one(class::alone(cluster, name, namespace).await?);
        items.push(Explanation::new(
            Type::SecretClass,
            &named(None, name),
            paths,
        ));
    }
    for (namespace, name) in &found.provider_classes {
        let step = match node::provider_class(cluster, namespace, name.as_str()).await? {
            Ok((provider, step)) => node::absent_provider(cluster, &provider)
                .await
                .unwrap_or(step),
            Err(fault) => fault,
        };
        let object = named(Some(namespace), name);
        items.push(Explanation::new(
            Type::SecretProviderClass,
            &object,
            Path::of_one(step),
        ));
    }
    for selected in &found.workloads {
        items.extend(workload::explain(cluster, selected, found.is_search).await);
    }
    // A search may find thousands of running Pods, too many to ask csi-node about each.
    let is_thorough = !found.is_search && found.classes.is_empty();
    let pods = stream::iter(&found.pods).map(|pod| pod::explain(cluster, pod, is_thorough));
    items.extend(pods.buffered(AT_ONCE).collect::<Vec<_>>().await);
    for store in &found.trust_stores {
        let paths = Path::of_one(trust_store(store));
        items.push(Explanation::new(Type::TrustStore, &store.metadata, paths));
    }
    for it in &found.syncs {
        items.push(Explanation::new(
            Type::SecretSync,
            &it.metadata,
            Path::of_one(sync::step(it)),
        ));
    }
    for it in &found.certificates {
        let step = Finding::or_unknown("certificate", certificate::step(cluster, it).await);
        items.push(Explanation::new(
            Type::Certificate,
            &it.metadata,
            Path::of_one(step),
        ));
    }
    for it in &found.requests {
        let paths = Path::of_one(certificate::request_step(it));
        items.push(Explanation::new(
            Type::CertificateRequest,
            &it.metadata,
            paths,
        ));
    }
    Ok(Answer::new(&found, items))
}

fn trust_store(store: &TrustStore) -> Finding {
    let mut conditions = store.status.iter().flat_map(|status| &status.conditions);
    match conditions.find(|condition| condition.kind == "Ready") {
        Some(ready) if ready.status == "True" => Finding::new("trust", State::Ok, &ready.message),
        Some(ready) => {
            let namespace = store.namespace().unwrap_or_default();
            let fix = format!(
                "kubectl -n {namespace} edit truststore {}",
                store.name_any()
            );
            Finding::stuck("trust", &ready.message, fix)
        }
        None => Finding::new(
            "trust",
            State::Waiting,
            "no issuer has looked at the TrustStore yet",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::NOW;

    #[test]
    fn a_path_stands_at_its_first_stuck_step_or_else_its_first_waiting_one() {
        for (states, stands_at) in [
            ([State::Ok, State::Ok, State::Ok], None),
            ([State::Ok, State::Warning, State::Unknown], None),
            ([State::Ok, State::Waiting, State::Waiting], Some("1")),
            ([State::Waiting, State::Stuck, State::Stuck], Some("1")),
        ] {
            let steps = states
                .iter()
                .enumerate()
                .map(|(number, state)| Finding::new(number, *state, number));
            let path = Path::new("volume tls".to_owned(), Some(NOW), steps.collect());
            assert_eq!(path.stands_at.as_deref(), stands_at, "{states:?}");
            assert_eq!(path.since.is_some(), stands_at.is_some());
            let explanation = Explanation::new(Type::Pod, &ObjectMeta::default(), vec![path]);
            assert_eq!(explanation.cause.as_deref(), stands_at);
        }
    }
}
