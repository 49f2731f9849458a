//! Reports to store-sync which drivers and providers answer on this node.

use std::time::Duration;

use keyrail_messages::secrets_store::NodeCoverage;
use tokio::time::{Instant, timeout};

use super::state::SecretsStore;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub async fn report_coverage(driver: &SecretsStore) {
    let (providers, bus) = (&driver.providers, &driver.context.bus);
    let drivers = [keyrail_volume::DRIVER, keyrail_api::secrets_store::DRIVER].map(str::to_owned);
    let (mut connections, mut sockets, mut due) = (bus.connections(), Vec::new(), Instant::now());
    loop {
        // Some providers log each call, so between reports only their sockets are looked at.
        let found = providers.sockets();
        if found != sockets || due <= Instant::now() {
            let (node, drivers) = (providers.node.clone(), drivers.clone().into());
            bus.report(&NodeCoverage {
                node,
                drivers,
                providers: providers.answering(&found).await,
            })
            .await;
            (sockets, due) = (found, Instant::now() + NodeCoverage::EVERY);
        }
        if timeout(POLL_INTERVAL, connections.changed()).await.is_ok() {
            due = Instant::now();
        }
    }
}
