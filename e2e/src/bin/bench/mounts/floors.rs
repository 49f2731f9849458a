//! What no driver can do without: keys and signatures.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use keyrail_e2e::measure::percentile;
use keyrail_pki::{Authority, KeyType, Leaf, PrivateKey, Usage};

use super::driver::ONE_BY_ONE;

fn time_of<T>(work: impl FnOnce() -> T) -> Duration {
    let start = Instant::now();
    std::hint::black_box(work());
    start.elapsed()
}

pub fn key(key_type: KeyType) -> String {
    format!(
        "{:.2?}, a key",
        percentile(
            (0..ONE_BY_ONE)
                .map(|_| time_of(|| PrivateKey::generate(key_type)))
                .collect(),
            50
        )
    )
}

pub fn keys_on_all_cores(count: usize) -> Duration {
    let (cores, made) = (
        thread::available_parallelism().map_or(1, usize::from),
        AtomicUsize::new(0),
    );
    let make = || {
        while made.fetch_add(1, Ordering::Relaxed) < count {
            drop(PrivateKey::generate(KeyType::Rsa2048));
        }
    };
    time_of(|| thread::scope(|scope| (0..cores).for_each(|_| drop(scope.spawn(make)))))
}

pub fn signature() -> Result<Duration> {
    let now = jiff::Timestamp::now();
    let ca = Authority::generate("floor", KeyType::Rsa2048, now, now)?;
    let leaf = Leaf {
        public_key: &ca.key().public_key(),
        common_name: "a",
        domain_components: &[],
        addresses: &[],
        usage: Usage::Both,
        now,
        not_after: now,
    };
    Ok(percentile(
        (0..ONE_BY_ONE)
            .map(|_| time_of(|| ca.sign(&leaf)))
            .collect(),
        50,
    ))
}
