//! Leader election on a Kubernetes Lease.
//!
//! Every write is a compare-and-swap, and expiry is timed on this machine's monotonic clock. A
//! write that the leader sent just before its term ended can still land late, so the leader's own
//! writes need preconditions too.

#![warn(missing_docs)]
// The simulation runs this crate, so it reads the time from `keyrail_runtime::clock`.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod observer;

use std::{future::poll_fn, pin::pin, task::Poll, time::Duration};

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use keyrail_kube::{CallError, call, save};
use keyrail_runtime::{Check, Server, clock};
use kube::{Api, Client, api::ObjectMeta};
use observer::Observer;
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

/// How long others wait for a Lease that has stopped changing.
const LEASE_DURATION: Duration = Duration::from_secs(15);
/// How long a holder works on after it sent its last successful renewal.
const TERM: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// This process's candidacy for one Lease. [`Election::lead`] takes part in the election.
pub struct Election {
    leases: Api<Lease>,
    name: &'static str,
    identity: String,
    server: Server,
    reachable: Check,
    held: Gauge,
}

impl Election {
    /// Prepares to compete for the Lease `name` in Keyrail's namespace. It makes no request yet.
    pub fn new(server: &Server, client: Client, name: &'static str) -> Self {
        let host = rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .into_owned();
        Self {
            leases: Api::namespaced(client, &server.namespace),
            name,
            // A restarted process is not the holder that it used to be.
            identity: format!("{host}_{:08x}", fastrand::u32(..)),
            server: server.clone(),
            reachable: Check::detached(format!("Lease {name}")),
            held: server.metrics.add(
                "lease_held",
                "1 while this process holds its Lease",
                Gauge::default(),
            ),
        }
    }

    /// This process's name in the Lease.
    pub fn identity(&self) -> &str {
        &self.identity
    }

    /// Pending while the Lease cannot be read or written. It does not matter who holds it.
    pub fn reachable(&self) -> &Check {
        &self.reachable
    }

    /// Runs `work` during each term, until the server stops, and then releases the Lease.
    ///
    /// `work` is dropped when a term ends, so it must not write from tasks that outlive it.
    pub async fn lead<F: Future<Output = ()>>(&self, work: impl Fn() -> F) {
        let terms = async {
            loop {
                let (lease, term_ends) = self.campaign().await;
                tracing::info!(lease = self.name, identity = self.identity, "leading");
                self.held.set(1);
                let term_ends = Mutex::new(term_ends);
                tokio::select! {
                    () = self.keep_renewing(lease, &term_ends) => {}
                    () = fenced(&term_ends, work()) => {}
                }
                self.held.set(0);
                tracing::warn!(lease = self.name, "no longer leading");
            }
        };
        self.server.stop.run_until_cancelled(terms).await;
        self.held.set(0);
        if let Err(error) = self.release().await {
            tracing::warn!(lease = self.name, %error, "not released: a successor waits for it to expire");
        }
    }

    async fn campaign(&self) -> (Lease, Instant) {
        let mut observer = Observer::default();
        loop {
            match self.try_to_take(&mut observer).await {
                Ok(Some(won)) => return won,
                Err(error) if !error.is_conflict() => self.reachable.pend(error),
                _ => {}
            }
            sleep(LOOK_EVERY).await;
        }
    }

    async fn try_to_take(
        &self,
        observer: &mut Observer,
    ) -> Result<Option<(Lease, Instant)>, CallError> {
        let current = call(self.leases.get_opt(self.name)).await?;
        let asked = Instant::now();
        let won = if observer.may_take(current.as_ref(), &self.identity, asked) {
            Some((self.claim(current).await?, asked + TERM))
        } else {
            None
        };
        self.reachable.pass();
        Ok(won)
    }

    /// Returns when the Lease has turned out to be someone else's.
    async fn keep_renewing(&self, mut lease: Lease, term_ends: &Mutex<Instant>) {
        loop {
            sleep(RENEW_EVERY).await;
            let asked = Instant::now();
            match self.renew(lease.clone()).await {
                Ok(Some(renewed)) => {
                    lease = renewed;
                    let mut term_ends = term_ends.lock();
                    if Instant::now() >= *term_ends {
                        return;
                    }
                    *term_ends = asked + TERM;
                    self.reachable.pass();
                }
                Ok(None) => return,
                Err(error) => self.reachable.pend(error),
            }
        }
    }

