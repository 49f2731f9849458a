//! Volumes that ask for a restart or a signal when their store changes.

use keyrail_e2e::{restart_time, until};
use serde_json::{Value, json};

use crate::scene::{Scene, ask_for_refresh, consumer};

fn attributes(key: &str, value: &str) -> Value {
    json!({"secretProviderClass": "app", "style": "answer", key: value})
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_change_gives_a_restart_time_only_to_a_pod_that_asks_for_one() {
    let scene = Scene::new(json!([])).await;
    let (_, asking) = scene
        .place(consumer(
            "asking",
            attributes("keyrail.dev/renewal", "restart"),
        ))
        .await;
    let (_, other) = scene.pod("other", "answer").await;
    asking.publish().await;
    let volume = other.publish().await;
    scene.store.put("password", "second");
    ask_for_refresh(&scene.classes(), "app").await;
    until("the new files", async || {
        volume.read("password") == "second"
    })
    .await;
    let is_due = |pod: &Value| restart_time(pod).is_some_and(|time| time <= jiff::Timestamp::now());
    scene
        .sandbox
        .pods()
        .until("asking", "to be due for a restart", is_due)
        .await;
    assert_eq!(restart_time(&scene.sandbox.pods().get("other").await), None);
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_signal_that_would_stop_the_program_is_refused() {
    let scene = Scene::new(json!([])).await;
    let (pod, mount) = scene
        .place(consumer(
            "web",
            attributes("keyrail.dev/reload-signal", "SIGKILL"),
        ))
        .await;
    mount.try_publish().await.unwrap_err();
    scene
        .sandbox
        .event(&pod, "InvalidOption", &["SIGKILL", "SIGHUP"])
        .await;
    scene.assert_nothing_is_left(&mount);
}
