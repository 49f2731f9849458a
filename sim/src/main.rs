//! Runs one seed, and prints its summary as JSON. With `RUST_LOG`, it also prints the servers' logs.
//!
//! Each seed has a process of its own, because tokio's choices depend on a global counter.

mod entropy;

use std::process::ExitCode;

use anyhow::{Context, Result};
use keyrail_runtime::clock;
use tracing_subscriber::{EnvFilter, fmt::format::Writer};

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    let seed = std::env::args().nth(1).and_then(|it| it.parse().ok());
    let seed = seed.context("give a seed, such as 7")?;
    entropy::seed(seed);
    // tokio would only end the task.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        std::process::exit(1);
    }));
    if let Ok(filter) = EnvFilter::try_from_default_env() {
        let time: fn(&mut Writer<'_>) -> _ = |out| write!(out, "{:.3}", clock::now());
        let logs = tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_timer(time);
        logs.with_ansi(false).with_writer(std::io::stderr).init();
    }
    let summary = keyrail_sim::scenario::run(seed)?;
    println!("{}", serde_json::to_string(&summary)?);
    Ok(())
}
