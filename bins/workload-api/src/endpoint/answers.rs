//! Counts an answer's bytes until the client has taken them. A call's permit ends with its handler,
//! and a client that grants no window could otherwise park any number of answers here.

use std::sync::Arc;

use bytes::Bytes;
use futures::TryStreamExt;
use http_body_util::{BodyStream, StreamBody};
use keyrail_fair::Reservation;
use tonic::{Status, body::Body, codegen::Body as _};

use crate::limits::PodLimits;

/// How many bytes of an answer count as one unit of work.
const UNIT: usize = 1024;

struct Held {
    bytes: Bytes,
    _reservation: Reservation,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

pub fn counted(body: Body, limits: Arc<PodLimits>) -> Body {
    // An error has only headers, and clients expect the stream to end with them.
    if body.is_end_stream() {
        return body;
    }
    let frames = BodyStream::new(body).and_then(move |frame| {
        let limits = limits.clone();
        async move {
            let Some(length) = frame.data_ref().map(Bytes::len) else {
                return Ok(frame);
            };
            let reservation = limits.reserve_answer(length);
            let _reservation =
                reservation.map_err(|limit| Status::resource_exhausted(limit.to_string()))?;
            limits
                .pace((length / UNIT).try_into().unwrap_or(u32::MAX))
                .await;
            Ok(frame.map_data(|bytes| {
                Bytes::from_owner(Held {
                    bytes,
                    _reservation,
                })
            }))
        }
    });
    Body::new(StreamBody::new(frames))
}

#[cfg(test)]
mod tests {
    use http_body_util::{BodyExt, Full};
    use serde_json::json;

    use super::*;
    use crate::limits::Limits;

    #[tokio::test(start_paused = true)]
    async fn answers_that_are_not_taken_stop_at_the_namespaces_share() {
        let pod = json!({"namespace": "shop", "name": "web", "uid": "1"});
        let limits = Limits::default().of(&serde_json::from_value(pod).unwrap());
        let large = Bytes::from(vec![0; 1 << 20]);
        let answer = async || {
            let mut body = counted(Body::new(Full::new(large.clone())), limits.clone());
            body.frame().await.unwrap()
        };
        let mut parked = Vec::new();
        while let Ok(frame) = answer().await {
            parked.push(frame);
            assert!(parked.len() <= 512);
        }
        parked.pop();
        assert!(answer().await.is_ok());
    }
}
