//! Answers AdmissionReviews.

mod hold;
mod policies;
mod postgres;
mod workload;

use std::{sync::Arc, time::Instant};

use axum::{
    Json, Router,
    extract::{Path, State},
    routing::post,
};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{gate::Gate, subject::Subject, verdict::Verdict};

#[derive(Deserialize)]
struct Review {
    request: Sent,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Sent {
    uid: String,
    kind: SentKind,
    namespace: String,
    dry_run: bool,
    object: Value,
    old_object: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SentKind {
    group: String,
    version: String,
    kind: String,
}

struct Request {
    subject: Subject,
    /// Null for a creation.
    old: Value,
    is_dry_run: bool,
    /// The CreationGate whose webhook this is.
    called_for: Option<String>,
}

#[derive(Default)]
struct Answer {
    warnings: Vec<String>,
    /// The HTTP status, and the message.
    denial: Option<(u16, String)>,
    /// The JSON patch that holds a Pod.
    patch: Option<Value>,
}

impl Answer {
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
    let add = |router: Router<_>, (path, hook)| {
        router.route(
            path,
            post(move |gate, policy, review| review_at(hook, gate, policy, review)),
        )
    };
    paths.into_iter().fold(Router::new(), add).with_state(gate)
}

async fn review_at(
    hook: Hook,
    State(gate): State<Arc<Gate>>,
    policy: Option<Path<String>>,
    Json(Review { request: sent }): Json<Review>,
) -> Json<Value> {
    let (
        start,
        SentKind {
            group,
            version,
            kind,
        },
    ) = (Instant::now(), sent.kind);
    let api_version = if group.is_empty() {
        version
    } else {
        format!("{group}/{version}")
    };
    let request = Request {
        subject: Subject::new(&api_version, &kind, &sent.namespace, sent.object),
        old: sent.old_object,
        is_dry_run: sent.dry_run,
        called_for: policy.map(|Path(name)| name),
    };
    let answer = match hook {
        _ if gate.exempt().contains(&sent.namespace.as_str()) => Answer::default(),
        Hook::Hold => hold::review(&gate, &request).await,
        Hook::Check => policies::review(&gate, &request).await,
        Hook::Workload => workload::review(&gate, &request).await,
        Hook::CreationGate => policies::validate(&request),
        Hook::Postgresql => postgres::review_cluster(&gate, request).await,
        Hook::PostgresStatefulSet => postgres::review_stateful_set(&gate, &request).await,
    };
    gate.metrics.admitted(answer.outcome(), start.elapsed());
    Json(answer.into_review(&sent.uid))
}
