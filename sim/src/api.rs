//! A stand-in for the API server. It takes any kind, and validates and authorizes nothing.

mod request;
mod selector;
mod store;

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{TryStreamExt, stream};
use http::{Method, Response, StatusCode};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use keyrail_messages::issue::AUDIENCE;
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};

use self::{request::Request, store::Outcome};
pub use self::{
    selector::Selector,
    store::{Name, Store, timestamp},
};
use crate::reach::{Line, Reach};

const LATENCY: Duration = Duration::from_millis(1);
/// A watch of an object with this name waits for its first list.
pub const SLOW_OBJECT: &str = "slow";
const SLOW_LIST: Duration = Duration::from_secs(3);
/// A node's token is this and the node's name.
pub const TOKEN_PREFIX: &str = "token-of-";

type Body = UnsyncBoxBody<Bytes, io::Error>;

/// A client whose requests go to `store`, as far as `line` lets them.
pub fn client(store: &Arc<Store>, line: Line) -> kube::Client {
    let store = store.clone();
    let service = tower::service_fn(move |request| serve(store.clone(), line.clone(), request));
    kube::Client::new(service, "default")
}

async fn serve(
    store: Arc<Store>,
    line: Line,
    request: http::Request<kube::client::Body>,
) -> io::Result<Response<Body>> {
    sleep(LATENCY).await;
    pass(&line).await?;
    let (head, body) = request.into_parts();
    let body = body.collect_bytes().await.map_err(io::Error::other)?;
    let outcome = match Request::parse(&head, &body) {
        Some(request) if request.watch.is_some() => return Ok(Watch::start(store, line, request)),
        Some(request) if request.method == Method::GET && request.name.name.is_empty() => {
            if request.selector.names(SLOW_OBJECT) {
                sleep(SLOW_LIST).await;
            }
            return Ok(whole(StatusCode::OK, list(&store, &request)));
        }
        Some(request) => perform(&store, &request),
        None => Err(StatusCode::NOT_FOUND),
    };
    Ok(match outcome {
        Ok(object) => whole(StatusCode::OK, object.to_string()),
        Err(code) => whole(code, status(code).to_string()),
    })
}

async fn pass(line: &Line) -> io::Result<()> {
    let reach = *line.borrow();
    match reach {
        Reach::Open => Ok(()),
        Reach::Refused => Err(io::ErrorKind::ConnectionRefused.into()),
        Reach::Silent => std::future::pending().await,
    }
}

fn perform(store: &Store, request: &Request) -> Outcome {
    let Request { name, body, .. } = request;

    match (request.method.as_str(), request.subresource.as_str()) {
        ("POST", _) if name.plural == "tokenreviews" => Ok(Arc::new(review(body))),
        ("POST", "eviction") => store
            .evict(name, &body["deleteOptions"]["preconditions"]["uid"])
            .map(|_| Arc::new(status(StatusCode::CREATED))),
        ("POST", _) => store.create(name, body.clone()),
        ("GET", _) => store.get(name).ok_or(StatusCode::NOT_FOUND),
        ("PUT", _) => store.replace(name, body.clone()),
        ("DELETE", _) => store.delete(name),
        ("PATCH", _) if request.is_apply && store.get(name).is_none() => {
            store.create(name, body.clone())
        }
        ("PATCH", _) => store.patch(name, body.clone()),
        _ => Err(StatusCode::METHOD_NOT_ALLOWED),
    }
}

fn review(review: &Value) -> Value {
    let token = review["spec"]["token"].as_str().unwrap_or_default();
    let status = token.strip_prefix(TOKEN_PREFIX).map(|node| {
        let user = json!({
            "username": "system:serviceaccount:keyrail-system:csi-node",
            "extra": {"authentication.kubernetes.io/node-name": [node]},
        });
        json!({"authenticated": true, "audiences": [AUDIENCE], "user": user})
    });
    json!({"metadata": {}, "spec": {}, "status": status})
}

fn list(store: &Store, request: &Request) -> String {
    let items = store.list(&request.name.plural, &request.selector);
    let items: Vec<_> = items.iter().map(ToString::to_string).collect();
    // Readers rely on the items coming last.
    format!(
        r#"{{"kind":"List","metadata":{{"resourceVersion":"{}"}},"items":[{}]}}"#,
        store.version(),
        items.join(",")
    )
}

struct Watch {
    store: Arc<Store>,
    line: Line,
    request: Request,
    changes: watch::Receiver<()>,
    sent_version: u64,
    ends: Instant,
}

impl Watch {
    fn start(store: Arc<Store>, line: Line, request: Request) -> Response<Body> {
        let (sent_version, time) = request.watch.unwrap_or_default();
        let watch = Self {
            changes: store.changes(&request.name.plural),
            ends: Instant::now() + time,
            store,
            line,
            request,
            sent_version,
        };
        let texts = stream::try_unfold(Some(watch), async |watch| match watch {
            Some(watch) => watch.next().await.map(Some),
            None => Ok(None),
        });
        let frames = texts.map_ok(|text| Frame::data(Bytes::from(text)));
        Response::new(StreamBody::new(frames).boxed_unsync())
    }

    /// The next events, and the watch unless they end it.
    async fn next(mut self) -> io::Result<(String, Option<Self>)> {
        loop {
            pass(&self.line).await?;
            let Request { name, selector, .. } = &self.request;
            let Some(events) = self.store.events(&name.plural, selector, self.sent_version) else {
                return Ok((event("ERROR", &status(StatusCode::GONE)), None));
            };
            self.sent_version = self.store.version();
            if !events.is_empty() {
                let text = events.iter().map(|(kind, object)| event(kind, object));
                return Ok((text.collect(), Some(self)));
            }
            if Instant::now() >= self.ends {
                let mark = json!({"metadata": {"resourceVersion": self.sent_version.to_string()}});
                return Ok((event("BOOKMARK", &mark), None));
            }
            tokio::select! {
                _ = self.changes.changed() => sleep(LATENCY).await,
                Ok(()) = self.line.changed() => {}
                () = sleep_until(self.ends) => {}
            }
        }
    }
}

fn event(kind: &str, object: &Value) -> String {
    format!("{{\"type\":\"{kind}\",\"object\":{object}}}\n")
}

fn status(code: StatusCode) -> Value {
    let reason = code.canonical_reason().unwrap_or_default();
    let outcome = if code.is_success() {
        "Success"
    } else {
        "Failure"
    };
    json!({"kind": "Status", "status": outcome, "code": code.as_u16(), "reason": reason.replace(' ', ""), "message": reason})
}

fn whole(code: StatusCode, text: String) -> Response<Body> {
    let body = Full::new(Bytes::from(text)).map_err(|never| match never {});
    let mut response = Response::new(body.boxed_unsync());
    *response.status_mut() = code;
    response
}
