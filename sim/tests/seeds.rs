//! Runs the simulation's seeds, each in a process of its own.
#![cfg(test)]

use std::{
    num::NonZero,
    process::Command,
    sync::atomic::{AtomicU64, Ordering},
    thread,
    time::Duration,
};

use keyrail_sim::scenario::Summary;
use keyrail_volume::duration::DAY;

const SEEDS: u64 = 200;

fn run(seed: u64) -> Result<Summary, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_keyrail-sim"));
    // No variable may set a server's flag, or slow it with logs.
    let output = command.arg(seed.to_string()).env_clear().output().unwrap();
    serde_json::from_slice(&output.stdout).map_err(|_| {
        let cause = String::from_utf8_lossy(&output.stderr);
        format!("seed {seed} fails {}", cause.trim())
    })
}

#[test]
fn the_promises_hold_for_every_seed() {
    let seeds = std::env::var("KEYRAIL_SEEDS").map_or(SEEDS, |it| it.parse().unwrap());
    let next = AtomicU64::new(0);
    let work = || {
        let own = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        own.take_while(|seed| *seed < seeds)
            .map(run)
            .collect::<Vec<_>>()
    };
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let outcomes: Vec<_> = thread::scope(|scope| {
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        workers
            .into_iter()
            .flat_map(|it| it.join().unwrap())
            .collect()
    });

    let failures: Vec<_> = outcomes
        .iter()
        .filter_map(|it| it.as_ref().err().cloned())
        .collect();
    assert!(
        failures.is_empty(),
        "{}\n{} seeds fail. To see one again: RUST_LOG=info cargo run --bin keyrail-sim SEED",
        failures.join("\n"),
        failures.len(),
    );
    let passed = || outcomes.iter().flatten();
    let simulated: Duration = passed().map(|it| it.simulated).sum();
    let stepped: Duration = passed().map(|it| it.stepped).sum();
    println!(
        "{seeds} seeds: {:.0} days, of which {:.1} hours in steps, and {} signatures",
        simulated.div_duration_f64(DAY),
        stepped.as_secs_f64() / 3600.0,
        passed().map(|it| it.signatures).sum::<usize>(),
    );
    assert!(simulated >= DAY * 365, "the seeds cover less than a year");
}

#[test]
fn a_seed_runs_the_same_way_again() {
    for seed in 1..=4 {
        assert_eq!(run(seed).unwrap(), run(seed).unwrap(), "seed {seed}");
    }
}
