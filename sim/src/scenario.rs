//! What happens in the run of each seed.

mod calendar;
mod cold_replica;
mod crowd;
mod new_root;
mod programs;
mod slow_start;
mod stolen_node;

use std::time::Duration;

use anyhow::{Context, Result};
use fastrand::Rng;
use keyrail_runtime::clock::{self, Simulated};
use serde::{Deserialize, Serialize};
use tokio::task::LocalSet;

use crate::{backend::Backend, world::START};

/// What a run covered. The same seed always gives the same summary.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub simulated: Duration,
    /// The part of that time in which every timer fired.
    pub stepped: Duration,
    pub signatures: usize,
    /// Of objects in the API.
    pub writes: u64,
}

/// Runs on this thread, which must have no runtime.
pub fn run(seed: u64) -> Result<Summary> {
    // The scenario has a generator of its own, so a change in a server leaves its choices alone.
    let mut rng = Rng::with_seed(seed);
    fastrand::seed(rng.u64(..));
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()?;
    LocalSet::new().block_on(&runtime, async {
        let _clock = Simulated::start(START);
        let world = match (seed % 100, seed % 25) {
            (0, _) => calendar::weeks(rng).await,
            (3, _) => slow_start::run().await,
            (_, 1) => crowd::run(rng).await,
            (_, 2) => cold_replica::run(rng).await,
            (_, 4) => new_root::run(rng).await,
            (5 | 55, _) => programs::run(rng, Backend::AutoTls).await,
            (6, _) => programs::run(rng, Backend::CopiedCertificate).await,
            (7, _) => programs::run(rng, Backend::CopiedPassword).await,
            (8, _) => programs::run(rng, Backend::CertManager).await,
            (9, _) => programs::run(rng, Backend::Kerberos).await,
            _ => calendar::days(rng).await,
        };
        let world = world.with_context(|| format!("at {:.3}", clock::now()))?;
        Ok(Summary {
            simulated: world.age(),
            stepped: world.stepped(),
            signatures: world.cluster.audit.signatures(),
            writes: world.cluster.store.version(),
        })
    })
}
