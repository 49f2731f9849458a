//! The caller's side of an exchange.

use std::time::Duration;

use async_nats::{HeaderMap, StatusCode};
use bytes::Bytes;
use futures::StreamExt;
use keyrail_volume::{Notice, Reason};
use tokio::time::{Instant, sleep_until, timeout_at};
use zeroize::Zeroizing;

use crate::{
    Bus, Identity, Question, TraceId, admission::Priority, credentials, header, seal,
    transport::Outgoing,
};

/// A frozen member of a queue group still gets its share of questions and never answers. So a
/// question is sent again after this long, or after a tenth of its timeout if that is longer.
const FIRST_RESEND: Duration = Duration::from_millis(200);
/// Long enough for a busy responder to answer or refuse the copies that it has.
const RESEND_WHEN_BUSY: Duration = Duration::from_secs(1);

/// Why a question got no answer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AskError {
    /// There is no connection to NATS, for the reason given.
    #[error("the bus is down: {0}")]
    BusDown(String),
    /// NATS says that no replica of the responder is subscribed.
    #[error("no {0} is on the bus: check its Pods in Keyrail's namespace")]
    Nobody(Identity),
    /// The timeout passed without an answer.
    #[error("the {0} does not answer: check its Pods and those of NATS in Keyrail's namespace")]
    Silence(Identity),
    /// The responder refused every copy of the question, to shed load.
    #[error("the {0} has more questions than it can answer in time: give it more replicas or CPU")]
    Busy(Identity),
    /// A message could not be sent or read, or the responder reported a fault.
    #[error("the exchange with the {0} failed: {1}")]
    Fault(Identity, String),
    /// The key to seal the question to cannot be read.
    #[error(transparent)]
    NoCredentials(#[from] credentials::NoCredentials),
}

impl From<AskError> for Notice {
    fn from(error: AskError) -> Self {
        Self::new(Reason::KeyrailUnavailable, error)
    }
}

impl Bus {
    /// Asks without sealing, so NATS can read the exchange. Waits for at most `time_limit`.
    pub async fn ask<Q: Question>(
        &self,
        question: &Q,
        time_limit: Duration,
    ) -> Result<Q::Answer, AskError> {
        let payload = serde_json::to_vec(question).map_err(fault::<Q>)?;
        let (inbox, open) = (self.new_inbox(), |answer: &[u8]| Some(decode::<Q>(answer)));
        self.exchange::<Q>(inbox, payload.into(), time_limit, Priority::Normal, open)
            .await
    }

    /// Asks so that only the responder can read the question, and only we can read the answer.
    pub async fn ask_sealed<Q: Question>(
        &self,
        question: &Q,
        time_limit: Duration,
    ) -> Result<Q::Answer, AskError> {
        self.sealed(question, time_limit, Priority::Normal).await
    }

    /// Like [`Self::ask_sealed`], for a question that can wait. A responder that falls behind
    /// refuses it early, with [`AskError::Busy`].
    pub async fn ask_sealed_unless_busy<Q: Question>(
        &self,
        question: &Q,
        time_limit: Duration,
    ) -> Result<Q::Answer, AskError> {
        self.sealed(question, time_limit, Priority::CanWait).await
    }

    async fn sealed<Q: Question>(
        &self,
        question: &Q,
        time_limit: Duration,
        priority: Priority,
    ) -> Result<Q::Answer, AskError> {
        let key_file = match Q::SERVICE.responder() {
            Identity::KeytabMaker => credentials::KEYTAB_MAKER_KEY,
            _ => credentials::ISSUER_KEY,
        };
        let responder = credentials::read(&self.credentials, key_file)?;
        let plain = Zeroizing::new(serde_json::to_vec(question).map_err(fault::<Q>)?);
        let inbox = self.new_inbox();
        let (sealed, answer_key) = seal::seal(&responder, &inbox, &plain).map_err(fault::<Q>)?;
        let open = |answer: &[u8]| Some(decode::<Q>(&answer_key.open(answer).ok()?));
        self.exchange::<Q>(inbox, sealed.into(), time_limit, priority, open)
            .await
    }

    fn new_inbox(&self) -> String {
        format!("{}.{:032x}", self.identity.inbox(), fastrand::u128(..))
    }

