//! A deleting Pod's call ends at once, whichever server is frozen or gone.

use keyrail_e2e::{Frozen, Mount, promptly};
use tokio::task::JoinHandle;
use tonic::Status;

use crate::Scene;

type Call = JoinHandle<Result<(), Status>>;

/// A call that is held for its listener.
async fn hold(scene: &Scene, name: &str) -> (Mount, Call) {
    let (pod, mount) = scene.with_listener(name).await;
    let call = mount.begin();
    scene.sandbox.event(&pod, "WaitingForListener", &[]).await;
    (mount, call)
}

/// Deletes the held call's Pod once the outage shows. Returns the call of a Pod that only waits for
/// `component`.
async fn delete_without(scene: &Scene, component: &str, (mount, call): (Mount, Call)) -> Call {
    let (sandbox, name) = (&scene.sandbox, mount.pod_name());
    let (live, of_live) = scene.with_listener(&format!("beside-{name}")).await;
    sandbox.give_addresses(&live, &["live.example"]).await;
    let waiting = of_live.begin();
    sandbox
        .event(&live, "KeyrailUnavailable", &[component])
        .await;

    sandbox.pods().delete(name).await;
    promptly("the call", call).await.unwrap().unwrap();
    mount.volume.assert_throwaway();
    mount.unpublish().await;
    mount.publish().await.assert_throwaway();
    assert!(mount.volume.names().is_empty());
    waiting
}

async fn deletion_never_waits_for(binary: &str, other: &str) {
    let scene = Scene::new(&[]).await;
    let start = async |binary| scene.servers.start(binary, &[]).await;
    let (mut server, _other) = tokio::join!(start(binary), start(other));

    let held = hold(&scene, "first").await;
    let frozen = Frozen::new(vec![server.pid()]);
    let live = delete_without(&scene, binary, held).await;
    drop(frozen);
    live.await.unwrap().unwrap();

    let held = hold(&scene, "second").await;
    assert!(server.stop().await);
    let live = delete_without(&scene, binary, held).await;
    let _successor = start(binary).await;
    live.await.unwrap().unwrap();
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn deletion_never_waits_for_nats() {
    let mut scene = Scene::new(&[]).await;
    let _servers = tokio::join!(
        scene.servers.start("issuer", &[]),
        scene.servers.start("listener-resolver", &[])
    );

    let held = hold(&scene, "first").await;
    let frozen = Frozen::new(vec![scene.servers.nats()]);
    let live = delete_without(&scene, "NATS", held).await;
    drop(frozen);
    live.await.unwrap().unwrap();

    let held = hold(&scene, "second").await;
    scene.servers.stop_nats();
    let live = delete_without(&scene, "NATS", held).await;
    scene.servers.start_nats();
    live.await.unwrap().unwrap();
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn deletion_never_waits_for_the_issuer() {
    deletion_never_waits_for("issuer", "listener-resolver").await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn deletion_never_waits_for_the_resolver() {
    deletion_never_waits_for("listener-resolver", "issuer").await;
}
