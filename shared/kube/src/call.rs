use std::{error::Error, fmt, time::Duration};

use http_body_util::BodyExt;
use kube::{
    Api, Resource, ResourceExt,
    api::PostParams,
    client::{ClientBuilder, DynBody},
};
use serde::{Serialize, de::DeserializeOwned};
use tower::util::MapResponseLayer;

use crate::json::Pruner;

const DEADLINE: Duration = Duration::from_secs(5);

/// Neither a kubeconfig nor a Pod's ServiceAccount gives a usable client.
#[derive(Debug, thiserror::Error)]
#[error("cannot find a cluster: run in a Pod with a ServiceAccount, or set KUBECONFIG ({0})")]
pub struct NoCluster(String);

/// A client for the cluster of `KUBECONFIG`, or else the one that we run in.
pub async fn connect() -> Result<kube::Client, NoCluster> {
    let mut config = kube::Config::infer()
        .await
        .map_err(|error| NoCluster(error.to_string()))?;
    // Callers retry, and know how long they can afford to.
    config.default_retry = false;
    config.connect_timeout = Some(DEADLINE);
    client(config).map_err(|error| NoCluster(error.to_string()))
}

/// A client whose every JSON response is [pruned](Pruner) before it is parsed.
pub fn client(config: kube::Config) -> kube::Result<kube::Client> {
    let prune = |response: http::Response<Box<DynBody>>| {
        let kind = response.headers().get(http::header::CONTENT_TYPE);
        let mut pruner = kind
            .is_some_and(|kind| kind.as_bytes().starts_with(b"application/json"))
            .then(Pruner::default);
        response.map(|body| {
            body.map_frame(move |frame| match &mut pruner {
                Some(pruner) => frame.map_data(|data| pruner.prune(&data).into()),
                None => frame,
            })
        })
    };
    Ok(ClientBuilder::try_from(config)?
        .with_layer(&MapResponseLayer::new(prune))
        .build())
}

/// A failed call, in words that are fit for an Event.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    /// The API server answered with an error.
    #[error("the API server answered: {message}")]
    Status {
        /// The HTTP status code.
        code: u16,
        /// The API server's explanation.
        message: String,
    },
    /// The connection failed or timed out. A write may still have taken effect.
    #[error("the API server cannot be reached: {0}")]
    Unreachable(String),
    /// The response cannot be parsed. The parser's message is left out, since it quotes the object.
    #[error("the API server sent an object that cannot be read")]
    Unreadable,
}

impl CallError {
    /// The object, or its whole kind, does not exist.
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Status { code: 404, .. })
    }

    /// The API server is gone, or in no state to answer.
    pub fn is_outage(&self) -> bool {
        matches!(
            self,
            Self::Unreachable(_)
                | Self::Status {
                    code: 429 | 500..,
                    ..
                }
        )
    }

    /// Someone else changed or created the object first.
    pub fn is_conflict(&self) -> bool {
        matches!(self, Self::Status { code: 409, .. })
    }
}

impl From<kube::Error> for CallError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Status {
                code: status.code,
                message: status.message,
            },
            kube::Error::SerdeError(_) => Self::Unreadable,
            other => {
                let causes =
                    std::iter::successors(Some(&other as &dyn Error), |&error| error.source());
                Self::Unreachable(causes.last().map(ToString::to_string).unwrap_or_default())
            }
        }
    }
}

/// Makes a request with a deadline. The client itself would wait for minutes.
pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, CallError> {
    let answer = tokio::time::timeout(DEADLINE, request).await;
    Ok(answer.map_err(|_| CallError::Unreachable(format!("no answer in {DEADLINE:?}")))??)
}

/// Creates `object`, or if it was read from the API server, replaces exactly the version that was
/// read.
pub async fn save<K>(api: &Api<K>, object: &K) -> Result<K, CallError>
where
    K: Resource + Clone + Serialize + DeserializeOwned + fmt::Debug,
{
    // Our copy's managed fields are pruned. If a request has none, the API server keeps its own.
    let mut object = object.clone();
    object.meta_mut().managed_fields = None;
    match object.meta().resource_version {
        Some(_) => call(api.replace(&object.name_any(), &PostParams::default(), &object)).await,
        None => call(api.create(&PostParams::default(), &object)).await,
    }
}
