//! Lists and watches that parse each object separately, so that one bad object cannot stop them.

use std::{fmt, marker::PhantomData, pin::Pin, time::Duration};

use futures::{AsyncBufRead, AsyncBufReadExt};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::{
    Api, Client, Resource,
    api::{GetParams, ListParams, WatchParams},
    core::{Request, Status},
    runtime::watcher,
};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::time::{Instant, timeout_at};

use crate::{
    CallError, Key, call,
    json::{self, Splitter, Unreadable},
};

/// The API server is asked to end each watch after this long. A watch that does not end reveals a
/// dead connection.
const WATCH_SECONDS: std::ops::Range<u32> = 24..30;
/// How long to wait for a watch that is due to end, or for the rest of an event.
const WATCH_GRACE: Duration = Duration::from_secs(5);
/// The longest silence within a list.
const LIST_TIMEOUT: Duration = Duration::from_secs(30);

/// An object, or why it cannot be read.
pub struct Item<K> {
    /// Which object it is. This is known even if the rest cannot be read.
    pub identity: Identity,
    /// The parsed object.
    pub object: Result<K, Unreadable>,
}

/// The part of an object that the API server itself has checked or written.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Identity {
    api_version: Option<String>,
    kind: Option<String>,
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    namespace: String,
    name: String,
    uid: Option<String>,
    resource_version: String,
    #[serde(rename = "continue")]
    next_page: String,
}

impl Identity {
    /// For a list, the token of its next page, if it has one.
    pub fn next_page(&self) -> Option<&str> {
        Some(self.metadata.next_page.as_str()).filter(|token| !token.is_empty())
    }

    /// The object's namespace and name.
    pub fn key(&self) -> Key {
        Key::new(&self.metadata.namespace, &self.metadata.name)
    }

    /// The object's UID.
    pub fn uid(&self) -> Option<&str> {
        self.metadata.uid.as_deref()
    }

    pub(crate) fn version(&self) -> &str {
        &self.metadata.resource_version
    }

    pub(crate) fn reference(&self) -> ObjectReference {
        ObjectReference {
            api_version: self.api_version.clone(),
            kind: self.kind.clone(),
            namespace: Some(self.metadata.namespace.clone())
                .filter(|namespace| !namespace.is_empty()),
            name: Some(self.metadata.name.clone()),
            uid: self.metadata.uid.clone(),
            ..ObjectReference::default()
        }
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {}",
            self.kind.as_deref().unwrap_or("object"),
            self.key()
        )
    }
}

pub(crate) enum Event<K> {
    Applied(Item<K>),
    Deleted(Identity),
    Bookmark(Identity),
}

/// Reads the objects of one kind.
pub struct Reader<K> {
    client: Client,
    request: Request,
    kind: PhantomData<fn() -> K>,
}

impl<K: Resource + DeserializeOwned> Reader<K> {
    /// Reads from the same namespace as `api`, or from all if `api` does.
    pub fn new(api: Api<K>) -> Self {
        Self {
            request: Request::new(api.resource_url()),
            client: api.into_client(),
            kind: PhantomData,
        }
    }

    pub(crate) fn url(&self) -> &str {
        &self.request.url_path
    }

    /// One object, or `None` if it does not exist.
    pub async fn get(&self, name: &str) -> Result<Option<Result<K, Unreadable>>, CallError> {
        let request = self
            .request
            .get(name, &GetParams::default())
            .map_err(kube::Error::BuildRequest)?;
        match call(self.client.request_text(request)).await {
            Err(error) if error.is_not_found() => Ok(None),
            text => Ok(Some(json::parse(text?.as_bytes()))),
        }
    }

    /// Goes through every page, and returns the version from which a watch can follow.
    pub async fn list(
        &self,
        params: &ListParams,
        mut each: impl FnMut(Item<K>),
    ) -> Result<String, CallError> {
        let mut params = params.clone();
        loop {
            let list = self.page(&params, &mut each).await?;
            if list.metadata.next_page.is_empty() {
                return Ok(list.metadata.resource_version);
            }
            params.continue_token = Some(list.metadata.next_page);
        }
    }

