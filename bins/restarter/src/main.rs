//! Runs the restarter in a cluster.

use std::process::ExitCode;

use clap::Parser;
use restarter::Flags;

fn main() -> ExitCode {
    keyrail_runtime::run(Flags::parse().server, async |server| {
        restarter::serve(server, keyrail_kube::connect().await?).await;
        Ok(())
    })
}
