//! Asks the issuer about the node's classes: on a notification, after a reconnect, and every few
//! minutes in case a notification was lost.

use std::time::Duration;

use futures::StreamExt;
use keyrail_bus::Retries;
use keyrail_messages::{
    classes::ClassChanged,
    follow::{Follow, Followed, VolumeKind},
    svids::Reply,
};
use keyrail_volume::Notice;
use secrecy::SecretString;
use tokio::time::sleep;

use super::{Authenticated, IssuerClient};
use crate::classes::Due;

/// After this many failures in a row, about 10 s, the question no longer gives way to new mounts,
/// since it may be about a stolen CA.
const MOST_POSTPONEMENTS: u32 = 4;

impl IssuerClient {
    /// Keeps [`Self::classes`] current. It never ends.
    pub async fn follow_classes(&self, kind: VolumeKind, every: Duration) {
        let mark_all = || self.classes.mark(|_, _| true);
        let on_notifications = async {
            let Ok(mut changes) = self.bus.reports::<ClassChanged>().await else {
                return;
            };
            while let Some(change) = changes.next().await {
                self.classes.mark(|class, namespace| {
                    *class == change.class
                        && change.namespace.as_ref().is_none_or(|it| it == namespace)
                });
            }
        };
        let on_reconnects = async {
            let mut connections = self.bus.connections();
            while connections.changed().await.is_ok() {
                mark_all();
            }
        };
        let regularly = async {
            // So that nodes that start together do not ask together.
            sleep(every.mul_f64(fastrand::f64())).await;
            loop {
                mark_all();
                sleep(every).await;
            }
        };
        let asking = async {
            let mut retries = Retries::default();
            loop {
                let due = self.classes.next_due().await;
                // On the heap, so that a node at rest does not hold the room for it.
                let answer = Box::pin(self.ask_about(&due, kind, &mut retries)).await;
                if let Err(cause) = &answer
                    && due.unanswered == MOST_POSTPONEMENTS
                {
                    tracing::warn!(%cause, "cannot follow classes, so new trust may be late");
                }
                self.classes.note(&due.uses, answer.ok());
            }
        };
        tokio::join!(on_notifications, on_reconnects, regularly, asking);
    }

    async fn ask_about(
        &self,
        due: &Due,
        kind: VolumeKind,
        retries: &mut Retries,
    ) -> Result<Followed, Notice> {
        let question = Follow {
            token: self.token.read()?,
            kind,
            uses: due.uses.clone(),
            held: due.held.clone(),
        };
        match self
            .send(retries, question, due.unanswered < MOST_POSTPONEMENTS)
            .await?
        {
            Reply::Granted(answer) => Ok(answer),
            Reply::Waiting(cause) | Reply::Refused(cause) => Err(cause),
        }
    }
}

impl Authenticated for Follow {
    fn token(&mut self) -> &mut SecretString {
        &mut self.token
    }

    fn wait_in(answer: &Self::Answer) -> Option<&Notice> {
        answer.wait()
    }
}
