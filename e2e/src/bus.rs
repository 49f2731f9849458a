//! Speaks on the bus in a binary's place.

use std::path::Path;

use keyrail_bus::{AskError, Bus, BusFlags, Identity, Retries};
use keyrail_messages::issue::{Issue, Verdict};
use keyrail_pki::PublicKey;
use keyrail_runtime::Server;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::{Cluster, until, wait::patience};

pub async fn connect(cluster: &Cluster, identity: Identity, credentials: &Path) -> Bus {
    connect_to(&cluster.bus_url(), identity, credentials).await
}

pub(crate) async fn connect_to(url: &str, identity: Identity, credentials: &Path) -> Bus {
    let flags = BusFlags {
        bus_url: url.parse().ok(),
        bus_credentials: credentials.into(),
        bus_tls: None,
    };
    let bus = Bus::connect(identity, flags, &Server::default())
        .await
        .unwrap();
    until("the bus", async || bus.connected().cause().is_none()).await;
    bus
}

/// For the first mount of the Pod's volume `tls`.
pub fn question(token: &str, pod: &Value, key: &PublicKey) -> Issue {
    Issue {
        token: token.into(),
        pod: serde_json::from_value(pod["metadata"].clone()).unwrap(),
        volume: "tls".parse().unwrap(),
        public_key: Some(key.clone()),
        pod_is_deleting: false,
        is_renewal: false,
        pod_has_ips: false,
        check: None,
        needs_password: false,
        source: None,
    }
}

pub async fn is_issued(bus: &Bus, question: &Issue) -> Result<bool, AskError> {
    Ok(matches!(
        bus.ask_sealed(question, Retries::default().timeout())
            .await?,
        Verdict::Issued(_)
    ))
}

/// Asks at csi-node's pace, which is what the issuers must keep up with.
pub async fn until_issued(bus: &Bus, question: &Issue) {
    let (deadline, mut pace) = (Instant::now() + patience(), Retries::default());
    loop {
        let outcome = bus.ask_sealed(question, pace.timeout()).await;
        if matches!(outcome, Ok(Verdict::Issued(_))) {
            return;
        }
        assert!(
            Instant::now() < deadline,
            "gave up waiting for a certificate: {outcome:?}"
        );
        pace.note(&outcome);
        sleep(pace.pause()).await;
    }
}
