//! The admission webhooks: routing, and the parsing and answering of AdmissionReviews.

mod hold;
mod intake;
mod policies;
mod postgres;
pub mod probe;
mod workload;

use std::{collections::HashMap, future::ready, sync::Arc, time::Instant};

use axum::{
    Json, Router,
    extract::{self, Path},
    routing::post,
};
use base64::prelude::{BASE64_STANDARD, Engine};
use keyrail_api::gate::Action;
use keyrail_kube::{Key, json::prune_and_parse};
use serde::Deserialize;
use serde_json::{Value, json};

use self::intake::{Intake, Received, Rejection};
use crate::{gate::Gate, subject::Subject, tokens, verdict::Verdict};

#[derive(Deserialize)]
struct Review<T> {
    request: T,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AdmissionRequest {
    uid: String,
    kind: RequestKind,
    namespace: String,
    dry_run: bool,
    object: Value,
    old_object: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RequestKind {
    group: String,
    version: String,
    kind: String,
}

struct Request {
    subject: Subject,
    /// The object before an update. Null for a creation.
    old: Value,
    is_dry_run: bool,
    /// The name of the CreationGate whose webhook was called, if it was a CreationGate's.
    webhook_policy: Option<String>,
}

#[derive(Default)]
struct Response {
    warnings: Vec<String>,
    /// The HTTP status, and the message.
    denial: Option<(u16, String)>,
    /// The JSON patch that holds a Pod or a `postgresql`.
    patch: Option<Value>,
}

impl Response {
    fn warn(warnings: impl IntoIterator<Item = String>) -> Self {
        Self {
            warnings: warnings.into_iter().collect(),
            ..Self::default()
        }
    }

    fn deny(mut self, verdict: &Verdict) -> Self {
        self.denial = Some(match verdict.is_certain() {
            true => (
                403,
                format!("{verdict}. Supply what is missing, and try again"),
            ),
            false => (503, format!("{verdict}. Try again")),
        });
        self
    }

    fn outcome(&self) -> &'static str {
        match self {
            Self {
                denial: Some(_), ..
            } => "denied",
            Self { patch: Some(_), .. } => "held",
            _ if self.warnings.is_empty() => "admitted",
            _ => "warned",
        }
    }

    fn into_review(self, uid: &str) -> Value {
        // The API server drops a warning that has a control character.
        let warnings: Vec<_> = self
            .warnings
            .iter()
            .map(|warning| warning.replace(char::is_control, " "))
            .collect();
        let mut response =
            json!({"uid": uid, "allowed": self.denial.is_none(), "warnings": warnings});
        if let Some((code, message)) = self.denial {
            response["status"] = json!({"code": code, "message": message});
        }
        if let Some(patch) = self.patch {
            response["patchType"] = "JSONPatch".into();
            response["patch"] = BASE64_STANDARD.encode(patch.to_string()).into();
        }
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
    }
}

#[derive(Clone, Copy)]
enum Hook {
    Hold,
    Check,
    Workload,
    CreationGate,
    Postgresql,
    PostgresStatefulSet,
}

pub fn routes(gate: Arc<Gate>) -> Router {
    let paths = [
        ("/hold", Hook::Hold),
        ("/hold/{policy}", Hook::Hold),
        ("/check/{policy}", Hook::Check),
        ("/workload", Hook::Workload),
        ("/creationgate", Hook::CreationGate),
        ("/postgresql", Hook::Postgresql),
        ("/postgres-statefulset", Hook::PostgresStatefulSet),
    ];
    let intake = Intake::default();
    let mut router = Router::new().route(probe::PATH, post(probe::answer));
    for (path, hook) in paths {
        let (gate, intake) = (gate.clone(), intake.clone());
        let handler = move |Path(mut parts): Path<HashMap<String, String>>, call| async move {
            handle(hook, &gate, &intake, parts.remove("policy"), call)
                .await
                .map(Json)
        };
        router = router.route(&format!("{}{{token}}{path}", tokens::PREFIX), post(handler));
    }
    router.fallback(move || ready(intake::refuse_stranger(&gate)))
}

async fn handle(
    hook: Hook,
    gate: &Gate,
    intake: &Intake,
    webhook_policy: Option<String>,
    call: extract::Request,
) -> Result<Value, Rejection> {
    let Received {
        uid,
        body,
        reservation,
    } = intake.receive(gate, call).await?;
    let busy = || "its namespace sends too many large objects at once: try again".to_owned();
    Ok(
        match reservation
            .as_ref()
            .ok_or_else(busy)
            .and_then(|_| prune_and_parse(body).map_err(|cause| cause.to_string()))
        {
            Ok(Review { request }) => review(hook, gate, webhook_policy, request).await,
            Err(cause) => unchecked(gate, webhook_policy, &cause).into_review(&uid),
        },
    )
}

/// The response for an object that could not be parsed. A policy that denies still denies it, or an
/// oversized object could bypass the policy.
fn unchecked(gate: &Gate, webhook_policy: Option<String>, cause: &str) -> Response {
    let entry = webhook_policy.and_then(|name| gate.policies.get(&Key::global(name)));
    let message = format!("cluster-gate cannot check this object, because {cause}");
    match entry.is_some_and(|entry| {
        entry
            .policy
            .as_ref()
            .is_ok_and(|policy| policy.action == Action::Deny)
    }) {
        true => Response {
            denial: Some((400, message)),
            ..Response::default()
        },
        false => Response::warn([message]),
    }
}

async fn review(
    hook: Hook,
    gate: &Gate,
    webhook_policy: Option<String>,
    sent: AdmissionRequest,
) -> Value {
    let start = Instant::now();
    let RequestKind {
        group,
        version,
        kind,
    } = sent.kind;
    let api_version = if group.is_empty() {
        version
    } else {
        format!("{group}/{version}")
    };
    let request = Request {
        subject: Subject::new(&api_version, &kind, &sent.namespace, sent.object),
        old: sent.old_object,
        is_dry_run: sent.dry_run,
        webhook_policy,
    };
    let response = match hook {
        _ if gate.exempt().contains(&sent.namespace.as_str()) => Response::default(),
        Hook::Hold => hold::review(gate, &request).await,
        Hook::Check => policies::review(gate, &request).await,
        Hook::Workload => workload::review(gate, &request).await,
        Hook::CreationGate => policies::validate(&request),
        Hook::Postgresql => postgres::review_cluster(gate, request).await,
        Hook::PostgresStatefulSet => postgres::review_stateful_set(gate, &request).await,
    };
    gate.metrics
        .observe_admission(response.outcome(), start.elapsed());
    response.into_review(&sent.uid)
}
