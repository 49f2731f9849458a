//! A class's state, for a user who may not read SecretClasses.
//!
//! The catalogs say whether a class can serve. The words for why not come from the Pod's Events or
//! the gate's condition, which quote the issuer.

use k8s_openapi::api::core::v1::Pod;
use keyrail_api::{class_catalog::ClassSummary, gate::POD_CONDITION};
use keyrail_kube::CallError;
use keyrail_volume::{Detail, ObjectName, Reason};
use kube::ResourceExt;

use super::absent;
use crate::{
    classes,
    cluster::{Cluster, condition},
    events::Reported,
    output::Finding,
};

/// What the Pod has been told of its class.
pub enum Said<'a> {
    Nothing,
    Event(&'a Reported),
    Gate(&'a str),
}

impl<'a> Said<'a> {
    pub fn of(pod: &'a Pod, class: &ObjectName, obstacle: Option<&'a Reported>) -> Self {
        let from_gate = || {
            let (_, message) = condition(pod, POD_CONDITION).filter(|(is_met, _)| !is_met)?;
            let before = format!(
                "SecretClass {class} cannot serve namespace {}: ",
                pod.namespace()?
            );
            let (_, rest) = message.split_once(&before)?;
            Some(
                rest.split_once(" (needed by ")
                    .map_or(rest, |(cause, _)| cause),
            )
        };
        match (obstacle, from_gate()) {
            (Some(event), _) => Self::Event(event),
            (None, Some(cause)) => Self::Gate(cause),
            (None, None) => Self::Nothing,
        }
    }
}

/// The class if it can serve `namespace`, and else the fault.
pub async fn look_up(
    cluster: &Cluster,
    name: &ObjectName,
    namespace: &str,
    said: &Said<'_>,
) -> Result<Result<ClassSummary, Finding>, CallError> {
    let classes = classes::from_catalogs(cluster, namespace).await?;
    let class = classes.into_iter().find(|it| it.name == name.as_str());
    Ok(judge(name, namespace, class, said))
}

fn judge(
    name: &ObjectName,
    namespace: &str,
    class: Option<ClassSummary>,
    said: &Said<'_>,
) -> Result<ClassSummary, Finding> {
    let fix = format!("kubectl keyrail classes -n {namespace}");
    let reason = match class {
        Some(class) if class.ready || class.reason.is_none() => return Ok(class),
        class => class.and_then(|class| class.reason),
    };
    let quoted = match (said, &reason) {
        (Said::Gate(cause), _) => Some(*cause),
        (Said::Event(event), Some(reason)) if event.reason == *reason => {
            Some(event.message.as_str())
        }
        (Said::Event(event), None) => {
            let fits = [
                Reason::WaitingForClass,
                Reason::NotAllowed,
                Reason::InvalidClass,
            ]
            .into_iter()
            .any(|it| event.is(it));
            fits.then_some(event.message.as_str())
        }
        _ => None,
    };
    let is_absent = match said {
        Said::Event(event) => event.has(Detail::NoSuchClass),
        // A Pod's condition has no place for data.
        Said::Gate(cause) => cause.contains("no such SecretClass exists"),
        Said::Nothing => false,
    };
    let cause = match (quoted, reason) {
        (_, None) if is_absent => return Err(absent(name, &fix)),
        (Some(cause), _) => cause.to_owned(),
        (None, Some(reason)) => format!("SecretClass {name} is not ready: {reason}"),
        (None, None) => {
            format!("SecretClass {name} does not exist, or namespace {namespace} cannot use it")
        }
    };
    Err(Finding::stuck("class", cause, fix))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::object;

    #[test]
    fn an_event_gives_the_words_only_if_the_catalog_agrees_with_it() {
        let absent = "no such SecretClass exists";
        for (listed, reason, message, cause) in [
            (Some("Serving"), "WaitingForCa", "old", None),
            (Some("WaitingForCa"), "WaitingForCa", "no CA", Some("no CA")),
            (
                Some("CaLost"),
                "WaitingForClass",
                absent,
                Some("SecretClass a is not ready: CaLost"),
            ),
            (
                None,
                "WaitingForClass",
                absent,
                Some("SecretClass a does not exist"),
            ),
            (None, "NotAllowed", "not you", Some("not you")),
            (
                None,
                "Throttled",
                "later",
                Some("SecretClass a does not exist, or namespace shop cannot use it"),
            ),
        ] {
            let class = listed.map(|it| {
                object(json!({"name": "a", "backend": "", "ready": it == "Serving", "reason": it}))
            });
            let event = Reported {
                reason: reason.to_owned(),
                message: message.to_owned(),
                detail: (message == absent).then(|| Detail::NoSuchClass.name().to_owned()),
                ..Reported::default()
            };
            let fault = judge(&"a".parse().unwrap(), "shop", class, &Said::Event(&event)).err();
            assert_eq!(
                fault.map(|it| it.detail).as_deref(),
                cause,
                "{listed:?} {reason}"
            );
        }
    }
}
