//! The responder's side of an exchange.

use std::{sync::Arc, time::Duration};

use async_nats::{HeaderMap, Message, Subject};
use futures::StreamExt;
use keyrail_runtime::CancellationToken;
use prometheus_client::metrics::counter::Counter;
use tokio::{sync::Semaphore, time::timeout};
use tokio_util::task::TaskTracker;
use zeroize::Zeroizing;

use crate::{
    Bus, MAX_MESSAGE, Question, Service, TraceId,
    admission::{self, Deadlines, Priority, Refusal, Turns},
    credentials, header, seal,
    transport::{Outgoing, Transport, TransportError},
};

const HEADER_ROOM: usize = 1024;
const FAREWELL: Duration = Duration::from_secs(2);

enum Reply {
    Answer(Vec<u8>),
    Fault(String),
    Refused(Refusal),
    /// The question was seen before, or its caller has gone.
    Nothing,
}

/// The way back to a question's caller.
struct ReturnPath {
    transport: Arc<dyn Transport>,
    inbox: Subject,
    digest: String,
    is_repeat: bool,
    turned_away: Counter,
}

impl ReturnPath {
    async fn send(self, reply: Reply) {
        let mut headers = HeaderMap::new();
        headers.insert(header::ANSWERS, self.digest);
        let answer = match reply {
            Reply::Answer(payload) if payload.len() <= MAX_MESSAGE - HEADER_ROOM => Ok(payload),
            Reply::Answer(_) => Err(format!("the answer is over {} MiB", MAX_MESSAGE >> 20)),
            Reply::Fault(fault) => Err(fault),
            Reply::Refused(refusal) => {
                // A repeat is refused even by a replica that keeps up.
                self.turned_away.inc_by((!self.is_repeat).into());
                if refusal == Refusal::Busy {
                    headers.insert(header::BUSY, "true");
                }
                Err(refusal.to_string())
            }
            Reply::Nothing => return,
        };
        let payload = answer.unwrap_or_else(|fault| {
            headers.insert(header::FAULT, fault.replace(['\r', '\n'], " "));
            Vec::new()
        });
        let message = Outgoing {
            subject: self.inbox.to_string(),
            reply: None,
            headers,
            payload: payload.into(),
        };
        if let Err(error) = self.transport.publish(message).await {
            tracing::warn!(%error, "cannot send an answer");
        }
    }
}

impl Bus {
    /// Answers questions until `stop` is cancelled, and then finishes those in progress.
    pub async fn serve<Q, F>(
        &self,
        stop: &CancellationToken,
        answer: impl Fn(Q) -> F + Send + Sync + 'static,
    ) -> Result<(), TransportError>
    where
        Q: Question,
        F: Future<Output = Q::Answer> + Send,
    {
        let answer = Arc::new(answer);
        self.respond(Q::SERVICE, stop, move |message| {
            let answer = answer.clone();
            async move {
                in_json(&message.payload, &*answer)
                    .await
                    .map_or_else(Reply::Fault, Reply::Answer)
            }
        })
        .await
    }

    /// Like [`Self::serve`], for questions sent with [`Self::ask_sealed`].
    pub async fn serve_sealed<Q, F>(
        &self,
        stop: &CancellationToken,
        answer: impl Fn(Q) -> F + Send + Sync + 'static,
    ) -> Result<(), TransportError>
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
                    let keys = credentials::read(directory, credentials::SEALING_KEYS)
                        .map_err(|error| error.to_string())?;
                    let inbox = message.reply.as_deref().unwrap_or_default();
                    let (question, answer_key) = match opener.open(&keys, inbox, &message.payload) {
                        Err(seal::Error::Replayed) => return Ok(Reply::Nothing),
                        opened => opened.map_err(|error| error.to_string())?,
                    };
                    let plain = Zeroizing::new(in_json(&question, answer).await?);
                    answer_key
                        .seal(&plain)
                        .map(Reply::Answer)
                        .map_err(|error| error.to_string())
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
    ) -> Result<(), TransportError>
    where
        F: Future<Output = Reply> + Send + 'static,
    {
        let mut questions = self
            .transport
            .subscribe(service.wildcard(), Some(self.identity.to_string()))
            .await?;
        let (in_hand, room) = (
            TaskTracker::new(),
            Arc::new(Semaphore::new(admission::MAX_BYTES_IN_HAND)),
        );
        let turns = Turns::new();
        while let Some(message) = stop.run_until_cancelled(questions.next()).await.flatten() {
            let Some(inbox) = message
                .reply
                .clone()
                .filter(|inbox| service.may_answer(&message.subject, inbox))
            else {
                tracing::warn!(subject = %message.subject, "ignored a question that names another's inbox");
                continue;
            };
            let (digest, is_repeat) = (
                header::digest(&message.payload),
                header::get(&message, header::REPEAT).is_some(),
            );
            let back = ReturnPath {
                transport: self.transport.clone(),
                inbox,
                digest,
                is_repeat,
                turned_away: self.turned_away.clone(),
            };
            let length = message.payload.len();
            let admitted = admission::admit(service, length, in_hand.len());
            let room = match admitted.and_then(|()| admission::find_room(&room, length)) {
                Ok(room) => room,
                Err(refusal) => {
                    back.send(Reply::Refused(refusal)).await;
                    continue;
                }
            };
            let time_left =
                header::get(&message, header::TIME_LEFT).and_then(|millis| millis.parse().ok());
            let priority = match header::get(&message, header::CAN_WAIT) {
                _ if is_repeat => Priority::Repeat,
                Some(_) => Priority::CanWait,
                None => Priority::Normal,
            };
            let deadlines = Deadlines::new(service, time_left.map(Duration::from_millis), priority);
            let parent = header::get(&message, header::TRACE).map(str::to_owned);
            let span = tracing::info_span!(
                "answer",
                service = service.name(),
                trace = tracing::field::Empty
            );
            let (turns, reply) = (turns.clone(), deadlines.run(reply_to(message)));
            let work = async move {
                let _room = room;
                turns.wait().await;
                back.send(
                    reply
                        .await
                        .map_or_else(Reply::Refused, |reply| reply.unwrap_or(Reply::Nothing)),
                )
                .await;
            };
            in_hand.spawn(TraceId::follow_from(parent.as_deref(), span, work));
        }
        drop(questions);
        in_hand.close();
        // With the bus down, answers would wait for ever for room in the client's queue.
        let _ = timeout(admission::LONGEST_WORK, in_hand.wait()).await;
        let _ = timeout(FAREWELL, self.transport.flush()).await;
        Ok(())
    }
}

async fn in_json<Q: Question, F: Future<Output = Q::Answer>>(
    question: &[u8],
    answer: &impl Fn(Q) -> F,
) -> Result<Vec<u8>, String> {
    let question =
        keyrail_messages::decode(question).map_err(|error| format!("the question {error}"))?;
    serde_json::to_vec(&answer(question).await).map_err(|error| error.to_string())
}