    /// Goes through the first page only, and returns the list's own metadata.
    pub async fn page(
        &self,
        params: &ListParams,
        mut each: impl FnMut(Item<K>),
    ) -> Result<Identity, CallError> {
        let request = if K::metadata_api() {
            self.request.list_metadata(params)
        } else {
            self.request.list(params)
        };
        let opening = self
            .client
            .request_stream(request.map_err(kube::Error::BuildRequest)?);
        let body = within(Instant::now() + LIST_TIMEOUT, opening).await??;
        let mut objects = Objects {
            body: Box::pin(body),
            splitter: Splitter::of_items(),
        };
        // The items of Kubernetes' own kinds do not say what they are. Their list does, before
        // them.
        let mut list: Option<Result<Identity, CallError>> = None;
        while let Some(object) = objects.next(|| Instant::now() + LIST_TIMEOUT).await? {
            let list = list
                .get_or_insert_with(|| identify(&[objects.splitter.envelope(), b"]}"].concat()));
            let mut identity: Identity = identify(&object)?;
            if let (None, Ok(list)) = (&identity.kind, list) {
                identity.api_version.clone_from(&list.api_version);
                identity.kind = list
                    .kind
                    .as_ref()
                    .map(|kind| kind.trim_end_matches("List").to_owned());
            }
            each(Item {
                identity,
                object: json::parse(&object),
            });
        }
        identify(objects.splitter.envelope())
    }

    pub(crate) async fn watch(
        &self,
        config: &watcher::Config,
        from: &str,
    ) -> Result<Watch<K>, CallError> {
        let seconds = fastrand::u32(WATCH_SECONDS);
        let params = WatchParams {
            label_selector: config.label_selector.clone(),
            field_selector: config.field_selector.clone(),
            timeout: Some(seconds),
            ..WatchParams::default()
        };
        let request = match K::metadata_api() {
            true => self.request.watch_metadata(&params, from),
            false => self.request.watch(&params, from),
        };
        let body = call(
            self.client
                .request_stream(request.map_err(kube::Error::BuildRequest)?),
        )
        .await?;
        Ok(Watch {
            objects: Objects {
                body: Box::pin(body),
                splitter: Splitter::of_events(),
            },
            ends: Instant::now() + Duration::from_secs(seconds.into()),
            kind: PhantomData,
        })
    }
}

pub(crate) struct Watch<K> {
    objects: Objects,
    ends: Instant,
    kind: PhantomData<fn() -> K>,
}

#[derive(Deserialize)]
struct Wrapped<T> {
    #[serde(rename = "type")]
    change: String,
    object: T,
}

impl<K: DeserializeOwned> Watch<K> {
    /// `None` when the API server has ended the watch.
    pub async fn next(&mut self) -> Result<Option<Event<K>>, CallError> {
        let ends = self.ends;
        let Some(text) = self
            .objects
            .next(|| ends.max(Instant::now()) + WATCH_GRACE)
            .await?
        else {
            return Ok(None);
        };
        let Wrapped {
            change,
            object: identity,
        } = identify(&text)?;
        Ok(Some(match change.as_str() {
            "DELETED" => Event::Deleted(identity),
            "BOOKMARK" => Event::Bookmark(identity),
            "ERROR" => {
                return Err(
                    kube::Error::Api(identify::<Wrapped<Box<Status>>>(&text)?.object).into(),
                );
            }
            _ => Event::Applied(Item {
                identity,
                object: json::parse(&text).map(|it: Wrapped<K>| it.object),
            }),
        }))
    }
}

/// Reads a few fields, and skips the rest without recursion or allocation. It fails only if the
/// text was cut off.
fn identify<T: DeserializeOwned>(text: &[u8]) -> Result<T, CallError> {
    serde_json::from_slice(text).map_err(|_| CallError::Unreadable)
}

struct Objects {
    body: Pin<Box<dyn AsyncBufRead + Send>>,
    splitter: Splitter,
}

impl Objects {
    async fn next(&mut self, deadline: impl Fn() -> Instant) -> Result<Option<Vec<u8>>, CallError> {
        loop {
            let arrived = within(deadline(), self.body.fill_buf()).await?;
            let arrived = arrived.map_err(|error| CallError::Unreachable(error.to_string()))?;
            if arrived.is_empty() {
                return Ok(None);
            }
            let mut rest = arrived;
            let object = self.splitter.next(&mut rest);
            let used = arrived.len() - rest.len();
            self.body.consume_unpin(used);
            if object.is_some() {
                return Ok(object);
            }
        }
    }
}

async fn within<T>(deadline: Instant, step: impl Future<Output = T>) -> Result<T, CallError> {
    timeout_at(deadline, step)
        .await
        .map_err(|_| CallError::Unreachable("the connection has gone silent".to_owned()))
}
