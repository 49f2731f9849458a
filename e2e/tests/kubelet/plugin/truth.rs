//! Pods that `explain` must not call in order.

use futures::future::join_all;
use keyrail_e2e::{
    PodSpec, Sandbox, eventually,
    kinds::{PROVIDER_CLASS, SERVICE},
    plugin, unique,
};
use serde_json::json;

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn each_mistake_is_trouble_and_all_are_listed() {
    let sandbox = Sandbox::new().await;
    let reading = |name| PodSpec::new(name).running("cat /tls/tls.key; exec sleep infinity");
    let driver = |name, driver| {
        let csi =
            json!({"driver": driver, "volumeAttributes": {"secrets.stackable.tech/class": "tls"}});
        PodSpec::new(name).volume("tls", "csi", csi)
    };
    let no_group = json!({"runAsUser": 1000, "runAsGroup": 1000});
    let cases: [(_, &[_]); 6] = [
        (
            driver("slip", "secret.stackable.tech"),
            &["write secrets.stackable.tech"],
        ),
        (
            driver("brand", "keyrail.dev"),
            &["write secrets.stackable.tech"],
        ),
        (
            PodSpec::new("two").inline("tls", &[("scop", "pod"), ("formt", "tls-pem")]),
            &["scop\"", "formt\""],
        ),
        (
            reading("group")
                .with("securityContext", no_group)
                .inline("tls", &[]),
            &["fsGroup"],
        ),
        (
            reading("mode").inline("tls", &[("keyrail.dev/key-mode", "0600")]),
            &["0640", "key-owner"],
        ),
        (
            PodSpec::new("crash").running("exit 1").inline("tls", &[]),
            &["not running", "container main"],
        ),
    ];
    let check = async |(pod, words): (PodSpec, &[&str])| {
        let command = format!("explain {} -n {}", pod.name, sandbox.namespace);
        let created = sandbox.create(pod).await;
        eventually(&command, async || {
            let (status, output) = plugin::run(&command).await;
            let is_named =
                words.iter().all(|it| output.contains(it)) && !output.contains("warning");
            anyhow::ensure!(status == 1 && is_named, "{output}");
            Ok(())
        })
        .await;
        created
    };
    let pods = join_all(cases.map(check)).await;
    sandbox
        .event(&pods[4], "UnreadableFiles", &["0640", "key-owner"])
        .await;

    let class = json!({"spec": {"provider": unique("absent")}});
    sandbox.objects(PROVIDER_CLASS).create("db", class).await;
    plugin::until_first_line_has(
        &format!("spc/db -n {}", sandbox.namespace),
        "runs on no node",
    )
    .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_developer_gets_a_hint_and_advice_that_they_can_follow() {
    let sandbox = Sandbox::new().await;
    let developer = plugin::as_user_with(&sandbox, "edit").await;
    let pod = PodSpec::new("web").inline("tls", &[("scope", "service=wbe")]);
    sandbox.until_ready(&sandbox.create(pod).await).await;
    let explain = async || plugin::run(&format!("explain web {developer}")).await;
    let (status, output) = explain().await;
    assert!(
        status == 0 && output.contains("hint: its scope names the Service wbe"),
        "{output}"
    );
    sandbox
        .objects(SERVICE)
        .create("wbe", json!({"spec": {"clusterIP": "None"}}))
        .await;
    let (_, output) = explain().await;
    assert!(!output.contains("names the Service wbe"), "{output}");

    let lost = sandbox
        .create(PodSpec::new("lost").inline("tls", &[("class", "absent")]))
        .await;
    sandbox
        .event(&lost, "WaitingForClass", &["`kubectl keyrail classes`"])
        .await;
    assert_eq!(plugin::run(&format!("classes {developer}")).await.0, 0);
    let (status, output) = plugin::run(&format!("doctor {developer}")).await;
    assert!(
        status != 0 && output.lines().count() == 1 && output.contains("kubectl keyrail explain"),
        "{output}"
    );
}
