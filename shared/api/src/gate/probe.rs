//! Finds out whether the API server can call cluster-gate, by making it try.
//!
//! The probe is the dry run of an Event in Keyrail's namespace, so the gate needs no further right
//! for it. A webhook selects it by its label and changes that label. That webhook fails closed, so
//! the API server says why a call failed. Its path has no token, so those words may be shown.

use k8s_openapi::api::core::v1::{Event, ObjectReference};
use keyrail_kube::CallError;
use kube::{
    Api, Client, ResourceExt,
    api::{ObjectMeta, PostParams},
};

/// The name of the mutating webhook that answers probes.
pub const WEBHOOK: &str = "probe.gate.keyrail.dev";
/// The label that marks a probe.
pub const LABEL: &str = "keyrail.dev/gate-probe";
/// The value that the gate gives to [`LABEL`].
pub const ANSWERED: &str = "answered";

/// Sends a probe to the gate that is installed in `namespace`. Nothing is stored.
pub async fn send(client: &Client, namespace: &str) -> kube::Result<Event> {
    let event = Event {
        metadata: ObjectMeta {
            name: Some("cluster-gate.probe".to_owned()),
            labels: Some([(LABEL.to_owned(), "asked".to_owned())].into()),
            ..ObjectMeta::default()
        },
        involved_object: ObjectReference {
            namespace: Some(namespace.to_owned()),
            ..ObjectReference::default()
        },
        ..Event::default()
    };
    let dry_run = PostParams {
        dry_run: true,
        ..PostParams::default()
    };
    let events = Api::namespaced(client.clone(), namespace);
    events.create(&dry_run, &event).await
}

/// What a probe has shown.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The API server called the gate, and got an answer.
    Reached,
    /// Its call failed.
    Unreachable {
        /// What is in the way.
        obstacle: Obstacle,
        /// The API server's own words. They vary from one call to the next.
        error: String,
    },
    /// No call was made, for this reason.
    Inconclusive(String),
}

impl Outcome {
    /// Reads the result of [`send`].
    pub fn of(result: Result<Event, CallError>) -> Self {
        let error = match result {
            Ok(event) if event.labels().get(LABEL).is_some_and(|it| it == ANSWERED) => {
                return Self::Reached;
            }
            Ok(_) => {
                return Self::Inconclusive(format!(
                    "the webhook {WEBHOOK} is not registered, or leaves out Keyrail's namespace"
                ));
            }
            Err(error) => error.to_string(),
        };
        match error.split_once(&format!("failed calling webhook {WEBHOOK:?}: ")) {
            None => Self::Inconclusive(error),
            Some((_, cause)) => Self::Unreachable {
                obstacle: Obstacle::of(cause),
                error: cause.to_owned(),
            },
        }
    }
}

/// Why the API server's call of a webhook fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Obstacle {
    /// The webhook's Service is missing, or has no ready Pod.
    NoEndpoints,
    /// The API server does not trust the certificate that it is shown.
    Certificate,
    /// The call is dropped or refused on its way.
    Network,
}

impl Obstacle {
    /// Sorts an error of the API server's webhook client, which has nothing but its text.
    pub fn of(error: &str) -> Self {
        let says = |words| error.contains(words);
        if says("no endpoints available") || (says("service \"") && says("not found")) {
            Self::NoEndpoints
        } else if says("x509: ") {
            Self::Certificate
        } else {
            Self::Network
        }
    }

    /// The cause and the fix, for a webhook whose Pods listen on `port`.
    pub fn advice(self, port: u16) -> String {
        match self {
            Self::NoEndpoints => {
                "its Service is missing, or has no ready Pod: see what its Pods' /readyz says"
                    .to_owned()
            }
            Self::Certificate => {
                "its certificate is not trusted: see its log, and let nothing else write its caBundle"
                    .to_owned()
            }
            Self::Network => format!(
                "calls get no answer: open TCP {port} from the control plane to its Pods, \
                 or use the component host-network if the control plane has no route to Pods"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Obstacle::*, *};

    fn failed(webhook: &str, cause: &str) -> Outcome {
        let message = format!(
            "Internal error occurred: failed calling webhook \"{webhook}\": failed to call webhook: {cause}"
        );
        Outcome::of(Err(CallError::Status { code: 500, message }))
    }

    #[test]
    fn a_failed_call_is_sorted_by_its_fix() {
        for (cause, expected) in [
            ("context deadline exceeded", Network),
            ("dial tcp 10.0.0.1:10250: connection refused", Network),
            ("Address is not allowed", Network),
            ("no endpoints available for service \"gate\"", NoEndpoints),
            ("service \"cluster-gate\" not found", NoEndpoints),
            ("x509: certificate signed by unknown authority", Certificate),
        ] {
            let outcome = failed(WEBHOOK, cause);
            assert!(
                matches!(outcome, Outcome::Unreachable { obstacle, .. } if obstacle == expected),
                "{outcome:?}"
            );
        }
    }

    #[test]
    fn only_an_answer_of_the_gate_counts_as_reached() {
        let labelled = |value: &str| {
            let mut event = Event::default();
            event.labels_mut().insert(LABEL.into(), value.into());
            Outcome::of(Ok(event))
        };
        assert_eq!(labelled(ANSWERED), Outcome::Reached);
        for outcome in [
            labelled("asked"),
            failed("other.example.com", "context deadline exceeded"),
            Outcome::of(Err(CallError::Unreachable("no answer in 5s".into()))),
        ] {
            assert!(matches!(outcome, Outcome::Inconclusive(_)), "{outcome:?}");
        }
    }
}