    async fn renew(&self, lease: Lease) -> Result<Option<Lease>, CallError> {
        match self.claim(Some(lease)).await {
            // A renewal whose answer was lost looks like a rival's write.
            Err(error) if error.is_conflict() || error.is_not_found() => {
                match self.fetch_if_ours().await? {
                    Some(lease) => self.claim(Some(lease)).await.map(Some),
                    None => Ok(None),
                }
            }
            renewed => renewed.map(Some),
        }
    }

    /// Writes our name into the Lease, provided that it is still exactly `current`.
    async fn claim(&self, current: Option<Lease>) -> Result<Lease, CallError> {
        let now = Some(MicroTime(clock::now()));
        let is_ours = current.as_ref().and_then(observer::holder) == Some(&self.identity);
        let old = current
            .as_ref()
            .and_then(|lease| lease.spec.clone())
            .unwrap_or_default();
        let spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: LEASE_DURATION.as_secs().try_into().ok(),
            acquire_time: if is_ours {
                old.acquire_time
            } else {
                now.clone()
            },
            renew_time: now,
            lease_transitions: Some(
                old.lease_transitions
                    .map_or(0, |count| count.saturating_add(i32::from(!is_ours))),
            ),
            ..old
        });
        let unborn = || ObjectMeta {
            name: Some(self.name.to_owned()),
            ..ObjectMeta::default()
        };
        save(
            &self.leases,
            &Lease {
                metadata: current.map_or_else(unborn, |lease| lease.metadata),
                spec,
            },
        )
        .await
    }

    async fn release(&self) -> Result<(), CallError> {
        let attempts = async {
            // A renewal that was cut off by the stop may land in between.
            while let Some(mut lease) = self.fetch_if_ours().await? {
                lease.spec.get_or_insert_default().holder_identity = None;
                match save(&self.leases, &lease).await {
                    Err(error) if error.is_conflict() => {}
                    released => return released.map(drop),
                }
            }
            Ok(())
        };
        timeout_at(Instant::now() + TERM, attempts)
            .await
            .unwrap_or(Ok(()))
    }

    async fn fetch_if_ours(&self) -> Result<Option<Lease>, CallError> {
        let lease = call(self.leases.get_opt(self.name)).await?;
        Ok(lease.filter(|lease| observer::holder(lease) == Some(&self.identity)))
    }
}

/// Runs `work` until the term ends, and never polls it later than that.
///
/// A timer would not do: a process that was frozen may see its I/O before its timers.
async fn fenced(term_ends: &Mutex<Instant>, work: impl Future<Output = ()>) {
    let (mut work, mut alarm) = (pin!(work), pin!(sleep_until(Instant::now())));
    poll_fn(|context| {
        let end = *term_ends.lock();
        alarm.as_mut().reset(end);
        if Instant::now() >= end || alarm.as_mut().poll(context).is_ready() {
            return Poll::Ready(());
        }
        work.as_mut().poll(context)
    })
    .await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn work_stops_when_the_renewed_term_ends() {
        let start = Instant::now();
        let term_ends = Mutex::new(start + TERM);
        let work = async {
            sleep(RENEW_EVERY).await;
            *term_ends.lock() = Instant::now() + TERM;
            std::future::pending().await
        };
        fenced(&term_ends, work).await;
        assert_eq!(start.elapsed().as_secs(), (RENEW_EVERY + TERM).as_secs());
    }

    #[tokio::test]
    async fn work_that_could_go_on_is_not_polled_after_a_freeze() {
        let term_ends = Mutex::new(Instant::now() + TERM);
        let mut writes = 0;
        let work = async {
            loop {
                writes += 1;
                *term_ends.lock() = Instant::now();
                tokio::task::yield_now().await;
            }
        };
        fenced(&term_ends, work).await;
        assert_eq!(writes, 1);
    }
}
