//! Runs the issuer in a cluster.

use std::process::ExitCode;

use clap::Parser;
use issuer::Flags;
use keyrail_bus::{Bus, Identity};

fn main() -> ExitCode {
    let flags = Flags::parse();
    keyrail_runtime::run(flags.server.clone(), async |server| {
        let client = keyrail_kube::connect().await?;
        let bus = Bus::connect(Identity::Issuer, flags.bus.clone(), &server).await?;
        issuer::serve(server, flags, client, bus, std::io::stdout()).await
    })
}
