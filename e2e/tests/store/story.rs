//! Real Pods, a real kubelet and a provider's DaemonSet.

use keyrail_e2e::{
    Sandbox, Workload, eventually,
    kinds::{DAEMON_SET, SECRET},
    provider::{self, Dedicated},
    unique,
};
use serde_json::{Value, json};

use crate::scene::{CLASS, Store, ask_for_refresh, consumer, synced};

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_pod_on_a_tainted_node_is_told_what_is_missing_and_then_runs_with_its_files_and_env() {
    let (sandbox, store, provider, dedicated) = (
        Sandbox::new().await,
        Store::new(),
        unique("aws"),
        Dedicated::taint(),
    );
    let set = format!("csi-provider-{provider}");
    sandbox
        .objects(DAEMON_SET)
        .create(&set, provider::test_daemon_set(&provider, store.0.path()))
        .await;
    let mut class = store.class(
        &provider,
        json!([synced("db", "Opaque", &[("password", "password")])]),
    );
    (
        class["spec"]["parameters"]["style"],
        class["spec"]["parameters"]["mode"],
    ) = ("itself".into(), "440".into());
    sandbox.objects(CLASS).create("app", class).await;
    sandbox
        .objects(SECRET)
        .create("login", json!({"stringData": {"clientid": "me-myself"}}))
        .await;

    let tolerations = dedicated.tolerations();
    let pod = consumer(
        "web",
        json!({"secretProviderClass": "app", "keyrail.dev/reload-signal": "SIGHUP"}),
    )
    .logging_signals()
    .with("tolerations", tolerations.clone());
    let mut pod = pod.with("nodeSelector", json!({"kubernetes.io/hostname": "node2"}));
    let spec = &mut pod.manifest["spec"];
    spec["volumes"][0]["csi"]["nodePublishSecretRef"] = json!({"name": "login"});
    spec["containers"][0]["env"] = json!([{"name": "PASSWORD", "valueFrom": {"secretKeyRef": {"name": "db", "key": "password"}}}]);
    let pod = sandbox.create(pod).await;
    let who = format!("provider {provider} on node node2");
    sandbox.event(&pod, "ProviderMissing", &[&who]).await;
    let cause = format!(
        "DaemonSet {}/{set} does not tolerate the taint dedicated=db:NoSchedule",
        sandbox.namespace
    );
    let fix = r#"{key: "dedicated", value: "db", effect: NoSchedule}"#;
    sandbox
        .event(
            &pod,
            "NodeNotCovered",
            &[
                &format!("node node2 lacks provider {provider}"),
                &cause,
                fix,
            ],
        )
        .await;

    store.put(".hang", "");
    store.put(".fail", "AccessDeniedException");
    sandbox
        .objects(DAEMON_SET)
        .patch(
            &set,
            json!({"spec": {"template": {"spec": {"tolerations": tolerations}}}}),
        )
        .await;
    sandbox.event(&pod, "ProviderSilent", &[&who]).await;
    store.remove(".hang");
    sandbox
        .event(&pod, "ProviderFailed", &[&who, "AccessDeniedException"])
        .await;
    store.remove(".fail");
    sandbox.until_ready(&pod).await;
    let inside = || {
        sandbox.exec(
            &pod,
            "echo $(id -u) $PASSWORD $(cat /store/password) $(stat -c %a:%g /store/password)",
        )
    };
    assert_eq!(inside().unwrap(), "1000 first first 440:1000\n");
    let events = sandbox.events(&pod).await;
    assert!(
        !events.iter().any(|(reason, _)| reason == "Failed"),
        "the container's start was retried: {events:#?}"
    );

    store.put("password", "second");
    ask_for_refresh(&sandbox.pods(), "web").await;
    eventually("the container to see the new file", async || {
        anyhow::ensure!(inside()? == "1000 first second 440:1000\n");
        Ok(())
    })
    .await;

    sandbox.until_logged(&pod, "main", &["ready", "HUP"]).await;

    let request = &store.requests()[0];
    assert_eq!(request["secrets"]["clientid"], "me-myself");
    let tokens: Value = serde_json::from_str(
        request["attributes"]["csi.storage.k8s.io/serviceAccount.tokens"]
            .as_str()
            .unwrap(),
    )
    .unwrap();
    let token = tokens["sts.amazonaws.com"]["token"].as_str().unwrap();
    for workload in ["csi-node", "store-sync"] {
        let logs = Workload::new(&sandbox.cluster, workload).logs().await;
        assert!(
            logs.contains(&sandbox.namespace)
                && !logs.contains(token)
                && !logs.contains("me-myself")
        );
    }
    sandbox.pods().delete("web").await;
    sandbox.objects(SECRET).until_gone("db").await;
}
