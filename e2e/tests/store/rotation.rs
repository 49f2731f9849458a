use keyrail_e2e::until;
use serde_json::{Value, json};

use crate::scene::{STATUS, STYLES, Scene, Store, ask_for_refresh, consumer, synced, value};

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_failed_refresh_keeps_the_files_the_next_replaces_them_and_an_idle_store_moves_nothing() {
    let scene = Scene::new(json!([synced("db", "Opaque", &[("password", "password")])])).await;
    scene.rotate("1S").await;
    let mut mounted = Vec::new();
    for style in STYLES {
        let (pod, mount) = scene.pod(style, style).await;
        mounted.push((pod, mount.publish().await));
    }
    scene.store.put(".fail", "the store is sealed");
    for (pod, _) in &mounted {
        scene
            .sandbox
            .event(
                pod,
                "RefreshFailed",
                &["old files stay", "provider test", "the store is sealed"],
            )
            .await;
    }
    // The provider goes on to write these before it fails.
    scene.store.put("password", "second");
    scene.store.until_asked(2).await;
    assert!(
        mounted
            .iter()
            .all(|(_, volume)| volume.read("password") == "first")
    );

    scene.store.remove(".fail");
    until("the new files", async || {
        mounted
            .iter()
            .all(|(_, volume)| volume.read("password") == "second")
    })
    .await;
    let secret = scene
        .secrets()
        .until("db", "to follow", |it| value(it, "password") == "second")
        .await;
    for style in STYLES {
        let name = format!("{style}-{}-app", scene.sandbox.namespace);
        scene
            .sandbox
            .objects(STATUS)
            .until(&name, "to follow", |it| {
                it["status"]["objects"][0]["version"] == "6"
            })
            .await;
    }
    let state = async || {
        (
            scene.sandbox.objects(STATUS).list().await,
            mounted[0].1.0.join("..data").read_link().unwrap(),
        )
    };
    let before = state().await;
    scene.store.until_asked(6).await;
    assert_eq!(
        (scene.secrets().get("db").await, state().await),
        (secret, before)
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_class_can_turn_rotation_off_and_still_be_refreshed_on_request() {
    let mut scene = Scene::new(Value::Null).await;
    // Another class on the node rotates, and is the clock of this test.
    let clock = Store::new();
    scene
        .classes()
        .create("clock", clock.class("test", Value::Null))
        .await;
    scene
        .start_driver_with(&["--rotation-interval", "1s"])
        .await;
    scene.rotate("never").await;
    scene
        .place(consumer("clock", json!({"secretProviderClass": "clock"})))
        .await
        .1
        .publish()
        .await;
    let (pod, mount) = scene.pod("web", "answer").await;
    let volume = mount.publish().await;
    scene.store.put("password", "second");
    mount.publish().await;
    clock.until_asked(3).await;
    assert_eq!(
        (
            volume.read("password").as_str(),
            scene.store.requests().len()
        ),
        ("first", 1)
    );

    ask_for_refresh(&scene.classes(), "app").await;
    until("the refresh", async || volume.read("password") == "second").await;
    scene.rotate("hourly").await;
    scene
        .sandbox
        .event(&pod, "InvalidRotation", &["rotation is off", "`2m`"])
        .await;
    assert_eq!(scene.store.requests().len(), 2);
}
