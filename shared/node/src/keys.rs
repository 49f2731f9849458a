//! Private keys. They are made here, never leave the node, and are each used once.

use std::{collections::HashMap, num::NonZero, sync::Arc, time::Duration};

use keyrail_fair::{FairQueue, RateLimit};
use keyrail_pki::{Error, KeyType, PrivateKey};
use keyrail_runtime::{Metrics, clock};
use keyrail_volume::ObjectName;
use parking_lot::{Condvar, Mutex};
use prometheus_client::metrics::{counter::Counter, gauge::Gauge};
use tokio::time::Instant;

use crate::burst::Burst;

pub(crate) const RSA: [(u16, KeyType); 3] = [
    (2048, KeyType::Rsa2048),
    (3072, KeyType::Rsa3072),
    (4096, KeyType::Rsa4096),
];
const LOWEST_PRIORITY: i32 = 19;
/// Refilling the pool takes a core, so it waits this long for the Pods that took keys to start.
const QUIET: Duration = Duration::from_secs(10);
const LONGEST_DELAY: Duration = Duration::from_secs(60);
/// The rate limit on the pool's reserve: the interval between keys, and the burst size. That is
/// half of the usual reserve, so that one namespace's burst leaves keys for its neighbours.
const RESERVE_RATE: (Duration, u32) = (Duration::from_secs(2), 8);

/// Hands out private keys. RSA keys are slow to make, so they come from a pool when it has one.
pub struct Keys {
    pool: Arc<Pool>,
    /// More RSA keys at once than there are cores would only make each of them late.
    cores: FairQueue,
    /// Only a namespace that keeps within this rate may take keys from the pool's reserve.
    reserve_rate: RateLimit,
    misses: Counter,
}

/// RSA keys that were made ahead of need, for each length that has been asked for.
struct Pool {
    capacity: usize,
    state: Mutex<PoolState>,
    has_room: Condvar,
    count: Gauge,
}

struct PoolState {
    ready: HashMap<KeyType, Vec<PrivateKey>>,
    demand: Burst,
}

impl Keys {
    /// Starts the low-priority thread that keeps up to `capacity` RSA keys ready, of each length
    /// that is in use.
    pub fn start(capacity: usize, metrics: &Metrics) -> std::io::Result<Self> {
        let count = metrics.add(
            "ready_keys",
            "RSA keys that were made ahead of need",
            Gauge::default(),
        );
        let state = Mutex::new(PoolState {
            ready: HashMap::new(),
            demand: Burst::new(QUIET, LONGEST_DELAY),
        });
        let pool = Arc::new(Pool {
            capacity,
            state,
            has_room: Condvar::new(),
            count,
        });
        if capacity > 0 {
            let filled = pool.clone();
            std::thread::Builder::new()
                .name("ready-keys".to_owned())
                .spawn(move || filled.fill())?;
        }
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Ok(Self {
            pool,
            cores: FairQueue::new(cores, cores),
            reserve_rate: RateLimit::new(RESERVE_RATE.0, RESERVE_RATE.1),
            misses: metrics.add(
                "ready_key_misses",
                "RSA keys that a volume had to wait for",
                Counter::default(),
            ),
        })
    }

    /// Has RSA keys of this length made ahead, before any is asked for.
    pub fn expect(&self, bits: u16) {
        for (_, key_type) in RSA.into_iter().filter(|it| it.0 == bits) {
            self.pool.state.lock().ready.entry(key_type).or_default();
            self.pool.has_room.notify_one();
        }
    }

    /// A new key, from the pool or made now. Namespaces get fair shares of the node's cores.
    pub async fn take(
        &self,
        namespace: &ObjectName,
        key_type: KeyType,
    ) -> Result<PrivateKey, Error> {
        // These take microseconds, and a deleting Pod must not queue for one.
        if is_cheap(key_type) {
            return PrivateKey::generate(key_type);
        }
        if let Some(key) = self.pool.take(key_type, self.pool.reserve()) {
            return Ok(key);
        }
        let leave = if self.reserve_rate.try_take(namespace.as_str(), 1) {
            0
        } else {
            self.pool.reserve()
        };
        if let Some(key) = self.pool.take(key_type, leave) {
            return Ok(key);
        }
        self.misses.inc();
        let (core, pool) = (
            self.cores.acquire(namespace.as_str()).await,
            self.pool.clone(),
        );
        let generated = clock::blocking(move || {
            let _core = core;
            pool.take(key_type, leave)
                .map_or_else(|| PrivateKey::generate(key_type), Ok)
        });
        generated
            .await
            .map_err(|error| Error::Crypto(error.to_string()))?
    }
}

