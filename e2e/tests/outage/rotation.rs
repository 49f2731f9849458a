//! Keyrail's own certificates, with lifetimes of a minute.

use std::collections::HashSet;

use jiff::Timestamp;
use keyrail_e2e::{
    Installation, OldClient, PodSpec, SYSTEM, Sandbox, eventually,
    kinds::{OLD_CLASS, POD},
    name, unique, until,
};
use keyrail_pki::Certificate;

const WEBHOOK: &str = "conversion-webhook";
const LIFETIME: &str = "KEYRAIL_INTERNAL_LIFETIME";
const ROTATED: [(&str, &str); 5] = [
    ("bus-csi-node", "identity.pem"),
    ("bus-csi-node", "issuer.pub"),
    ("bus-nats", "server.pem"),
    ("bus-nats", "route.pem"),
    ("conversion-webhook-tls", "identity.pem"),
];

/// Starts a Pod that needs every server on the bus, and checks that none of the kubelet's calls
/// failed.
async fn mount_without_failure(sandbox: &Sandbox, node: &str) {
    let pod = PodSpec::new(unique("web"))
        .on(node)
        .with_listener()
        .inline("tls", &[("scope", "listener-volume=listener")]);
    let pod = sandbox.create(pod).await;
    sandbox.give_addresses(&pod, &["web.example"]).await;
    sandbox.until_ready(&pod).await;
    assert_eq!(sandbox.mount_failures(&pod).await, [""; 0]);
    sandbox.pods().delete(name(&pod)).await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn mounts_go_on_through_rotations_and_all_comes_back_after_everything_expired() {
    let installation = Installation::borrow().await;
    let sandbox = Sandbox::new().await;
    let cluster = &sandbox.cluster;
    let keepers = ["issuer", WEBHOOK].map(|name| installation.workload(name));
    sandbox.provide_listener_claim().await;
    let client = OldClient::start(cluster);
    for keeper in &keepers {
        keeper.set_variable(LIFETIME, Some("1m")).await;
    }

    let (mut seen, mut mounts) = (ROTATED.map(|_| HashSet::new()), 0);
    let started = std::time::Instant::now();
    // The first value, and three more.
    while seen.iter().any(|values| values.len() < 4) {
        assert!(started.elapsed().as_secs() < 600, "the rotations stopped");
        for ((secret, key), values) in ROTATED.iter().zip(&mut seen) {
            values.insert(cluster.secret_value(SYSTEM, secret, key).await);
        }
        mount_without_failure(&sandbox, ["node1", "node2"][mounts % 2]).await;
        mounts += 1;
    }
    eprintln!("{mounts} mounts through three rotations, and none failed");
    client.finish_without_error().await;

    tokio::join!(keepers[0].scale(0), keepers[1].scale(0));
    for keeper in &keepers {
        keeper.set_variable(LIFETIME, None).await;
    }
    for secret in ["bus-authority", "conversion-webhook-tls"] {
        let stored = cluster
            .secret_value(SYSTEM, secret, "generations.json")
            .await;
        for generation in serde_json::from_slice::<Vec<serde_json::Value>>(&stored).unwrap() {
            let expiry: Timestamp = keyrail_e2e::text(&generation["expires"]).parse().unwrap();
            until("its expiry", async || Timestamp::now() > expiry).await;
        }
    }
    let served =
        Certificate::from_pem(&cluster.secret_value(SYSTEM, "bus-nats", "server.pem").await)
            .unwrap();
    assert!(served.not_after() < Timestamp::now());
    cluster.within(SYSTEM, POD).delete_all().await;
    tokio::join!(keepers[0].scale(2), keepers[1].scale(1));
    installation.until_settled().await;
    mount_without_failure(&sandbox, "node1").await;
    eventually("v1alpha1", async || {
        Ok(cluster.all(OLD_CLASS).try_get("tls").await?)
    })
    .await;
}
