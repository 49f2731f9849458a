//! Private keys. They are made here, never leave the node, and are each used once.

use std::{
    collections::HashMap,
    num::NonZero,
    sync::Arc,
    time::{Duration, Instant},
};

use keyrail_pki::{Error, KeyType, PrivateKey};
use keyrail_runtime::Metrics;
use parking_lot::{Condvar, Mutex};
use prometheus_client::metrics::{counter::Counter, gauge::Gauge};
use tokio::sync::Semaphore;

use crate::burst::Burst;

const LOWEST_PRIORITY: i32 = 19;
/// Time for the Pods that took keys to start, before replacing those keys takes a core from them.
const QUIET: Duration = Duration::from_secs(10);
const LONGEST_DELAY: Duration = Duration::from_secs(60);

pub struct Keys {
    pool: Arc<Pool>,
    /// More RSA keys at once than there are cores would only make each of them late.
    cores: Arc<Semaphore>,
    misses: Counter,
}

/// RSA keys that were made ahead of need, for each length that has been asked for.
struct Pool {
    capacity: usize,
    stock: Mutex<Stock>,
    has_room: Condvar,
    count: Gauge,
}

struct Stock {
    ready: HashMap<KeyType, Vec<PrivateKey>>,
    demand: Burst,
}

impl Keys {
    pub fn start(capacity: usize, metrics: &Metrics) -> std::io::Result<Self> {
        let count = metrics.add(
            "ready_keys",
            "RSA keys that were made ahead of need",
            Gauge::default(),
        );
        // The default class's, so that a node's first Pods find some too.
        let ready = HashMap::from([(KeyType::Rsa2048, Vec::new())]);
        let stock = Mutex::new(Stock {
            ready,
            demand: Burst::new(QUIET, LONGEST_DELAY),
        });
        let pool = Arc::new(Pool {
            capacity,
            stock,
            has_room: Condvar::new(),
            count,
        });
        let filled = pool.clone();
        std::thread::Builder::new()
            .name("ready-keys".to_owned())
            .spawn(move || filled.fill())?;
        Ok(Self {
            pool,
            cores: Arc::new(Semaphore::new(
                std::thread::available_parallelism().map_or(1, NonZero::get),
            )),
            misses: metrics.add(
                "ready_key_misses",
                "RSA keys that a volume had to wait for",
                Counter::default(),
            ),
        })
    }

    pub async fn take(&self, key_type: KeyType) -> Result<PrivateKey, Error> {
        // These take microseconds, and a deleting Pod must not queue for one.
        if matches!(key_type, KeyType::P256 | KeyType::P384) {
            return PrivateKey::generate(key_type);
        }
        if let Some(key) = self.pool.take(key_type) {
            return Ok(key);
        }
        self.misses.inc();
        let (core, pool) = (self.cores.clone().acquire_owned().await, self.pool.clone());
        let generated = tokio::task::spawn_blocking(move || {
            let _core = core;
            pool.take(key_type)
                .map_or_else(|| PrivateKey::generate(key_type), Ok)
        });
        generated
            .await
            .map_err(|error| Error::Crypto(error.to_string()))?
    }
}

impl Pool {
    fn take(&self, key_type: KeyType) -> Option<PrivateKey> {
        let mut stock = self.stock.lock();
        stock.demand.note(Instant::now());
        let key = stock.ready.entry(key_type).or_default().pop();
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
            self.stock
                .lock()
                .ready
                .entry(key_type)
                .or_default()
                .push(key);
            self.count.inc();
        }
    }

    fn next_shortage(&self) -> KeyType {
        let mut stock = self.stock.lock();
        loop {
            let busy_until = stock.demand.lasts_until(Instant::now());
            // A few are kept up regardless, for Pods that come one after another.
            let wanted = if busy_until.is_some() {
                self.capacity / 8
            } else {
                self.capacity
            };
            let shortest = stock
                .ready
                .iter()
                .filter(|(_, keys)| keys.len() < wanted)
                .min_by_key(|(_, keys)| keys.len());
            match (shortest, busy_until) {
                (Some((key_type, _)), _) => return *key_type,
                (None, Some(end)) => _ = self.has_room.wait_until(&mut stock, end),
                (None, None) => self.has_room.wait(&mut stock),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn no_key_is_given_out_twice_whether_it_was_ready_or_not() {
        let keys = Keys::start(1, &Metrics::default()).unwrap();
        while keys.pool.count.get() < 1 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let taken = futures::future::join_all([(); 3].map(|()| keys.take(KeyType::Rsa2048))).await;
        let distinct: std::collections::HashSet<_> = taken
            .iter()
            .map(|key| key.as_ref().unwrap().public_key().fingerprint())
            .collect();
        assert_eq!(distinct.len(), 3);
        assert!(keys.misses.get() <= 2);
    }
}
