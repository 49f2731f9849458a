//! Pods talk mutual TLS while their certificates, their CA and Keyrail itself are replaced under
//! them.
#![cfg(test)]

use std::collections::HashSet;

use jiff::Timestamp;
use keyrail_e2e::{
    Handshakes, Sandbox, Volume, Workload, eventually_within, name, restart_time, unique,
};
use serde_json::json;

const RESTARTED: &str = "restarted";

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn no_connection_fails_through_three_ca_rotations_and_restarts() {
    let sandbox = Sandbox::new().await;
    let class = sandbox
        .quick_class(json!({"ca": {"caCertificateLifetime": "96s", "caCertificateRetirementDuration": "0s"}}))
        .await;
    let options = [
        ("class", &*class),
        ("backend.autotls.cert.jitter-factor", "0"),
    ];
    let handshakes = Handshakes::start(&sandbox, &options).await;
    let volume = Volume::of(&handshakes.server, "tls");

    // As commons-operator and a StatefulSet would.
    let restart_at_the_annotated_time = async {
        loop {
            let pod = handshakes.client_that_copies(&unique(RESTARTED), RESTARTED);
            let pod = sandbox.create(pod.claim("tls", &options)).await;
            sandbox
                .pods()
                .until(name(&pod), "to be due", |pod| {
                    restart_time(pod).is_some_and(|time| time <= Timestamp::now())
                })
                .await;
            sandbox.pods().delete(name(&pod)).await;
            sandbox.pods().until_gone(name(&pod)).await;
        }
    };
    let rotate = async {
        let mut signers = HashSet::from([volume.signer()]);
        for restarted in [Some("csi-node"), Some("issuer"), None] {
            let new_signer = async || {
                volume.until_renewed().await;
                anyhow::ensure!(signers.insert(volume.signer()), "the same CA signs");
                Ok(())
            };
            eventually_within(
                std::time::Duration::from_secs(240),
                "a new CA to sign",
                new_signer,
            )
            .await;
            if let Some(name) = restarted {
                Workload::new(&sandbox.cluster, name).roll().await;
            }
            tokio::join!(
                handshakes.until_more_succeed(Handshakes::RELOADING),
                handshakes.until_more_succeed(RESTARTED),
            );
        }
    };
    tokio::select! {
        () = rotate => {}
        () = restart_at_the_annotated_time => {}
    }
    let [reloading, restarted] =
        [Handshakes::RELOADING, RESTARTED].map(|it| handshakes.answers(it));
    eprintln!("{reloading} and {restarted} connections");
    handshakes.assert_none_failed();
}
