use std::time::{Duration, Instant};

use futures::future::join_all;
use jiff::Timestamp;
use keyrail_e2e::PodSpec;
use serde_json::json;

use crate::{LIFETIME, Scene};

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn known_pods_are_renewed_through_three_minutes_without_the_api_server() {
    let scene = Scene::new(&[]).await;
    let Scene {
        node,
        servers,
        sandbox,
    } = &scene;
    sandbox
        .put_secret("password", json!({}), json!({"password": "secret"}))
        .await;
    let store = [
        (LIFETIME, "90s"),
        ("format", "tls-pkcs12"),
        ("keyrail.dev/pkcs12-password-secret", "password"),
    ];
    let stores = ["store1", "store2", "store3", "store4"];
    let pod = PodSpec::new("web").inline("tls", &[(LIFETIME, "60s")]);
    let pod = stores
        .iter()
        .fold(pod, |pod, name| pod.inline(name, &store));
    let warm = servers.start("issuer", &[]).await;
    let pod = scene.place(pod).await;
    let publish = async |name| node.mount(&pod, name).publish().await;
    let (volume, stores) = tokio::join!(publish("tls"), join_all(stores.map(publish)));
    // A node whose token no issuer has seen.
    let mut stranger = servers.node().await;
    let waiting = sandbox
        .create(PodSpec::new("new").on(&stranger.name).inline("tls", &[]))
        .await;
    stranger.start_driver().await;
    let mut mount = stranger.mount(&waiting, "tls");
    mount.timeout = Duration::from_secs(40);
    // This replica has seen neither the node's token nor the password, and is the quicker to answer.
    let cold = servers.start("issuer", &[]).await;

    let ways = [&servers.api, &node.api, &stranger.api];
    ways.iter().for_each(|way| way.cut());
    let (began, call) = (Instant::now(), mount.begin());
    let mut glances = tokio::time::interval(Duration::from_secs(1));
    while began.elapsed() < Duration::from_secs(180) {
        glances.tick().await;
        let now = Timestamp::now();
        let in_stores = stores.iter().map(|it| (it, it.leaf_in_keystore("secret")));
        for (volume, leaf) in in_stores.chain([(&volume, volume.leaf())]) {
            assert!(
                now < leaf.not_after(),
                "{volume:?} expired after {:?}",
                began.elapsed()
            );
        }
    }
    ways.iter().for_each(|way| way.mend());
    let refusal = call.await.unwrap().unwrap_err();
    assert!(
        refusal
            .message()
            .contains("the API server cannot be reached"),
        "{refusal}"
    );
    mount.publish().await;
    let events = sandbox.events(&waiting).await;
    assert!(
        events
            .iter()
            .all(|(reason, _)| reason != "NodeNotAuthenticated")
    );
    tokio::join!(warm.until_ready(), cold.until_ready());
}
