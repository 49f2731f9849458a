//! Creates Kerberos principals, and gets their keys for the issuer. It has no access to the API
//! server.

mod directory;
mod handler;
mod jobs;
mod kadmin;
mod lockout;
mod tools;

use std::{process::ExitCode, sync::Arc, time::Duration};

use clap::Parser;
use keyrail_bus::{Bus, BusFlags, Identity};
use keyrail_runtime::{Server, ServerFlags};
use keyrail_volume::duration;

use crate::handler::KeytabHandler;

#[derive(Parser)]
#[command(version, about)]
struct Flags {
    /// How long one call to a KDC, kadmin or LDAP server may take
    #[arg(long, env = "KEYRAIL_CALL_DEADLINE", default_value = "20s", value_parser = parse_timeout)]
    call_deadline: Duration,

    /// How many calls one realm gets at a time
    #[arg(long, env = "KEYRAIL_CALLS_PER_REALM", default_value_t = 4, value_parser = clap::value_parser!(u8).range(1..=32))]
    calls_per_realm: u8,

    #[command(flatten)]
    bus: BusFlags,
    #[command(flatten)]
    server: ServerFlags,
}

fn parse_timeout(text: &str) -> anyhow::Result<Duration> {
    let time = duration::parse(text)?;
    anyhow::ensure!(
        (Duration::from_secs(1)..=duration::HOUR).contains(&time),
        "write a time from `1s` to `1h`"
    );
    Ok(time)
}

fn main() -> ExitCode {
    let flags = Flags::parse();
    keyrail_runtime::run(flags.server.clone(), async |server| {
        serve(server, flags).await
    })
}

async fn serve(server: Server, flags: Flags) -> anyhow::Result<()> {
    let bus = Bus::connect(Identity::KeytabMaker, flags.bus, &server).await?;
    server.readiness.require(bus.connected());
    let handler = Arc::new(KeytabHandler::new(
        &server,
        bus.clone(),
        flags.call_deadline,
        flags.calls_per_realm.into(),
    ));
    let serving = handler.clone();
    tokio::try_join!(
        bus.serve_sealed(&server.stop, move |request| serving.clone().handle(request)),
        async {
            Ok(server
                .stop
                .run_until_cancelled(handler.evict_abandoned_jobs())
                .await)
        }
    )?;
    Ok(())
}
