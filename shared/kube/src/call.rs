use std::{error::Error, fmt, time::Duration};

use kube::{Api, Resource, ResourceExt, api::PostParams};
use serde::{Serialize, de::DeserializeOwned};

const DEADLINE: Duration = Duration::from_secs(5);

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
    config
        .try_into()
        .map_err(|error: kube::Error| NoCluster(error.to_string()))
}

/// A failed call, in words that are fit for an Event.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    #[error("the API server answered: {message}")]
    Status { code: u16, message: String },
    #[error("the API server cannot be reached: {0}")]
    Unreachable(String),
    /// Without the parser's message, which quotes the object.
    #[error("the API server sent an object that cannot be read")]
    Unreadable,
}

impl CallError {
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Status { code: 404, .. })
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

/// Creates `object`, or if it was read from the API server, replaces exactly the version that was read.
pub async fn save<K>(api: &Api<K>, object: &K) -> Result<K, CallError>
where
    K: Resource + Clone + Serialize + DeserializeOwned + fmt::Debug,
{
    match object.meta().resource_version {
        Some(_) => call(api.replace(&object.name_any(), &PostParams::default(), object)).await,
        None => call(api.create(&PostParams::default(), object)).await,
    }
}
