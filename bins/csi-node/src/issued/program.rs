//! Keeps each volume's record current with what its program has read, and with what must follow.

mod deadline;
mod doubt;
mod rule;
#[cfg(test)]
mod tests;
mod words;

use std::{sync::Arc, time::Duration};

use keyrail_api::pod::PodFacts;
use keyrail_kube::next_second;
use keyrail_messages::follow::Trust;
use keyrail_node::{context::Context, issuer::IssuerClient};
use keyrail_runtime::clock;
use tokio::{sync::oneshot, time::Instant};

use self::rule::Case;
pub use self::words::trouble;
use crate::volumes::{Record, Volumes};

/// After a start, programs get this long to be seen reading what they may have read meanwhile.
const FIRST_WATCH: Duration = Duration::from_secs(5);

/// What the rule needs beside the record.
struct Facts {
    pod: Arc<PodFacts>,
    trust: Option<Arc<Trust>>,
    sends_signals: bool,
    has_just_started: bool,
}

impl Facts {
    fn case<'a>(&'a self, record: &'a Record) -> Case<'a> {
        // The same for all of a Pod's volumes, and in every process.
        let bytes = record.pod.uid.as_str().bytes();
        let seed = bytes.fold(0, |seed: u64, byte| seed.rotate_left(5) ^ u64::from(byte));
        Case {
            record,
            pod: &self.pod,
            trust: self.trust.as_deref(),
            sends_signals: self.sends_signals,
            has_just_started: self.has_just_started,
            chance: fastrand::Rng::with_seed(seed).f64(),
            now: clock::now(),
        }
    }
}

/// It runs apart from the renewals, so that it also works while one of those is stuck.
pub async fn run(
    context: &Context,
    issuer: &IssuerClient,
    volumes: &Arc<Volumes>,
    sends_signals: bool,
) {
    let began = Instant::now();
    loop {
        let opened = volumes.opened();
        for record in volumes.records() {
            let Some(pod) = context.pods.cached(&record.pod) else {
                continue;
            };
            // The record of an adopted volume, or of 0.1.0, does not name it.
            let of_spec = || Some(pod.options(pod.volume(&record.volume)?).ok()?.class);
            let class = record.class.clone().or_else(of_spec);
            let state = |class| issuer.classes.state(class, &pod.id.namespace);
            let facts = Facts {
                trust: class.as_ref().and_then(|class| state(class).trust),
                pod,
                sends_signals,
                has_just_started: began.elapsed() < FIRST_WATCH,
            };
            let case = facts.case(&record);
            let verdict = case.verdict();
            if opened.contains(&record.target) || record.class != class || verdict.changes(&record)
            {
                let (sender, advice) = oneshot::channel();
                // From the record as it is then, with the opens and any swap meanwhile.
                let amend = move |record: &mut Record| {
                    let verdict = facts.case(record).verdict();
                    record.class = class;
                    let _ = sender.send(verdict.apply_to(record));
                };
                if let Err(error) = volumes.handle(&record.target).amend(amend).await {
                    tracing::warn!(%error, "cannot note what a program has read");
                }
                if let Ok(Some(advice)) = advice.await {
                    context.events.warn(&record.pod, &record.volume, &advice);
                }
            } else if let Some(advice) = verdict.advice {
                context.events.warn(&record.pod, &record.volume, &advice);
            }
        }
        next_second().await;
    }
}
