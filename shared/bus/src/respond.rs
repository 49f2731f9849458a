//! The responder's side of an exchange.

use std::{sync::Arc, time::Duration};

use async_nats::{HeaderMap, Message, SubscribeError};
use bytes::Bytes;
use futures::StreamExt;
use keyrail_runtime::CancellationToken;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;
use zeroize::Zeroizing;

use crate::{Bus, MAX_MESSAGE, Question, Service, TraceId, credentials, header, seal};

/// Beyond this, questions are turned away. Their callers send them again, perhaps to another replica.
const MAX_IN_HAND: usize = 1024;
/// For a question that carries no files. With `MAX_IN_HAND`, it bounds the memory that they take.
const LONGEST_QUESTION: usize = 64 << 10;
const HEADER_ROOM: usize = 1024;
const LONGEST_WORK: Duration = Duration::from_secs(10);
const FAREWELL: Duration = Duration::from_secs(2);

enum Reply {
    Answer(Vec<u8>),
    Fault(String),
    /// The question was seen before.
    Nothing,
}

impl Bus {
    /// Answers questions until `stop`, and then finishes those in hand.
    pub async fn serve<Q, F>(
        &self,
        stop: &CancellationToken,
        answer: impl Fn(Q) -> F + Send + Sync + 'static,
    ) -> Result<(), SubscribeError>
    where
        Q: Question,
        F: Future<Output = Q::Answer> + Send,
    {
        let answer = Arc::new(answer);
        self.respond(Q::SERVICE, stop, move |message| {
            let answer = answer.clone();
            async move { in_json(&message.payload, &*answer).await.map_or_else(Reply::Fault, Reply::Answer) }
        })
        .await
    }

    /// The same for sealed questions.
    pub async fn serve_sealed<Q, F>(
        &self,
        stop: &CancellationToken,
        answer: impl Fn(Q) -> F + Send + Sync + 'static,
    ) -> Result<(), SubscribeError>
    where
        Q: Question,
        F: Future<Output = Q::Answer> + Send,
    {
        let shared = Arc::new((answer, seal::Opener::default(), self.credentials.clone()));
        self.respond(Q::SERVICE, stop, move |message| {
            let shared = shared.clone();
            async move {
                let (answer, opener, directory) = &*shared;
                let reply = async {
                    let keys =
                        credentials::read(directory, credentials::SEALING_KEYS).map_err(|error| error.to_string())?;
                    let inbox = message.reply.as_deref().unwrap_or_default();
                    let (question, answer_key) = match opener.open(&keys, inbox, &message.payload) {
                        Err(seal::Error::Replayed) => return Ok(Reply::Nothing),
                        opened => opened.map_err(|error| error.to_string())?,
                    };
                    let plain = Zeroizing::new(in_json(&question, answer).await?);
                    answer_key.seal(&plain).map(Reply::Answer).map_err(|error| error.to_string())
                };
                reply.await.unwrap_or_else(Reply::Fault)
            }
        })
        .await
    }

    async fn respond<F>(
        &self,
        service: Service,
        stop: &CancellationToken,
        reply_to: impl Fn(Message) -> F,
    ) -> Result<(), SubscribeError>
    where
        F: Future<Output = Reply> + Send + 'static,
    {
        let mut questions = self.client.queue_subscribe(service.wildcard(), self.identity.to_string()).await?;
        let in_hand = TaskTracker::new();
        while let Some(message) = stop.run_until_cancelled(questions.next()).await.flatten() {
            let Some(inbox) = message.reply.clone().filter(|inbox| service.may_answer(&message.subject, inbox)) else {
                tracing::warn!(subject = %message.subject, "ignored a question that names another's inbox");
                continue;
            };
            let mut headers = HeaderMap::new();
            headers.insert(header::ANSWERS, header::digest(&message.payload));
            if let Some(refusal) = refusal(service, message.payload.len(), in_hand.len()) {
                self.turned_away.inc();
                headers.insert(header::FAULT, refusal);
                let _ = self.client.publish_with_headers(inbox, headers, Bytes::new()).await;
                continue;
            }
            let time_left = header::get(&message, header::TIME_LEFT).and_then(|millis| millis.parse().ok());
            let time_left = time_left.map_or(LONGEST_WORK, Duration::from_millis).min(LONGEST_WORK);
            let parent = header::get(&message, header::TRACE).map(str::to_owned);
            let span = tracing::info_span!("answer", service = service.name(), trace = tracing::field::Empty);
            let (client, reply) = (self.client.clone(), reply_to(message));
            let work = async move {
                let reply = match reply.await {
                    Reply::Answer(payload) if payload.len() > MAX_MESSAGE - HEADER_ROOM => {
                        Reply::Fault(format!("the answer is over {} MiB", MAX_MESSAGE >> 20))
                    }
                    reply => reply,
                };
                let payload = match reply {
                    Reply::Answer(payload) => payload,
                    Reply::Fault(fault) => {
                        headers.insert(header::FAULT, fault.replace(['\r', '\n'], " "));
                        Vec::new()
                    }
                    Reply::Nothing => return,
                };
                if let Err(error) = client.publish_with_headers(inbox, headers, payload.into()).await {
                    tracing::warn!(%error, "cannot send an answer");
                }
            };
            in_hand.spawn(TraceId::follow_from(parent.as_deref(), span, timeout(time_left, work)));
        }
        drop(questions);
        in_hand.close();
        in_hand.wait().await;
        let _ = timeout(FAREWELL, self.client.flush()).await;
        Ok(())
    }
}

fn refusal(service: Service, length: usize, in_hand: usize) -> Option<String> {
    if length > LONGEST_QUESTION && !matches!(service, Service::Sync | Service::Keytab) {
        return Some(format!("the question is over {} KiB", LONGEST_QUESTION >> 10));
    }
    (in_hand >= MAX_IN_HAND).then(|| "it has too many questions in hand: give it more replicas or CPU".to_owned())
}

async fn in_json<Q: Question, F: Future<Output = Q::Answer>>(
    question: &[u8],
    answer: &impl Fn(Q) -> F,
) -> Result<Vec<u8>, String> {
    // The parser's own message would quote the question, which may hold a token.
    let question = serde_json::from_slice(question).map_err(|_| "the question cannot be read")?;
    serde_json::to_vec(&answer(question).await).map_err(|error| error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_oversized_question_or_one_too_many_is_turned_away() {
        for (service, length, in_hand, words) in [
            (Service::Issue, LONGEST_QUESTION, MAX_IN_HAND - 1, ""),
            (Service::Issue, LONGEST_QUESTION + 1, 0, "over 64 KiB"),
            (Service::Sync, MAX_MESSAGE, 0, ""),
            (Service::Sync, 1, MAX_IN_HAND, "too many"),
        ] {
            let refusal = refusal(service, length, in_hand).unwrap_or_default();
            assert!(refusal.contains(words) && refusal.is_empty() == words.is_empty(), "{refusal:?}");
        }
    }
}
