//! What one volume's socket serves: the Pod's SVID, or why it has none.

use std::{fmt, sync::Arc, time::Duration};

use futures::{Stream, stream};
use jiff::Timestamp;
use keyrail_node::issuer::NotServed;
use keyrail_volume::{Notice, ObjectName, PodId, Reason};
use tokio::{sync::watch, time::timeout};
use tonic::{Code, Status};

use crate::{
    context::Context,
    limits::{Exceeded, PodLimits},
    svid::Svid,
};

/// How long a call waits for the first SVID after a restart. Clients back off after an error.
const FIRST_SVID: Duration = Duration::from_secs(5);

pub struct Identity {
    pub context: Arc<Context>,
    pub pod: PodId,
    pub volume: ObjectName,
    pub limits: Arc<PodLimits>,
    /// Only `renewal` writes it.
    pub state: watch::Sender<State>,
}

#[derive(Clone, Default)]
pub struct State {
    /// The last one, which may have expired.
    pub svid: Option<Arc<Svid>>,
    /// Of the last attempt to get or check it.
    pub failure: Option<Failure>,
    /// How many attempts in a row have failed.
    pub failures: u32,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub cause: Notice,
    /// Asking again will not help until someone changes something.
    pub is_final: bool,
}

impl From<NotServed> for Failure {
    fn from(not_served: NotServed) -> Self {
        let (cause, is_final) = match not_served {
            NotServed::Waiting(cause) => (cause, false),
            NotServed::Refused(cause) => (cause, true),
            NotServed::PodIsDeleting => (
                Notice::new(Reason::Forbidden, "the Pod is being deleted"),
                true,
            ),
        };
        Self { cause, is_final }
    }
}

impl Failure {
    /// The class's policy has shut the Pod out. Every other failure leaves it what it has.
    pub fn withdraws(&self) -> bool {
        self.cause.is(Reason::NotAllowed)
    }

    /// The standard's code for "no identity", or for "not yet". Clients try again after both.
    pub fn code(&self) -> Code {
        if self.is_final || self.withdraws() {
            Code::PermissionDenied
        } else {
            Code::Unavailable
        }
    }
}

impl State {
    /// After an attempt that did not fail.
    pub fn holding(svid: Option<Arc<Svid>>) -> Self {
        Self {
            svid,
            ..Self::default()
        }
    }

    pub fn fail(&mut self, failure: Failure) {
        self.svid.take_if(|_| failure.withdraws());
        self.failure = Some(failure);
        self.failures = self.failures.saturating_add(1);
    }

    /// What a call gets.
    pub fn served(&self, now: Timestamp) -> Result<Arc<Svid>, Status> {
        match (&self.svid, &self.failure) {
            (Some(svid), _) if now < svid.expires_at() => Ok(svid.clone()),
            (_, Some(failure)) => Err(Status::new(failure.code(), &failure.cause.message)),
            (_, None) => Err(Status::unavailable("the issuer has yet to answer")),
        }
    }

    /// Whether a wait of seconds would change nothing.
    fn is_settled(&self) -> bool {
        self.svid.is_some()
            || self
                .failure
                .as_ref()
                .is_some_and(|it| !it.cause.is_transient())
    }
}

impl Identity {
    pub fn new(context: Arc<Context>, pod: &PodId, volume: &ObjectName) -> Self {
        Self {
            limits: context.limits.of(pod),
            context,
            pod: pod.clone(),
            volume: volume.clone(),
            state: watch::Sender::default(),
        }
    }

    pub async fn current(&self) -> Result<Arc<Svid>, Status> {
        let mut state = self.state.subscribe();
        if !state.borrow().is_settled() {
            let _ = timeout(FIRST_SVID, state.wait_for(State::is_settled)).await;
        }
        self.state.borrow().served(Timestamp::now())
    }

    /// The SVID, and then each next one that `differs` from the last that was given. It ends with
    /// an error once there is none. A slow reader skips to the newest.
    pub async fn updates(
        &self,
        differs: fn(&Svid, &Svid) -> bool,
    ) -> Result<impl Stream<Item = Result<Arc<Svid>, Status>> + Send + use<>, Status> {
        self.current().await?;
        let mut state = self.state.subscribe();
        state.mark_changed();
        let start = Some((state, None::<Arc<Svid>>));
        Ok(stream::unfold(start, move |reader| async move {
            let (mut state, last) = reader?;
            loop {
                state.changed().await.ok()?;
                let served = state.borrow_and_update().served(Timestamp::now());
                match served {
                    Ok(svid) if last.as_ref().is_some_and(|last| !differs(last, &svid)) => {}
                    Ok(svid) => return Some((Ok(svid.clone()), Some((state, Some(svid))))),
                    Err(status) => return Some((Err(status), None)),
                }
            }
        }))
    }

    pub fn warn(&self, notice: &Notice) {
        self.context
            .node
            .events
            .warn(&self.pod, &self.volume, notice);
    }

    /// The error for a call, whose cause also becomes an Event. It must not quote a token.
    pub fn refuse(&self, code: Code, cause: impl fmt::Display) -> Status {
        let kind = match code {
            Code::InvalidArgument => "invalid",
            Code::ResourceExhausted => "limit",
            Code::PermissionDenied => "denied",
            _ => "unavailable",
        };
        self.context
            .metrics
            .refusals
            .get_or_create(&[("kind", kind)])
            .inc();
        let may_quote_caller = matches!(code, Code::InvalidArgument | Code::PermissionDenied);
        if !may_quote_caller || self.limits.admit_event() {
            self.warn(&Notice::new(
                Reason::CallRefused,
                format_args!("a call on its socket was refused: {cause}"),
            ));
        }
        Status::new(code, cause.to_string())
    }

    pub fn refuse_as_invalid(&self, cause: impl fmt::Display) -> Status {
        self.refuse(Code::InvalidArgument, cause)
    }

    pub fn refuse_as_over(&self, limit: Exceeded) -> Status {
        self.refuse(Code::ResourceExhausted, limit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::svid::tests::{at, svid};

    #[test]
    fn a_pod_keeps_its_svid_through_every_failure_but_a_ban() {
        let waiting = |reason| NotServed::Waiting(Notice::new(reason, "why"));
        let refused = || NotServed::Refused(Notice::new(Reason::SigningFailed, "why"));
        for (not_served, now, code) in [
            (waiting(Reason::KeyrailUnavailable), 99, None),
            (waiting(Reason::WaitingForClass), 99, None),
            (refused(), 99, None),
            (
                waiting(Reason::KeyrailUnavailable),
                100,
                Some(Code::Unavailable),
            ),
            (refused(), 100, Some(Code::PermissionDenied)),
            (waiting(Reason::NotAllowed), 0, Some(Code::PermissionDenied)),
        ] {
            let mut state = State {
                svid: Some(svid()),
                ..State::default()
            };
            state.fail(not_served.into());
            let status = state.served(at(now)).err();
            assert_eq!(
                status.as_ref().map(Status::code),
                code,
                "{:?}",
                state.failure
            );
            assert!(status.is_none_or(|it| it.message() == "why"));
        }
    }
}
