use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// A semaphore that is fair among users.
///
/// A free permit goes to the user that holds the fewest, and among those to the one that was served
/// longest ago. Within one user, the lowest rank goes first, and then the first to come.
#[derive(Clone)]
pub struct FairQueue(Arc<Mutex<State>>);

struct State {
    free: usize,
    most_for_one: usize,
    /// Counts arrivals and grants, to put both in order.
    clock: u64,
    users: HashMap<String, User>,
}

#[derive(Default)]
struct User {
    holds: usize,
    served_at: u64,
    waiting: BTreeMap<Place, oneshot::Sender<()>>,
}

/// A rank, and the time of arrival.
type Place = (i64, u64);

/// A permit from a [`FairQueue`], which is given back on drop. Until it is granted, it holds a
/// place in the queue.
pub struct Permit {
    queue: FairQueue,
    user: String,
    place: Place,
}

impl FairQueue {
    /// A queue with `permits` in all, of which one user may hold `most_for_one`.
    pub fn new(permits: usize, most_for_one: usize) -> Self {
        Self(Arc::new(Mutex::new(State {
            free: permits,
            most_for_one,
            clock: 0,
            users: HashMap::new(),
        })))
    }

    /// Waits for a permit, at rank 0. Dropping the future gives up its place.
    pub async fn acquire(&self, user: &str) -> Permit {
        self.acquire_ranked(user, 0).await
    }

    /// Waits for a permit, ahead of the same user's waiters that have a higher `rank`.
    pub async fn acquire_ranked(&self, user: &str, rank: i64) -> Permit {
        let (grant, granted) = oneshot::channel();
        let permit = {
            let mut state = self.0.lock();
            state.clock += 1;
            let place = (rank, state.clock);
            state
                .users
                .entry(user.to_owned())
                .or_default()
                .waiting
                .insert(place, grant);
            state.hand_out();
            Permit {
                queue: self.clone(),
                user: user.to_owned(),
                place,
            }
        };
        // The sender is dropped unused only by the permit, which is still here.
        let _ = granted.await;
        permit
    }
}

impl State {
    fn hand_out(&mut self) {
        while self.free > 0 {
            let may_go =
                |user: &&mut User| user.holds < self.most_for_one && !user.waiting.is_empty();
            let next = self
                .users
                .values_mut()
                .filter(may_go)
                .min_by_key(|user| (user.holds, user.served_at));
            let Some(user) = next else { return };
            self.clock += 1;
            self.free -= 1;
            user.holds += 1;
            user.served_at = self.clock;
            if let Some((_, grant)) = user.waiting.pop_first() {
                let _ = grant.send(());
            }
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let state = &mut *self.queue.0.lock();
        let Some(user) = state.users.get_mut(&self.user) else {
            return;
        };
        if user.waiting.remove(&self.place).is_none() {
            user.holds -= 1;
            state.free += 1;
        }
        if user.holds == 0 && user.waiting.is_empty() {
            state.users.remove(&self.user);
        }
        state.hand_out();
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::RefCell, time::Duration};

    use futures::{FutureExt, future::join_all};
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
    use tokio::time::sleep;

    use super::*;

    /// The order in which jobs of a second each begin, if all arrive at once.
    async fn order(queue: FairQueue, jobs: &[(&str, i64)]) -> String {
        let begun = RefCell::new(Vec::new());
        let run = async |(user, rank): &(&str, i64)| {
            let _permit = queue.acquire_ranked(user, *rank).await;
            begun.borrow_mut().push(format!("{user}{rank}"));
            sleep(Duration::from_secs(1)).await;
        };
        join_all(jobs.iter().map(run)).await;
        begun.into_inner().join(" ")
    }

    #[tokio::test(start_paused = true)]
    async fn users_take_turns_and_each_ones_most_urgent_job_goes_first() {
        let jobs = [("a", 5), ("a", 3), ("a", 1), ("a", 2), ("b", 9), ("b", 8)];
        assert_eq!(
            order(FairQueue::new(1, 1), &jobs).await,
            "a5 b8 a1 b9 a2 a3"
        );
    }

    #[tokio::test]
    async fn one_user_never_holds_every_permit() {
        let queue = FairQueue::new(3, 2);
        let _held = [queue.acquire("a").await, queue.acquire("a").await];
        assert!(queue.acquire("a").now_or_never().is_none());
        assert!(queue.acquire("b").now_or_never().is_some());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::default() })]

        #[test]
        fn no_permit_is_lost_wherever_a_waiter_gives_up(steps in vec(("[abc]", any::<Option<usize>>()), 0..40)) {
            let (queue, mut callers) = (FairQueue::new(3, 2), Vec::new());
            for (user, leaver) in &steps {
                let mut caller = Box::pin(futures::future::maybe_done(queue.acquire(user)));
                let _ = caller.as_mut().now_or_never();
                callers.push(caller);
                drop(leaver.map(|position| callers.swap_remove(position % callers.len())));
                let state = queue.0.lock();
                prop_assert_eq!(state.users.values().map(|user| user.holds).sum::<usize>() + state.free, 3);
                prop_assert!(state.users.values().all(|user| user.holds <= 2));
            }
            drop(callers);
            let state = queue.0.lock();
            prop_assert!(state.free == 3 && state.users.is_empty());
        }
    }
}