/// Whether such a key takes only microseconds to make, and so needs no pool or rate limit.
pub fn is_cheap(key_type: KeyType) -> bool {
    matches!(key_type, KeyType::P256 | KeyType::P384)
}

impl Pool {
    /// How many keys are refilled even during a burst, for Pods that come one after another.
    fn reserve(&self) -> usize {
        self.capacity / 8
    }

    fn take(&self, key_type: KeyType, leave: usize) -> Option<PrivateKey> {
        let mut state = self.state.lock();
        state.demand.note(Instant::now());
        let ready = state.ready.entry(key_type).or_default();
        let key = if ready.len() > leave {
            ready.pop()
        } else {
            None
        };
        self.has_room.notify_one();
        self.count.dec_by(key.is_some().into());
        key
    }

    fn fill(&self) {
        // On Linux, this is for the calling thread alone.
        let _ = rustix::process::setpriority_process(None, LOWEST_PRIORITY);
        loop {
            let key_type = self.next_shortage();
            let Ok(key) = PrivateKey::generate(key_type)
                .inspect_err(|error| tracing::warn!(%error, "no more keys are made ahead"))
            else {
                return;
            };
            self.state
                .lock()
                .ready
                .entry(key_type)
                .or_default()
                .push(key);
            self.count.inc();
        }
    }

    fn next_shortage(&self) -> KeyType {
        let mut state = self.state.lock();
        loop {
            let busy_until = state.demand.lasts_until(Instant::now());
            let wanted = if busy_until.is_some() {
                self.reserve()
            } else {
                self.capacity
            };
            let shortest = state
                .ready
                .iter()
                .filter(|(_, keys)| keys.len() < wanted)
                .min_by_key(|(_, keys)| keys.len());
            match (shortest, busy_until) {
                (Some((key_type, _)), _) => return *key_type,
                (None, Some(end)) => _ = self.has_room.wait_until(&mut state, end.into_std()),
                (None, None) => self.has_room.wait(&mut state),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn keys_from_above_the_reserve_do_not_count_against_its_rate() {
        const CAPACITY: usize = 24;
        let keys = Keys::start(CAPACITY, &Metrics::default()).unwrap();
        keys.expect(2048);
        while keys.pool.count.get() < CAPACITY as i64 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let namespace = "ns".parse().unwrap();
        for _ in 0..CAPACITY {
            keys.take(&namespace, KeyType::Rsa2048).await.unwrap();
        }
        assert_eq!(keys.misses.get(), 0);
    }

    #[tokio::test]
    async fn keys_are_made_ahead_only_of_a_length_that_is_in_use() {
        let (keys, namespace) = (
            Keys::start(1, &Metrics::default()).unwrap(),
            "ns".parse().unwrap(),
        );
        let stocked = || Vec::from_iter(keys.pool.state.lock().ready.keys().copied());
        keys.take(&namespace, KeyType::P256).await.unwrap();
        assert_eq!(stocked(), []);
        keys.take(&namespace, KeyType::Rsa2048).await.unwrap();
        assert_eq!(stocked(), [KeyType::Rsa2048]);
    }

    #[tokio::test]
    async fn no_key_is_given_out_twice_whether_it_was_ready_or_not() {
        let keys = Keys::start(1, &Metrics::default()).unwrap();
        keys.expect(2048);
        while keys.pool.count.get() < 1 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let namespace = "ns".parse().unwrap();
        let taken =
            futures::future::join_all([(); 3].map(|()| keys.take(&namespace, KeyType::Rsa2048)))
                .await;
        let distinct: std::collections::HashSet<_> = taken
            .iter()
            .map(|key| key.as_ref().unwrap().public_key().fingerprint())
            .collect();
        assert_eq!(distinct.len(), 3);
        assert!(keys.misses.get() <= 2);
    }
}
