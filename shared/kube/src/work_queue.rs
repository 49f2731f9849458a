//! The level-triggered loop that every controller runs: list what is due, do it, and retry failures
//! with backoff.

use std::{
    collections::{HashMap, HashSet},
    fmt,
    hash::Hash,
    time::Duration,
};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use keyrail_runtime::Backoff;
use tokio::time::{Instant, sleep, timeout};

/// How many jobs of one namespace run at once. The limit for all together is twice that.
const AT_ONCE: usize = 8;
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Time for a cache to show what was done, so that it is not done twice.
const REST_AFTER_SUCCESS: Duration = Duration::from_secs(5);
const RETRY: Backoff = Backoff {
    first: Duration::from_millis(500),
    longest: Duration::from_secs(15),
};

/// Reconciles for ever, by performing whatever `due` lists.
///
/// `due` compares caches with what should be. It is called again when `changed` returns, and every
/// second while it lists anything. A job that it stops listing is forgotten at once, retries and
/// all. Nothing is spawned, so dropping this future stops all work.
pub async fn run_work_queue<Job, Failure>(
    due: impl Fn() -> Vec<Job>,
    changed: impl AsyncFnMut(),
    perform: impl AsyncFn(&Job) -> Result<(), Failure>,
) where
    Job: Clone + Eq + Hash + fmt::Display,
    Failure: fmt::Display,
{
    run_fair_work_queue(due, |_| "", changed, perform).await;
}

/// Like [`run_work_queue`], for jobs that tenants cause. The namespace with the fewest running jobs
/// goes next.
pub async fn run_fair_work_queue<Job, Failure>(
    due: impl Fn() -> Vec<Job>,
    namespace_of: fn(&Job) -> &str,
    mut changed: impl AsyncFnMut(),
    perform: impl AsyncFn(&Job) -> Result<(), Failure>,
) where
    Job: Clone + Eq + Hash + fmt::Display,
    Failure: fmt::Display,
{
    let mut rests: HashMap<Job, Rest> = HashMap::new();
    let (mut running, mut outcomes) = (HashSet::<Job>::new(), FuturesUnordered::new());
    let perform = &perform;
    loop {
        let (mut still_due, mut ready) = (HashMap::new(), Vec::new());
        for job in due() {
            if still_due.contains_key(&job) {
                continue;
            }
            let rest = rests.remove(&job).unwrap_or(Rest {
                until: Instant::now(),
                failures: 0,
            });
            ready.extend(
                (rest.until <= Instant::now() && !running.contains(&job)).then(|| job.clone()),
            );
            still_due.insert(job, rest);
        }
        for job in choose(&ready, &running, namespace_of)
            .into_iter()
            .cloned()
            .collect::<Vec<_>>()
        {
            running.insert(job.clone());
            outcomes.push(async move { (perform(&job).await, job) });
        }
        rests = still_due;
        let first = tokio::select! {
            Some(done) = outcomes.next() => Some(done),
            () = changed() => None,
            () = sleep(LOOK_EVERY), if !rests.is_empty() => None,
        };
        // Collect every finished job now, since each call of `due` scans all the caches.
        for (outcome, job) in first
            .into_iter()
            .chain(std::iter::from_fn(|| outcomes.next().now_or_never()?))
        {
            running.remove(&job);
            if let Err(error) = &outcome {
                tracing::warn!(%error, "could not {job}");
            }
            if let Some(rest) = rests.get_mut(&job) {
                rest.begin(outcome.is_ok());
            }
        }
        // Jobs that never wait would keep the task from renewing its Lease.
        tokio::task::yield_now().await;
    }
}

/// For the `changed` of a queue whose jobs also fall due by time alone.
pub async fn or_next_second(change: impl Future) {
    let _ = timeout(LOOK_EVERY, change).await;
}

/// The `changed` of a queue that only looks each second.
pub async fn next_second() {
    sleep(LOOK_EVERY).await;
}

/// The jobs to begin now. Each namespace's stay in their order.
fn choose<'a, Job>(
    ready: &'a [Job],
    running: &HashSet<Job>,
    namespace_of: fn(&Job) -> &str,
) -> Vec<&'a Job> {
    let mut counts = HashMap::new();
    let mut position = |job| {
        let count = counts.entry(namespace_of(job)).or_insert(0);
        std::mem::replace(count, *count + 1)
    };
    running.iter().for_each(|job| _ = position(job));
    let mut next: Vec<_> = ready
        .iter()
        .map(|job| (position(job), job))
        .filter(|(at, _)| *at < AT_ONCE)
        .collect();
    next.sort_by_key(|(position, _)| *position);
    next.into_iter()
        .map(|(_, job)| job)
        .take((AT_ONCE * 2).saturating_sub(running.len()))
        .collect()
}

struct Rest {
    until: Instant,
    failures: u32,
}

impl Rest {
    fn begin(&mut self, succeeded: bool) {
        self.failures = if succeeded {
            0
        } else {
            self.failures.saturating_add(1)
        };
        let pause = if succeeded {
            REST_AFTER_SUCCESS
        } else {
            RETRY.after(self.failures)
        };
        self.until = Instant::now() + pause;
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::RefCell, future::pending};

    use super::*;

    /// The seconds at which each job was tried. Job 0 always fails.
    async fn attempts(due: impl Fn(u64) -> Vec<u8>, seconds: u64) -> Vec<(u8, u64)> {
        let (start, log) = (Instant::now(), RefCell::new(Vec::new()));
        let perform = async |job: &u8| {
            log.borrow_mut().push((*job, start.elapsed().as_secs()));
            if *job == 0 { Err("broken") } else { Ok(()) }
        };
        let work = run_work_queue(
            || due(start.elapsed().as_secs()),
            async || pending().await,
            perform,
        );
        timeout(Duration::from_secs(seconds), work)
            .await
            .unwrap_err();
        log.into_inner()
    }

    #[tokio::test(start_paused = true)]
    async fn a_failing_job_backs_off_and_delays_no_other() {
        let due = |second| if second == 5 { vec![0, 1] } else { vec![0] };
        assert_eq!(
            attempts(due, 10).await,
            [(0, 0), (0, 1), (0, 2), (0, 4), (1, 5), (0, 8)]
        );
    }

    #[test]
    fn a_crowd_in_one_namespace_keeps_no_other_waiting() {
        let jobs = |namespace: &str, count| {
            Vec::from_iter((0..count).map(|number| format!("{namespace}{number}")))
        };
        let ready = [jobs("a", 100), jobs("b", 100), jobs("c", 1)].concat();
        let running = HashSet::from_iter(jobs("a-", 6).into_iter().chain(jobs("b-", 7)));
        assert_eq!(
            choose(&ready, &running, |job| &job[..1]),
            ["c0", "a0", "a1"]
        );
        assert_eq!(
            choose(&ready[..100], &HashSet::new(), |job| &job[..1]).len(),
            AT_ONCE
        );
    }

    #[tokio::test(start_paused = true)]
    async fn an_idle_queue_looks_only_when_something_has_changed() {
        let due = |second| if second == 0 { vec![] } else { vec![1] };
        assert_eq!(attempts(due, 60).await, []);
    }

    #[tokio::test(start_paused = true)]
    async fn a_job_that_is_no_longer_due_is_forgotten() {
        assert_eq!(
            attempts(|second| if second < 1 { vec![0] } else { vec![] }, 60).await,
            [(0, 0)]
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_job_is_not_repeated_while_the_cache_catches_up() {
        assert_eq!(
            attempts(|second| if second < 3 { vec![1, 1] } else { vec![] }, 60).await,
            [(1, 0)]
        );
    }
}
