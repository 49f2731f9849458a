//! Reports what answers on this node.

use std::time::Duration;

use keyrail_bus::{Bus, store::NodeCoverage};
use tokio::time::{Instant, timeout};

use super::provider::Providers;

const LOOK_EVERY: Duration = Duration::from_secs(1);

pub async fn report(providers: &Providers, bus: &Bus) {
    let drivers = [keyrail_volume::DRIVER, keyrail_api::store::DRIVER].map(str::to_owned);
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
        if timeout(LOOK_EVERY, connections.changed()).await.is_ok() {
            due = Instant::now();
        }
    }
}
