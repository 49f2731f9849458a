//! Converts between the versions of SecretClass. The Lease holder also renews the webhook's
//! certificate, sets the CRD's `caBundle` and migrates stored objects.

mod crd;
mod review;

use std::{process::ExitCode, time::Duration};

use clap::Parser;
use keyrail_bus::{Bus, BusFlags, Identity};
use keyrail_lease::Election;
use keyrail_messages::reports::ConversionState;
use keyrail_runtime::{Server, ServerFlags};
use keyrail_webhook::{Webhook, WebhookFlags};

use crate::crd::Crd;

const NAME: &str = "conversion-webhook";
const REPORT_EVERY: Duration = Duration::from_secs(5);

#[derive(Parser)]
#[command(version, about)]
struct Flags {
    #[command(flatten)]
    webhook: WebhookFlags,
    #[command(flatten)]
    bus: BusFlags,
    #[command(flatten)]
    server: ServerFlags,
}

fn main() -> ExitCode {
    let flags = Flags::parse();
    keyrail_runtime::run(flags.server.clone(), async |server| {
        serve(server, flags).await
    })
}

async fn serve(server: Server, flags: Flags) -> anyhow::Result<()> {
    let client = keyrail_kube::connect().await?;
    // Readiness needs neither the bus nor the Lease: any replica with the certificate can convert.
    let webhook = Webhook::start(&server, client.clone(), NAME, flags.webhook);
    let bus = Bus::connect(Identity::ConversionWebhook, flags.bus, &server).await?;
    let crd = Crd::watch(&server, client.clone());
    let election = Election::new(&server, client, NAME);
    let report = async || {
        loop {
            bus.report(&ConversionState {
                lease_holder: election.identity().to_owned(),
                trouble: crd.problem(),
            })
            .await;
            tokio::time::sleep(REPORT_EVERY).await;
        }
    };
    let lead = election.lead(async || {
        tokio::join!(
            webhook.keep_certificate(async |bundle| crd.set_ca_bundle(bundle).await),
            crd.migrate(),
            report()
        );
    });
    tokio::try_join!(webhook.serve(review::routes(&server.metrics)), async {
        lead.await;
        Ok(())
    })?;
    Ok(())
}
