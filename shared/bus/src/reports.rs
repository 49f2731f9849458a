//! What binaries say of their own state. A report is advice, never authority.

use async_nats::SubscribeError;
use futures::{Stream, StreamExt};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Bus, subjects::Topic};

pub trait Report: Serialize + DeserializeOwned {
    const TOPIC: Topic;
}

/// From the conversion-webhook that holds the Lease.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ConversionState {
    pub lease_holder: String,
    /// What is wrong with the CRD or its stored objects.
    pub trouble: Option<String>,
}

impl Report for ConversionState {
    const TOPIC: Topic = Topic::ConversionState;
}

impl Bus {
    /// Sends a report, if it can. Nothing may depend on its arrival.
    pub async fn report<R: Report>(&self, report: &R) {
        if let (Ok(()), Ok(payload)) = (self.ensure_connected(), serde_json::to_vec(report)) {
            let _ = self
                .client
                .publish(R::TOPIC.report_subject(), payload.into())
                .await;
        }
    }

    pub async fn reports<R: Report>(
        &self,
    ) -> Result<impl Stream<Item = R> + Unpin + use<R>, SubscribeError> {
        let messages = self.client.subscribe(R::TOPIC.report_subject()).await?;
        Ok(messages.filter_map(|message| {
            std::future::ready(serde_json::from_slice(&message.payload).ok())
        }))
    }
}
