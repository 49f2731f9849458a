//! A namespace's Events, which are all that its users are told of what happens outside it.
//!
//! Anyone who may edit the namespace can write them. So their text is cleaned and cut here, and no
//! suggested command is ever made from it.

use std::{cmp::Reverse, collections::HashMap, sync::Arc};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;
use keyrail_kube::{CallError, event::DETAIL};
use keyrail_volume::{Detail, Reason};
use kube::ResourceExt;
use kube::api::{ListParams, ObjectMeta};

use crate::{cluster::Cluster, output};

/// In characters.
const LONGEST_MESSAGE: usize = 800;
const LONGEST_WORD: usize = 64;
const MOST_FOR_ONE_OBJECT: usize = 200;
/// The reasons of Kubernetes' own Events that can say why a volume or Pod is missing.
const KUBERNETES_REASONS: [&str; 5] = [
    "FailedBinding",
    "FailedCreate",
    "FailedMount",
    "ProvisioningFailed",
    "SuccessfulCreate",
];

#[derive(Clone, Debug, Default)]
pub struct Reported {
    pub uid: String,
    pub component: String,
    pub is_warning: bool,
    pub reason: String,
    pub detail: Option<String>,
    /// The volume that Keyrail's message began with.
    pub volume: Option<String>,
    pub message: String,
    /// When it was last seen.
    pub time: Timestamp,
}

impl Reported {
    pub fn known_reason(&self) -> Option<Reason> {
        Reason::named(&self.reason)
    }

    pub fn is(&self, reason: Reason) -> bool {
        self.reason == reason.name()
    }

    pub fn has(&self, detail: Detail) -> bool {
        self.detail.as_deref() == Some(detail.name())
    }

    fn of(event: &Event) -> Option<Self> {
        let source = event.source.as_ref().and_then(|it| it.component.as_deref());
        let component = source
            .or(event.reporting_component.as_deref())
            .unwrap_or_default();
        let reason = event.reason.as_deref()?;
        if !is_keyrail(component) && !KUBERNETES_REASONS.contains(&reason) {
            return None;
        }
        let message = event.message.as_deref()?;
        let split = message
            .strip_prefix("volume ")
            .and_then(|rest| rest.split_once(": "));
        let (volume, message) = match split.filter(|(volume, _)| !volume.contains(' ')) {
            Some((volume, rest)) => (Some(output::cut(volume, LONGEST_WORD)), rest),
            None => (None, message),
        };
        let series = event
            .series
            .as_ref()
            .and_then(|it| it.last_observed_time.as_ref());
        let times = [
            series.map(|time| time.0),
            event.last_timestamp.as_ref().map(|time| time.0),
            event
                .metadata
                .creation_timestamp
                .as_ref()
                .map(|time| time.0),
        ];
        Some(Self {
            uid: event.involved_object.uid.clone().unwrap_or_default(),
            component: output::cut(component, LONGEST_WORD),
            is_warning: event.type_.as_deref() == Some("Warning"),
            reason: output::cut(reason, LONGEST_WORD),
            detail: event
                .annotations()
                .get(DETAIL)
                .map(|it| output::cut(it, LONGEST_WORD)),
            volume,
            message: output::cut(message, LONGEST_MESSAGE),
            time: times.into_iter().flatten().next()?,
        })
    }

    pub fn is_keyrails(&self) -> bool {
        is_keyrail(&self.component)
    }
}

fn is_keyrail(component: &str) -> bool {
    component.starts_with("keyrail-")
}

/// By the kind and name of their object, and then newest first.
#[derive(Clone, Default)]
pub struct Events(Arc<HashMap<(String, String), Vec<Reported>>>);

impl Events {
    /// One list for the namespace. The API server has no index by object, so a list for each Pod
    /// would read them all each time.
    pub async fn of(cluster: &Cluster, namespace: &str) -> Result<Self, CallError> {
        let read = async {
            let keep = |event: Event| {
                let reported = Reported::of(&event)?;
                // Times are whole seconds. Within one, the order of writing decides.
                let version = event
                    .metadata
                    .resource_version
                    .and_then(|it| it.parse::<u64>().ok());
                let object = event.involved_object;
                Some((object.kind.zip(object.name)?, version, reported))
            };
            let params = ListParams::default();
            let mut all = cluster
                .scan(cluster.within(namespace), &params, keep)
                .await?;
            all.sort_by_key(|(_, version, event)| Reverse((event.time, *version)));
            let mut events = HashMap::<_, Vec<_>>::new();
            for (object, _, event) in all {
                let kept = events.entry(object).or_default();
                if kept.len() < MOST_FOR_ONE_OBJECT {
                    kept.push(event);
                }
            }
            Ok(Self(Arc::new(events)))
        };
        cluster.remember(namespace.to_owned(), read).await
    }

    pub fn by_name(&self, kind: &str, name: &str) -> impl Iterator<Item = &Reported> + use<'_> {
        self.0
            .get(&(kind.to_owned(), name.to_owned()))
            .into_iter()
            .flatten()
    }

    /// Those of this very object, and not of an earlier one with its name.
    pub fn about(&self, kind: &str, object: &ObjectMeta) -> Vec<Reported> {
        self.by_name(kind, object.name.as_deref().unwrap_or_default())
            .filter(|event| Some(&event.uid) == object.uid.as_ref())
            .cloned()
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{NOW, object};

    fn read(component: &str, reason: &str, message: &str) -> Option<Reported> {
        Reported::of(&object(json!({
            "metadata": {},
            "involvedObject": {},
            "source": {"component": component},
            "reason": reason,
            "message": message,
            "lastTimestamp": NOW,
        })))
    }

    #[test]
    fn only_events_that_can_explain_a_volume_are_kept() {
        assert!(read("kubelet", "Pulled", "").is_none());
        assert!(read("kubelet", "FailedMount", "").is_some());
        let event = read("keyrail-csi-node", "Any", "volume tls: a: b").unwrap();
        assert_eq!(
            (event.volume.as_deref(), &*event.message),
            (Some("tls"), "a: b")
        );
    }

    #[test]
    fn a_forged_event_cannot_steer_or_flood_the_terminal() {
        let forged = format!(
            "\u{1b}]0;x\u{7}\u{9b}2J\u{202e}\n$ rm{}",
            "é".repeat(100_000)
        );
        let event = read("keyrail-csi-node", &forged, &forged).unwrap();
        assert!(event.message.starts_with(" ]0;x  2J  $ rmé"), "{event:?}");
        assert_eq!(event.message.chars().count(), LONGEST_MESSAGE + "...".len());
        assert_eq!(event.reason.chars().count(), LONGEST_WORD + "...".len());
    }
}
