//! Authenticates a webhook call and limits its memory, before it is parsed. The body of an
//! unauthenticated call is never read.

use std::{sync::Arc, time::Duration};

use axum::{
    body::{Bytes, HttpBody, to_bytes},
    extract::Request,
    http::StatusCode,
};
use keyrail_fair::{Budget, Reservation};
use serde::Deserialize;
use tokio::{sync::Semaphore, time::timeout};

use super::Review;
use crate::{gate::Gate, tokens};

/// A review has an object and its predecessor, and the API server takes none over 3 MiB.
const MAX_BODY_BYTES: usize = 8 << 20;
/// Only a few bodies above this size are read at a time. The memory budget is per namespace, and
/// cannot apply until the body has been read.
const LARGE_BODY_BYTES: u64 = 128 << 10;
const MAX_LARGE_READS: usize = 4;
/// Well within the webhooks' timeout.
const PERMIT_TIMEOUT: Duration = Duration::from_secs(2);
/// Bytes for all reviews in progress. One namespace can use 96 MiB of them.
const MEMORY_BUDGET: u64 = 144 << 20;
/// A parsed review can take this many times its length in memory.
const PARSED_SIZE_FACTOR: u64 = 50;
/// The most memory that parsing one review may take.
const MAX_PARSED_BYTES: u64 = 32 << 20;

pub type Rejection = (StatusCode, &'static str);

#[derive(Clone)]
pub struct Intake {
    large_reads: Arc<Semaphore>,
    budget: Budget,
}

pub struct Received {
    pub uid: String,
    pub body: Bytes,
    /// `None` if the namespace has used up its memory budget.
    pub reservation: Option<Reservation>,
}

#[derive(Deserialize)]
pub struct Envelope {
    pub uid: String,
    #[serde(default)]
    namespace: String,
}

impl Default for Intake {
    fn default() -> Self {
        Self {
            large_reads: Arc::new(Semaphore::new(MAX_LARGE_READS)),
            budget: Budget::new(MEMORY_BUDGET),
        }
    }
}

/// Counts and answers a call that has no accepted token.
pub fn refuse_stranger(gate: &Gate) -> Rejection {
    gate.metrics.unauthenticated.inc();
    (
        StatusCode::FORBIDDEN,
        "cluster-gate answers only the API server",
    )
}

impl Intake {
    pub async fn receive(&self, gate: &Gate, call: Request) -> Result<Received, Rejection> {
        let token = tokens::in_path(call.uri().path());
        if !token.is_some_and(|it| gate.tokens.contains(&it, gate.configurations.tokens())) {
            return Err(refuse_stranger(gate));
        }
        let is_large = call
            .body()
            .size_hint()
            .upper()
            .is_none_or(|length| length > LARGE_BODY_BYTES);
        let permit = timeout(
            PERMIT_TIMEOUT,
            self.large_reads.acquire_many(is_large.into()),
        )
        .await;
        let _permit = permit.map_err(|_| {
            (
                StatusCode::SERVICE_UNAVAILABLE,
                "cluster-gate is busy with large objects",
            )
        })?;
        let body = to_bytes(call.into_body(), MAX_BODY_BYTES).await;
        let body = body.map_err(|_| {
            (
                StatusCode::PAYLOAD_TOO_LARGE,
                "the review is over 8 MiB, or was cut off",
            )
        })?;
        let Review {
            request: Envelope { uid, namespace },
        } = serde_json::from_slice(&body)
            .map_err(|_| (StatusCode::BAD_REQUEST, "it is no AdmissionReview"))?;
        let reservation = self
            .budget
            .reserve(
                &namespace,
                (body.len() as u64 * PARSED_SIZE_FACTOR).min(MAX_PARSED_BYTES),
            )
            .ok();
        Ok(Received {
            uid,
            body,
            reservation,
        })
    }
}
