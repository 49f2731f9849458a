//! Answers [probes](keyrail_api::gate::probe). The answer tells nothing, so it takes no token.

use std::time::Duration;

use axum::{Json, body::to_bytes, extract::Request, http::StatusCode};
use keyrail_api::gate::probe::{ANSWERED, LABEL};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{
    Response, Review,
    intake::{Envelope, Rejection},
};

pub const PATH: &str = "/probe";
/// Anyone may call, so little is read. This has room for a user in a thousand groups.
const MAX_BODY_BYTES: usize = 64 << 10;
const READ_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn answer(call: Request) -> Result<Json<Value>, Rejection> {
    let body = timeout(READ_TIMEOUT, to_bytes(call.into_body(), MAX_BODY_BYTES)).await;
    let review: Review<Envelope> = body
        .ok()
        .and_then(|body| serde_json::from_slice(&body.ok()?).ok())
        .ok_or((StatusCode::BAD_REQUEST, "it is no probe"))?;
    let patch = json!([{"op": "add", "path": "/metadata/labels", "value": {LABEL: ANSWERED}}]);
    let response = Response {
        patch: Some(patch),
        ..Response::default()
    };
    Ok(Json(response.into_review(&review.request.uid)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_small_review_is_answered() {
        let review = |uid: &str| json!({"request": {"uid": uid}}).to_string();
        let call = async |body: String| answer(Request::new(body.into())).await;
        assert_eq!(call(review("1")).await.unwrap()["response"]["uid"], "1");
        for body in [review(&"1".repeat(MAX_BODY_BYTES)), "{}".to_owned()] {
            assert_eq!(call(body).await.unwrap_err().0, StatusCode::BAD_REQUEST);
        }
    }
}
