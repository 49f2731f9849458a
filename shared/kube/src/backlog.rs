use std::{
    collections::{HashMap, HashSet},
    fmt,
    hash::Hash,
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, sleep};

const AT_ONCE: usize = 8;
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Time for a cache to show what was done, so that it is not done twice.
const REST_AFTER_SUCCESS: Duration = Duration::from_secs(5);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(15);

/// Works off whatever `due` lists, for ever.
///
/// `due` compares caches with what should be, and is called again when `changed` returns, and every
/// second. A job that it stops listing is forgotten at once, retries and all. Nothing is spawned, so
/// dropping this future stops all work.
pub async fn work_off<Job, Failure>(
    due: impl Fn() -> Vec<Job>,
    mut changed: impl AsyncFnMut(),
    perform: impl AsyncFn(&Job) -> Result<(), Failure>,
) where
    Job: Clone + Eq + Hash + fmt::Display,
    Failure: fmt::Display,
{
    let mut rests: HashMap<Job, Rest> = HashMap::new();
    let (mut running, mut outcomes) = (HashSet::new(), FuturesUnordered::new());
    let perform = &perform;
    loop {
        let mut still_due = HashMap::new();
        for job in due() {
            if still_due.contains_key(&job) {
                continue;
            }
            let rest = rests.remove(&job).unwrap_or(Rest {
                until: Instant::now(),
                next_retry: FIRST_RETRY,
            });
            if rest.until <= Instant::now()
                && running.len() < AT_ONCE
                && running.insert(job.clone())
            {
                let job = job.clone();
                outcomes.push(async move { (perform(&job).await, job) });
            }
            still_due.insert(job, rest);
        }
        rests = still_due;
        tokio::select! {
            Some((outcome, job)) = outcomes.next() => {
                running.remove(&job);
                if let Err(error) = &outcome {
                    tracing::warn!(%error, "could not {job}");
                }
                if let Some(rest) = rests.get_mut(&job) {
                    rest.begin(outcome.is_ok());
                }
            }
            () = changed() => {}
            () = sleep(LOOK_EVERY) => {}
        }
    }
}

struct Rest {
    until: Instant,
    next_retry: Duration,
}

impl Rest {
    fn begin(&mut self, succeeded: bool) {
        self.until = Instant::now()
            + if succeeded {
                REST_AFTER_SUCCESS
            } else {
                self.next_retry
            };
        self.next_retry = if succeeded {
            FIRST_RETRY
        } else {
            LAST_RETRY.min(self.next_retry * 2)
        };
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::RefCell, future::pending};

    use tokio::time::timeout;

    use super::*;

    /// The seconds at which each job was tried. Job 0 always fails.
    async fn attempts(due: impl Fn(u64) -> Vec<u8>, seconds: u64) -> Vec<(u8, u64)> {
        let (start, log) = (Instant::now(), RefCell::new(Vec::new()));
        let perform = async |job: &u8| {
            log.borrow_mut().push((*job, start.elapsed().as_secs()));
            if *job == 0 { Err("broken") } else { Ok(()) }
        };
        let work = work_off(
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
