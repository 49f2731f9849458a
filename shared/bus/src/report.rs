//! Sends and receives reports, which nobody answers.

use async_nats::SubscribeError;
use futures::{Stream, StreamExt};
use keyrail_messages::{decode, reports::Report};

use crate::Bus;

impl Bus {
    /// Sends a report, best effort. Nothing may depend on its arrival.
    pub async fn report<R: Report>(&self, report: &R) {
        if let (Ok(()), Ok(payload)) = (self.ensure_connected(), serde_json::to_vec(report)) {
            let _ = self
                .client
                .publish(R::TOPIC.report_subject(), payload.into())
                .await;
        }
    }

    /// Subscribes to reports of one kind. One that this release cannot read is skipped.
    pub async fn reports<R: Report>(
        &self,
    ) -> Result<impl Stream<Item = R> + Unpin + use<R>, SubscribeError> {
        let messages = self.client.subscribe(R::TOPIC.report_subject()).await?;
        Ok(messages.filter_map(|message| std::future::ready(decode(&message.payload).ok())))
    }
}