    /// Resends `question` until `open` finds an answer in a reply. A provisional answer counts only
    /// if no other comes in time. Gives up early once a busy responder has refused every copy.
    async fn exchange<Q: Question>(
        &self,
        inbox: String,
        question: Bytes,
        time_limit: Duration,
        priority: Priority,
        open: impl Fn(&[u8]) -> Option<Result<Q::Answer, AskError>>,
    ) -> Result<Q::Answer, AskError> {
        self.ensure_connected()?;
        let service = Q::SERVICE;
        let (deadline, responder, digest) = (
            Instant::now() + time_limit,
            service.responder(),
            header::digest(&question),
        );
        let (mut provisional, mut failure) = (None, AskError::Silence(responder));
        let attempts = async {
            let unsent =
                |error: &dyn std::error::Error| AskError::Fault(responder, error.to_string());
            let mut answers = self
                .transport
                .subscribe(inbox.clone(), None)
                .await
                .map_err(|error| unsent(&error))?;
            let (mut resend_at, mut pause) = (Instant::now(), FIRST_RESEND.max(time_limit / 10));
            let (mut sent, mut refused) = (0, 0);
            loop {
                if Instant::now() >= resend_at {
                    let priority = if sent > 0 { Priority::Repeat } else { priority };
                    let sending = self.transport.publish(Outgoing {
                        subject: service.subject(self.identity),
                        reply: Some(inbox.clone()),
                        headers: headers(deadline, priority),
                        payload: question.clone(),
                    });
                    sending.await.map_err(|error| unsent(&error))?;
                    sent += 1;
                    (resend_at, pause) = (Instant::now() + pause, pause * 3 / 2);
                }
                let message = tokio::select! {
                    biased;
                    Some(message) = answers.next() => message,
                    () = sleep_until(resend_at) => continue,
                };
                if message.status == Some(StatusCode::NO_RESPONDERS) {
                    return Err(AskError::Nobody(responder));
                }
                if header::get(&message, header::ANSWERS) != Some(&digest) {
                    continue;
                }
                if let Some(fault) = header::get(&message, header::FAULT) {
                    // A refusal is not final while another copy may still be answered.
                    match header::get(&message, header::BUSY) {
                        None => failure = AskError::Fault(responder, fault.to_owned()),
                        Some(_) if refused + 1 == sent => return Err(AskError::Busy(responder)),
                        Some(_) => {
                            (refused, resend_at) = (refused + 1, Instant::now() + RESEND_WHEN_BUSY)
                        }
                    }
                } else if let Some(answer) = open(&message.payload).transpose()? {
                    if !Q::is_provisional(&answer) {
                        return Ok(answer);
                    }
                    provisional = Some(answer);
                }
            }
        };
        let outcome = timeout_at(deadline, attempts).await;
        let outcome = outcome.unwrap_or_else(|_| provisional.ok_or(failure));
        let labels = [
            ("service", service.name()),
            (
                "outcome",
                if outcome.is_ok() {
                    "answered"
                } else {
                    "unanswered"
                },
            ),
        ];
        self.questions
            .get_or_create(&labels)
            .observe((Instant::now() + time_limit - deadline).as_secs_f64());
        outcome
    }
}

fn headers(deadline: Instant, priority: Priority) -> HeaderMap {
    let mut headers = HeaderMap::new();
    headers.insert(
        header::TIME_LEFT,
        deadline
            .duration_since(Instant::now())
            .as_millis()
            .to_string(),
    );
    headers.insert(header::TRACE, TraceId::header());
    match priority {
        Priority::Repeat => headers.insert(header::REPEAT, "true"),
        Priority::CanWait => headers.insert(header::CAN_WAIT, "true"),
        Priority::Normal => {}
    }
    headers
}

fn decode<Q: Question>(answer: &[u8]) -> Result<Q::Answer, AskError> {
    keyrail_messages::decode(answer).map_err(|error| fault::<Q>(format_args!("its answer {error}")))
}

fn fault<Q: Question>(cause: impl ToString) -> AskError {
    AskError::Fault(Q::SERVICE.responder(), cause.to_string())
}
