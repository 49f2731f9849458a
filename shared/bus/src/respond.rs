//! The responder's side of an exchange.

use std::{sync::Arc, time::Duration};

use async_nats::{HeaderMap, Message, SubscribeError};
use futures::StreamExt;
use keyrail_runtime::CancellationToken;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;
use zeroize::Zeroizing;

use crate::{Bus, MAX_MESSAGE, Question, Service, TraceId, credentials, header, seal};

/// Beyond this, questions are dropped. Their callers send them again, perhaps to another replica.
const MAX_IN_HAND: usize = 1024;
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
            if in_hand.len() >= MAX_IN_HAND {
                continue;
            }
            let time_left = header::get(&message, header::TIME_LEFT).and_then(|millis| millis.parse().ok());
            let time_left = time_left.map_or(LONGEST_WORK, Duration::from_millis).min(LONGEST_WORK);
            let parent = header::get(&message, header::TRACE).map(str::to_owned);
            let span = tracing::info_span!("answer", service = service.name(), trace = tracing::field::Empty);
            let mut headers = HeaderMap::new();
            headers.insert(header::ANSWERS, header::digest(&message.payload));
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

async fn in_json<Q: Question, F: Future<Output = Q::Answer>>(
    question: &[u8],
    answer: &impl Fn(Q) -> F,
) -> Result<Vec<u8>, String> {
    // The parser's own message would quote the question, which may hold a token.
    let question = serde_json::from_slice(question).map_err(|_| "the question cannot be read")?;
    serde_json::to_vec(&answer(question).await).map_err(|error| error.to_string())
}
