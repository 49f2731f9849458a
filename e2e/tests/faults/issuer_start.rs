use futures::future::join_all;
use keyrail_e2e::{PodSpec, Process, kinds::CLASS, until};
use serde_json::json;

use crate::{LIFETIME, Scene};

const VOLUMES: usize = 40;

async fn checks(issuer: &Process) -> f64 {
    let series = r#"keyrail_issuer_verdicts_total{verdict="checked"}"#;
    issuer.metric(series).await
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn volumes_at_rest_and_an_issuer_that_starts_draw_no_crowd_and_no_false_event() {
    // So that only a notification can bring the news at the end.
    let scene = Scene::new(&["--check-every", "1d"]).await;
    let Scene {
        node,
        servers,
        sandbox,
    } = &scene;
    let class = sandbox.quick_class(json!({})).await;
    let mut old = servers.start("issuer", &[]).await;
    let pod = PodSpec::new("web").inline("short", &[("class", &class), (LIFETIME, "4s")]);
    let pod = (0..VOLUMES).fold(pod, |pod, number| {
        pod.inline(&format!("v{number}"), &[("class", &class)])
    });
    let pod = scene.place(pod).await;
    let publish = async |name: String| node.mount(&pod, &name).publish().await;
    join_all((0..VOLUMES).map(|number| publish(format!("v{number}")))).await;
    let short = publish("short".to_owned()).await;
    short.until_renewed().await;
    assert_eq!(checks(&old).await, 0.0);

    let new = servers.start("issuer", &[]).await;
    assert!(old.stop().await);
    short.until_renewed().await;
    short.until_renewed().await;
    let crowd = checks(&new).await;
    assert!(crowd < VOLUMES as f64 / 2.0, "{crowd} checks");
    let events = sandbox.events(&pod).await;
    assert!(
        events.iter().all(|(reason, _)| reason != "RenewalFailed"),
        "{events:#?}"
    );
    // News still travels.
    let classes = sandbox.cluster.all(CLASS);
    classes.patch(&class, json!({"spec": {"policy": {}}})).await;
    until("the checks", async || checks(&new).await >= VOLUMES as f64).await;
}
