//! What each class in use trusts, as the issuer last said.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use keyrail_bus::Bus;
use keyrail_issuance::policy::{Policy, PolicySpec};
use keyrail_messages::{
    classes::ClassChanged,
    trust::{ClassTrust, WhichTrust},
};
use keyrail_pki::Certificate;
use keyrail_volume::{Notice, ObjectName, Reason};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, MissedTickBehavior, interval},
};

const TIMEOUT: Duration = Duration::from_secs(2);
/// Polling makes up for `ClassChanged` reports that were lost.
const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// How long an answer stands in while no issuer gives a newer one.
const OUTLASTS_OUTAGE: Duration = Duration::from_secs(60);
const FORGET_UNUSED_AFTER: Duration = Duration::from_secs(120);
const CONCURRENCY: usize = 8;

pub struct Trust {
    pub bundle: Vec<Certificate>,
    /// Only its `namespaces` and selector are set.
    pub policy: Policy,
}

struct Entry {
    answer: Result<ClassTrust, Notice>,
    /// The same, parsed.
    trust: Result<Arc<Trust>, Notice>,
    answered: Instant,
    used: Instant,
}

impl Entry {
    fn unknown() -> Self {
        let cause = Notice::new(Reason::Starting, "the issuer has not been asked yet");
        Self {
            answer: Err(cause.clone()),
            trust: Err(cause),
            answered: Instant::now(),
            used: Instant::now(),
        }
    }

    /// Returns whether that changed it.
    fn update(&mut self, answer: Result<ClassTrust, Notice>) -> bool {
        if answer.as_ref().is_err_and(Notice::is_transient)
            && self.answered.elapsed() < OUTLASTS_OUTAGE
        {
            return false;
        }
        self.answered = Instant::now();
        if answer == self.answer {
            return false;
        }
        self.trust = answer.clone().and_then(parse).map(Arc::new);
        self.answer = answer;
        true
    }
}

fn parse(
    ClassTrust {
        bundle,
        namespaces,
        selector,
    }: ClassTrust,
) -> Result<Trust, Notice> {
    let policy = Policy::parse(PolicySpec {
        namespaces,
        namespace_selector: selector,
        ..PolicySpec::default()
    });
    let policy = policy.map_err(|fault| Notice::new(Reason::InvalidClass, fault))?;
    Ok(Trust { bundle, policy })
}

#[derive(Default)]
pub struct Classes {
    entries: Mutex<HashMap<ObjectName, Entry>>,
    more_wanted: Notify,
    changed: watch::Sender<()>,
}

impl Classes {
    /// A new class is [`Reason::Starting`] until the issuer has answered. One that is not asked for
    /// again is forgotten.
    pub fn get(&self, class: &ObjectName) -> Result<Arc<Trust>, Notice> {
        let mut entries = self.entries.lock();
        let entry = entries.entry(class.clone()).or_insert_with(|| {
            self.more_wanted.notify_one();
            Entry::unknown()
        });
        entry.used = Instant::now();
        entry.trust.clone()
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Keeps the answers current, for ever.
    pub async fn follow(&self, bus: &Bus) {
        let mut announcements = match bus.reports::<ClassChanged>().await {
            Ok(reports) => reports.left_stream(),
            Err(_) => stream::empty().right_stream(),
        }
        .fuse();
        let mut poll = interval(POLL_INTERVAL);
        poll.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let only = tokio::select! {
                Some(changed) = announcements.next() => Some(changed.class),
                () = self.more_wanted.notified() => None,
                _ = poll.tick() => None,
            };
            let mut classes = self.in_use();
            classes.retain(|class| only.as_ref().is_none_or(|only| only == class));
            stream::iter(classes)
                .for_each_concurrent(CONCURRENCY, |class| self.refresh(bus, class))
                .await;
        }
    }

    fn in_use(&self) -> Vec<ObjectName> {
        let mut entries = self.entries.lock();
        entries.retain(|_, entry| entry.used.elapsed() < FORGET_UNUSED_AFTER);
        entries.keys().cloned().collect()
    }

    async fn refresh(&self, bus: &Bus, class: ObjectName) {
        let question = WhichTrust { class };
        let answer = bus.ask_sealed(&question, TIMEOUT).await;
        let answer = answer.map_err(Notice::from).and_then(|it| it.into_result());
        let mut entries = self.entries.lock();
        if entries
            .get_mut(&question.class)
            .is_some_and(|it| it.update(answer))
        {
            self.changed.send_replace(());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_answer_outlasts_a_short_outage_and_not_its_class() {
        let trust = || {
            Ok(ClassTrust {
                bundle: Vec::new(),
                namespaces: None,
                selector: None,
            })
        };
        let fault = |reason| Err(Notice::new(reason, ""));
        let mut entry = Entry::unknown();
        for (seconds_later, answer, expected) in [
            (0, trust(), (true, true)),
            (5, trust(), (false, true)),
            (59, fault(Reason::KeyrailUnavailable), (false, true)),
            (2, fault(Reason::KeyrailUnavailable), (true, false)),
            (5, trust(), (true, true)),
            (0, fault(Reason::WaitingForClass), (true, false)),
        ] {
            tokio::time::advance(Duration::from_secs(seconds_later)).await;
            assert_eq!((entry.update(answer), entry.trust.is_ok()), expected);
        }
    }
}
