//! Who gets a reload signal, and who never does.

use jiff::Timestamp;
use keyrail_e2e::{FakeNode, PodSpec, Sandbox, text};
use serde_json::{Value, json};

const SIGNAL: &str = "keyrail.dev/reload-signal";

/// Beside `main`, it has `other`, which mounts nothing, and a sidecar.
fn three_containers(name: &str, options: &[(&str, &str)]) -> PodSpec {
    let mut pod = PodSpec::new(name).logging_signals().inline("copy", options);
    let spec = &mut pod.manifest["spec"];
    let (mut other, mut sidecar) = (spec["containers"][0].clone(), spec["containers"][0].clone());
    (other["name"], other["volumeMounts"]) = ("other".into(), json!([]));
    (sidecar["name"], sidecar["restartPolicy"]) = ("sidecar".into(), "Always".into());
    spec["containers"].as_array_mut().unwrap().push(other);
    pod.with("initContainers", json!([sidecar]))
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn each_swap_signals_the_main_process_of_the_chosen_containers_once() {
    let sandbox = Sandbox::new().await;
    let class = sandbox.copying_class(json!({"key": "0"})).await;
    let mounting = three_containers("mounting", &[("class", &class), (SIGNAL, "hup")]);
    let named = three_containers(
        "named",
        &[
            ("class", &class),
            (SIGNAL, "SIGUSR1"),
            ("keyrail.dev/reload-container", "other"),
        ],
    );
    let mounting = sandbox.create(mounting).await;
    let named = sandbox
        .create(named.with("shareProcessNamespace", true))
        .await;
    let expected = [
        (&mounting, "main", Some("HUP")),
        (&mounting, "sidecar", Some("HUP")),
        (&named, "other", Some("USR1")),
        (&mounting, "other", None),
        (&named, "main", None),
        (&named, "sidecar", None),
    ];
    for pod in [&mounting, &named] {
        sandbox.until_ready(pod).await;
    }
    // Like the main process, its parent is outside the container. A signal would end it.
    sandbox
        .exec(&mounting, "sleep 1000 >/dev/null 2>&1 & echo $! >/tmp/pid")
        .unwrap();
    for swaps in 0..3 {
        sandbox
            .put_source(&class, json!({"key": swaps.to_string()}))
            .await;
        for (pod, container, signal) in expected {
            let signals = signal.into_iter().cycle().take(swaps);
            sandbox
                .until_logged(
                    pod,
                    container,
                    &Vec::from_iter(["ready"].into_iter().chain(signals)),
                )
                .await;
        }
    }
    sandbox
        .exec(
            &mounting,
            "grep -q '^State:.S' /proc/$(cat /tmp/pid)/status",
        )
        .unwrap();
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_program_that_ignores_the_signal_is_named() {
    let sandbox = Sandbox::new().await;
    let class = sandbox.quick_class(json!({})).await;
    let options = [
        ("class", &*class),
        ("backend.autotls.cert.lifetime", "30s"),
        (SIGNAL, "SIGUSR2"),
    ];
    let pod = sandbox
        .create(
            PodSpec::new("deaf")
                .running("cat /tls/tls.key >/dev/null; exec sleep infinity")
                .with("shareProcessNamespace", true)
                .inline("tls", &options),
        )
        .await;
    sandbox
        .event(
            &pod,
            "ReloadIgnored",
            &["container main", "SIGUSR2", "exec"],
        )
        .await;
    sandbox
        .event(&pod, "CertificateExpired", &["the program last read"])
        .await;
    // It is not PID 1, so the signal would have ended it.
    let now = sandbox.pods().get("deaf").await;
    assert_eq!(now["status"]["containerStatuses"][0]["restartCount"], 0);
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_container_gets_no_signal_before_it_is_ready_and_no_second_after_one_has_ended_it() {
    let sandbox = Sandbox::new().await;
    let class = sandbox.copying_class(json!({"key": "0"})).await;
    let mut pod = three_containers("web", &[("class", &class), (SIGNAL, "SIGHUP")]);
    let spec = &mut pod.manifest["spec"];
    // As Go's runtime does.
    spec["initContainers"][0]["command"][2] =
        "trap 'exit 2' HUP; echo ready; sleep infinity & wait".into();
    spec["containers"][0]["readinessProbe"] =
        json!({"exec": {"command": ["test", "-e", "/tmp/ready"]}, "periodSeconds": 2});
    let pod = sandbox.create(pod).await;
    for container in ["sidecar", "main"] {
        sandbox.until_logged(&pod, container, &["ready"]).await;
    }
    sandbox.put_source(&class, json!({"key": "1"})).await;
    sandbox
        .event(
            &pod,
            "ReloadKilled",
            &["container sidecar", "reload-container"],
        )
        .await;
    sandbox.until_logged(&pod, "main", &["ready"]).await;
    sandbox.exec(&pod, "touch /tmp/ready").unwrap();
    sandbox.until_logged(&pod, "main", &["ready", "HUP"]).await;

    let has_settled = |it: &Value| {
        let started =
            text(&it["status"]["initContainerStatuses"][0]["state"]["running"]["startedAt"]);
        started
            .parse()
            .is_ok_and(|it: Timestamp| Timestamp::now().duration_since(it).as_secs() > 6)
    };
    sandbox
        .pods()
        .until("web", "to have its sidecar again", has_settled)
        .await;
    let mut lines = vec!["ready", "HUP"];
    for key in ["2", "3"] {
        sandbox.put_source(&class, json!({"key": key})).await;
        lines.push("HUP");
        sandbox.until_logged(&pod, "main", &lines).await;
    }
    let sidecar = sandbox.pods().get("web").await["status"]["initContainerStatuses"][0].take();
    assert!(
        sidecar["restartCount"] == 1 && sidecar["state"]["running"].is_object(),
        "{sidecar}"
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_status_that_names_another_pods_container_signals_nobody() {
    let sandbox = Sandbox::new().await;
    let class = sandbox.copying_class(json!({"key": "0"})).await;
    let bystander = sandbox
        .until_ready(
            &sandbox
                .create(PodSpec::new("bystander").logging_signals())
                .await,
        )
        .await;
    // No kubelet corrects a status on this node, and its csi-node sees the real nodes' processes.
    let mut node = FakeNode::without_driver(&sandbox.cluster).await;
    node.start_driver_with(&["--reload"]).await;
    let pod = PodSpec::new("mislabelled")
        .on(&node.name)
        .inline("copy", &[("class", &class), (SIGNAL, "SIGHUP")]);
    let pod = sandbox.create(pod).await;
    node.mount(&pod, "copy").publish().await;
    let mut status: Value = bystander["status"]["containerStatuses"][0].clone();
    status
        .as_object_mut()
        .unwrap()
        .retain(|key, _| key != "volumeMounts");
    assert!(text(&status["containerID"]).starts_with("containerd://"));
    sandbox
        .pods()
        .patch_status("mislabelled", json!({"containerStatuses": [status]}))
        .await;
    sandbox.put_source(&class, json!({"key": "1"})).await;
    sandbox
        .event(
            &pod,
            "ReloadFailed",
            &["container main", "none of its processes"],
        )
        .await;
    sandbox.until_logged(&bystander, "main", &["ready"]).await;
}
