//! Generated CAs, replaced on a timer and on demand.

use jiff::{SignedDuration, Timestamp};
use keyrail_e2e::{
    kinds::{CLASS, SECRET},
    name, until,
};
use serde_json::{Value, json};

use crate::{Scene, lifecycle::restart_time};

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn successors_are_made_and_the_dead_are_pruned_with_no_pod_at_all() {
    let sandbox = keyrail_e2e::Sandbox::new().await;
    sandbox
        .put_secret("ca", Value::Null, json!({"notes": "ours"}))
        .await;
    sandbox.quick_class(json!({"ca": {"caCertificateLifetime": "16s", "caCertificateRetirementDuration": "0s"}})).await;
    let secrets = sandbox.objects(SECRET);
    let first = secrets
        .until("ca", "to be filled", |secret| {
            secret["data"]["0.ca.key"].is_string()
        })
        .await["data"]["0.ca.key"]
        .take();
    let has_first = |secret: &Value| {
        secret["data"]
            .as_object()
            .unwrap()
            .values()
            .any(|value| *value == first)
    };
    assert!(has_first(
        &secrets
            .until("ca", "to have a successor", |secret| {
                secret["data"]["1.ca.crt"].is_string()
            })
            .await
    ));
    let pruned = secrets
        .until("ca", "to lose the first", |secret| !has_first(secret))
        .await;
    assert!(pruned["data"]["0.ca.key"].is_string() && pruned["data"]["notes"].is_string());
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_rotation_on_demand_waits_for_restart_volumes_or_brings_them_forward() {
    let scene = Scene::new().await;
    let (class, classes) = (
        scene.sandbox.quick_class(json!({})).await,
        scene.sandbox.cluster.all(CLASS),
    );
    let in_place = scene.inline(&[("class", &class)]).await.1.publish().await;
    let (pod, mount) = scene.claim(&[("class", &class)]).await;
    let restarted = mount.publish().await;
    let (old_ca, old_signer, restart) = (
        in_place.trust().remove(0),
        in_place.signer(),
        restart_time(&scene, &pod).await,
    );
    let ask = async |request: &str, within: Value, phase: &str| {
        let annotations =
            json!({"keyrail.dev/rotate-ca": request, "keyrail.dev/rotate-ca-within": within});
        classes
            .patch(&class, json!({"metadata": {"annotations": annotations}}))
            .await;
        let has_reached =
            |rotation: &Value| rotation["request"] == request && rotation["phase"] == phase;
        classes
            .until(&class, phase, |class| {
                has_reached(&class["status"]["rotation"])
            })
            .await
    };
    ask("1", json!("soon"), "Refused").await;

    ask("1", Value::Null, "Publishing").await;
    until("the new bundle", async || in_place.trust().len() == 2).await;
    assert_eq!(
        (in_place.signer(), restarted.trust().len()),
        (old_signer.clone(), 1)
    );
    assert_eq!(restart_time(&scene, &pod).await, restart);

    ask("2", json!("16s"), "Publishing").await;
    scene
        .sandbox
        .event(&pod, "RestartHastened", &["a new CA signs"])
        .await;
    until("an earlier restart", async || {
        restart_time(&scene, &pod).await < Timestamp::now() + SignedDuration::from_mins(1)
    })
    .await;
    // Nothing evicts the Pod here.
    scene
        .sandbox
        .event(&pod, "RestartOverdue", &["last resort"])
        .await;
    // Nor can it end, since the claim's program never gets the new files.
    let is_withdrawn = |it: &Value| it["status"]["rotation"]["withdrawnAt"].is_string();
    let withdrawn = classes.until(&class, "to withdraw", is_withdrawn).await;
    assert_eq!(withdrawn["status"]["rotation"]["phase"], "Replacing");
    for volume in [&in_place, &restarted] {
        until(name(&pod), async || {
            volume.signer() != old_signer && volume.check().is_ok()
        })
        .await;
    }
    until("the old CA to go", async || {
        let trust = [in_place.trust(), restarted.trust()];
        trust
            .iter()
            .all(|it| it.len() == 1 && !it.contains(&old_ca))
    })
    .await;
    scene
        .sandbox
        .objects(SECRET)
        .until("ca", "to be pruned", |secret| {
            secret["data"].as_object().unwrap().len() == 2
        })
        .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_ca_that_is_replaced_outright_brings_restarts_forward() {
    let scene = Scene::new().await;
    let (pod, mount) = scene
        .claim(&[("class", &scene.sandbox.quick_class(json!({})).await)])
        .await;
    mount.publish().await;
    let other = keyrail_e2e::openssl::Ca::new("other", 365);
    scene
        .sandbox
        .put_secret(
            "ca",
            json!({}),
            json!({"0.ca.crt": other.certificate, "0.ca.key": other.key}),
        )
        .await;
    scene
        .sandbox
        .event(&pod, "RestartHastened", &["a new CA signs"])
        .await;
}
