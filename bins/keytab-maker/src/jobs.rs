//! Background jobs that callers poll. Callers with the same job ID share one job and its result.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, watch},
    time::{Instant, sleep},
};
use tokio_util::task::AbortOnDropHandle;

const MAX_JOBS: usize = 4096;
/// Each runs a child process, so this bounds the memory.
const MAX_RUNNING: usize = 32;
const RETRY_AFTER: Duration = Duration::from_secs(3);
/// A mount asks every second, and a renewal at least every minute.
const ABANDONED_AFTER: Duration = Duration::from_secs(90);
/// How long a result is cached, and so how long old keys are served after an administrator changes
/// them.
const RESULT_TTL: Duration = Duration::from_secs(120);

/// The latest outcome. A failure stays there while the job is tried again.
pub type Progress<T, E> = watch::Receiver<Option<Result<T, E>>>;

#[derive(Debug)]
pub struct TooMany;

pub struct Jobs<T, E> {
    by_id: Mutex<HashMap<String, Job<T, E>>>,
    /// A concurrency limit for each lane (a realm and its KDCs), so that a stuck one blocks no
    /// other.
    lanes: Mutex<HashMap<String, Weak<Semaphore>>>,
    per_lane: usize,
    running: Arc<Semaphore>,
}

struct Job<T, E> {
    progress: Progress<T, E>,
    last_polled: Instant,
    /// Runs the work, then sleeps until the outcome expires.
    task: AbortOnDropHandle<()>,
}

impl<T: Send + Sync + 'static, E: Clone + Send + Sync + 'static> Jobs<T, E> {
    pub fn new(per_lane: usize) -> Self {
        let running = Arc::new(Semaphore::new(MAX_RUNNING));
        Self {
            by_id: Mutex::default(),
            lanes: Mutex::default(),
            per_lane,
            running,
        }
    }

    /// The progress of job `id`. `work` is started only if there is neither such work nor a recent
    /// outcome.
    pub fn get_or_start(
        &self,
        id: String,
        lane: &str,
        work: impl Future<Output = Result<T, E>> + Send + 'static,
    ) -> Result<Progress<T, E>, TooMany> {
        let mut jobs = self.by_id.lock();
        let is_full = jobs.len() >= MAX_JOBS;
        let last_failure = match jobs.get_mut(&id) {
            Some(job) if !job.task.is_finished() => {
                job.last_polled = Instant::now();
                return Ok(job.progress.clone());
            }
            Some(job) => job
                .progress
                .borrow()
                .as_ref()
                .and_then(|outcome| outcome.as_ref().err().cloned()),
            None if is_full => return Err(TooMany),
            None => None,
        };
        let (outcome, progress) = watch::channel(last_failure.map(Err));
        let (lane, running) = (self.lane(lane), self.running.clone());
        let task = tokio::spawn(async move {
            let lane_permit = lane.acquire().await;
            let running_permit = running.acquire().await;
            let result = work.await;
            drop((lane_permit, running_permit));
            let ttl = if result.is_ok() {
                RESULT_TTL
            } else {
                RETRY_AFTER
            };
            outcome.send_replace(Some(result));
            sleep(ttl).await;
        });
        jobs.insert(
            id,
            Job {
                progress: progress.clone(),
                last_polled: Instant::now(),
                task: AbortOnDropHandle::new(task),
            },
        );
        Ok(progress)
    }

    pub fn evict_abandoned(&self) {
        self.by_id
            .lock()
            .retain(|_, job| job.last_polled.elapsed() < ABANDONED_AFTER);
        self.lanes.lock().retain(|_, lane| lane.strong_count() > 0);
    }

    fn lane(&self, name: &str) -> Arc<Semaphore> {
        let mut lanes = self.lanes.lock();
        let lane = lanes
            .get(name)
            .and_then(Weak::upgrade)
            .unwrap_or_else(|| Arc::new(Semaphore::new(self.per_lane)));
        lanes.insert(name.to_owned(), Arc::downgrade(&lane));
        lane
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use super::*;

    type Outcome = Result<u8, u8>;

    /// Time is paused, so the sleep ends only when every task has done all that it can.
    async fn ask(
        jobs: &Jobs<u8, u8>,
        id: &str,
        work: impl Future<Output = Outcome> + Send + 'static,
    ) -> Option<Outcome> {
        let progress = jobs.get_or_start(id.to_owned(), &id[..1], work).unwrap();
        sleep(Duration::from_millis(1)).await;
        *progress.borrow()
    }

    #[tokio::test(start_paused = true)]
    async fn a_result_is_shared_until_it_is_old() {
        let jobs = Jobs::new(1);
        assert_eq!(ask(&jobs, "a", ready(Ok(1))).await, Some(Ok(1)));
        assert_eq!(ask(&jobs, "a", ready(Ok(2))).await, Some(Ok(1)));
        sleep(RESULT_TTL).await;
        assert_eq!(ask(&jobs, "a", pending()).await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_failure_is_told_until_a_later_try_ends() {
        let jobs = Jobs::new(1);
        assert_eq!(ask(&jobs, "a", ready(Err(1))).await, Some(Err(1)));
        assert_eq!(ask(&jobs, "a", ready(Ok(2))).await, Some(Err(1)));
        sleep(RETRY_AFTER).await;
        let slow = async {
            sleep(RETRY_AFTER).await;
            Ok(3)
        };
        assert_eq!(ask(&jobs, "a", slow).await, Some(Err(1)));
        sleep(RETRY_AFTER).await;
        assert_eq!(ask(&jobs, "a", pending()).await, Some(Ok(3)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_stuck_lane_holds_up_only_itself_and_only_while_someone_asks() {
        let jobs = Jobs::new(1);
        assert_eq!(ask(&jobs, "a1", pending()).await, None);
        assert_eq!(ask(&jobs, "a2", ready(Ok(1))).await, None);
        assert_eq!(ask(&jobs, "b1", ready(Ok(2))).await, Some(Ok(2)));
        sleep(ABANDONED_AFTER).await;
        jobs.evict_abandoned();
        assert_eq!(ask(&jobs, "a3", ready(Ok(3))).await, Some(Ok(3)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_table_takes_no_new_job_but_still_answers() {
        let jobs = Jobs::<u8, u8>::new(1);
        let get_or_start = |id: usize| jobs.get_or_start(id.to_string(), "lane", pending()).is_ok();
        assert!((0..MAX_JOBS).all(get_or_start) && !get_or_start(MAX_JOBS) && get_or_start(0));
    }
}
