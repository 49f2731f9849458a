//! Sends and receives reports, which nobody answers.

use futures::{Stream, StreamExt};
use keyrail_messages::{decode, reports::Report};

use crate::{Bus, transport::TransportError};

impl Bus {
    /// Sends a report, best effort. Nothing may depend on its arrival.
    pub async fn report<R: Report>(&self, report: &R) {
        if let Ok(payload) = serde_json::to_vec(report) {
            self.notify(R::TOPIC.report_subject(), payload.into()).await;
        }
    }

    /// Subscribes to reports of one kind. One that this release cannot read is skipped.
    pub async fn reports<R: Report>(
        &self,
    ) -> Result<impl Stream<Item = R> + Unpin + use<R>, TransportError> {
        let messages = self
            .transport
            .subscribe(R::TOPIC.report_subject(), None)
            .await?;
        Ok(messages.filter_map(|message| std::future::ready(decode(&message.payload).ok())))
    }
}
