use keyrail_e2e::{PodSpec, Sandbox, eventually, text};
use serde_json::{Value, json};

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_pods_address_is_named_soon_after_it_has_one_and_its_user_still_reads() {
    let sandbox = Sandbox::new().await;
    let pod = PodSpec::new("db").inline(
        "tls",
        &[
            ("scope", "pod"),
            ("keyrail.dev/key-mode", "0600"),
            ("keyrail.dev/key-owner", "1000"),
        ],
    );
    let pod = sandbox.until_ready(&sandbox.create(pod).await).await;
    let verify = format!(
        "cd /tls; openssl verify -CAfile ca.crt -verify_ip {} tls.crt",
        text(&pod["status"]["podIP"])
    );
    eventually("its address", async || sandbox.exec(&pod, &verify)).await;
    let access = sandbox
        .exec(
            &pod,
            "cd /tls; openssl pkey -in tls.key -noout; stat -L -c '%a %u:%g' tls.key tls.crt",
        )
        .unwrap();
    assert_eq!(access, "600 1000:1000\n660 0:1000\n");
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_pod_is_scheduled_to_the_node_that_has_its_secret() {
    let sandbox = Sandbox::new().await;
    let class = sandbox
        .class(json!({"backend": {"k8sSearch": {"searchNamespace": {"name": sandbox.namespace}}}}))
        .await;
    let pod = PodSpec::new("web")
        .with("nodeSelector", Value::Null)
        .claim("keys", &[("class", &class), ("scope", "node")]);
    let pod = sandbox.create(pod).await;
    sandbox
        .event(
            &pod,
            "WaitingForSecret",
            &[
                "volume keys",
                &sandbox.namespace,
                &class,
                "secrets.stackable.tech/node",
            ],
        )
        .await;
    let labels =
        json!({"secrets.stackable.tech/class": class, "secrets.stackable.tech/node": "node2"});
    sandbox
        .put_secret("for-node2", labels, json!({"key": "two"}))
        .await;
    assert_eq!(sandbox.until_ready(&pod).await["spec"]["nodeName"], "node2");
    assert_eq!(sandbox.exec(&pod, "cat /keys/key").unwrap(), "two");
}
