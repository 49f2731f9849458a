use futures::future::join_all;
use keyrail_e2e::{
    FakeNode, Options, PodSpec, Sandbox, Volume,
    kinds::{NAMESPACE, POD_LISTENERS, QUOTA},
    plugin::{self, until_it_explains},
    uid, until,
};
use serde_json::json;

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn explain_names_the_true_cause_of_each_broken_mount() {
    let sandbox = Sandbox::new().await;
    sandbox.provide_listener_claim().await;
    let bare = FakeNode::without_driver(&sandbox.cluster).await;
    let mut without_ca = sandbox.auto_tls(false);
    without_ca["backend"]["autoTls"]["ca"]["secret"]["name"] = "absent".into();
    let (without_ca, mut closed) = (sandbox.class(without_ca).await, sandbox.auto_tls(true));
    closed["policy"] = json!({"namespaces": ["other"]});
    let closed = sandbox.class(closed).await;
    let rootless = sandbox
        .quick_class(json!({"additionalTrustRoots": [{"secret": {"name": "roots", "namespace": sandbox.namespace}}]}))
        .await;
    let search = sandbox
        .class(json!({"backend": {"k8sSearch": {"searchNamespace": {"pod": {}}}}}))
        .await;
    let pod =
        |name: &str, options: Options<'_>| PodSpec::new(name).with_listener().claim("tls", options);
    let mut misfiled = pod("storage", &[]);
    misfiled.manifest["spec"]["volumes"][1]["ephemeral"]["volumeClaimTemplate"]["spec"]["storageClassName"] =
        "secrets".into();
    let listener = [("scope", "listener-volume=listener")];
    let cases = [
        (
            pod("scope", &[("scope", "nodes")]),
            "options",
            "\"nodes\" is not a scope",
            "replace --force",
        ),
        (
            pod("class", &[("class", "absent")]),
            "class",
            "SecretClass absent does not exist",
            "get secretclasses",
        ),
        (
            pod("ca", &[("class", &without_ca)]),
            "class",
            "/absent, the CA",
            "create secret tls absent",
        ),
        (
            pod("root", &[("class", &rootless)]),
            "class",
            "/roots, a trust root",
            "edit secretclass",
        ),
        (
            pod("policy", &[("class", &closed)]),
            "class",
            "may not use",
            "edit secretclass",
        ),
        (
            pod("name", &[("keyrail.dev/dns-names", "a.example")]),
            "class",
            "policy.dnsNames",
            "edit secretclass tls",
        ),
        (
            pod("format", &[("format", "kerberos")]),
            "class",
            "format is kerberos",
            "replace --force",
        ),
        (
            pod("search", &[("class", &search), ("scope", "node")]),
            "class",
            "no Secret in namespace",
            "node=NODE",
        ),
        (
            pod(
                "password",
                &[
                    ("format", "tls-pkcs12"),
                    ("keyrail.dev/pkcs12-password-secret", "pw"),
                ],
            ),
            "class",
            "Secret pw",
            "generic pw",
        ),
        (
            pod("unlistened", &listener),
            "listener",
            "has not written PodListeners",
            "listener-operator",
        ),
        (
            pod("unaddressed", &listener),
            "listener",
            "no addresses for listener",
            "describe listeners",
        ),
        (
            misfiled,
            "claim",
            "StorageClass \"secrets\" does not exist",
            "get storageclasses",
        ),
        (
            pod("homeless", &[]).with("nodeSelector", json!({"no": "where"})),
            "node",
            "no node fits",
            "describe nodes",
        ),
        (
            pod("driverless", &[]).on(&bare.name),
            "node",
            "no csi-node runs on",
            "edit daemonset csi-node",
        ),
    ];
    let pods = join_all(cases.iter().map(|(pod, ..)| sandbox.create(pod.clone()))).await;
    let unaddressed = json!({"spec": {"listeners": {"listener": {"scope": "Cluster"}}}});
    sandbox
        .objects(POD_LISTENERS)
        .create(&format!("pod-{}", uid(&pods[10])), unaddressed)
        .await;
    for (pod, step, cause, fix) in &cases {
        until_it_explains(&sandbox.namespace, &pod.name, step, cause, fix).await;
    }

    let (status, table) = plugin::run(&format!("explain Pod/CLASS -n {}", sandbox.namespace)).await;
    assert!(
        status == 1
            && table.contains("volume tls stands at class, for ")
            && table.contains("$ kubectl get secretclasses"),
        "{table}"
    );
    let (status, error) = plugin::run("explain absent").await;
    assert!(
        status == 2 && error.contains("no Pod absent in namespace"),
        "{error}"
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn explain_sees_through_the_gate_a_quota_and_a_namespace_that_does_not_go() {
    let sandbox = keyrail_e2e::gate::gated_sandbox().await;
    let namespace = &sandbox.namespace;
    let secret = json!({"secretName": "login", "items": [{"key": "password", "path": "p"}]});
    sandbox
        .create(
            PodSpec::new("held")
                .volume("login", "secret", secret)
                .inline("tls", &[]),
        )
        .await;
    until_it_explains(
        namespace,
        "held",
        "gate",
        "Secret login, for volume login, does not exist",
        "--from-literal=password=",
    )
    .await;
    sandbox
        .put_secret("login", json!({}), json!({"user": "a"}))
        .await;
    until_it_explains(
        namespace,
        "held",
        "gate",
        "lacks the key password",
        "edit secret login",
    )
    .await;

    sandbox
        .objects(QUOTA)
        .create(
            "none",
            json!({"spec": {"hard": {"persistentvolumeclaims": "0"}}}),
        )
        .await;
    sandbox
        .objects(QUOTA)
        .until("none", "to count", |quota| {
            quota["status"]["used"].is_object()
        })
        .await;
    sandbox.create(PodSpec::new("over").claim("tls", &[])).await;
    until_it_explains(
        namespace,
        "over",
        "claim",
        "a quota may forbid it",
        "describe resourcequota",
    )
    .await;

    sandbox
        .pods()
        .patch(
            "over",
            json!({"metadata": {"finalizers": ["example.com/keep"]}}),
        )
        .await;
    sandbox.cluster.all(NAMESPACE).delete(namespace).await;
    until_it_explains(
        namespace,
        &format!("ns/{namespace}"),
        "pod/over",
        "example.com/keep",
        "patch pod over",
    )
    .await;
    sandbox
        .pods()
        .patch("over", json!({"metadata": {"finalizers": null}}))
        .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn inspect_shows_a_certificate_and_rotate_ca_replaces_its_issuer() {
    let sandbox = Sandbox::new().await;
    let class = sandbox.quick_class(json!({})).await;
    let pod = PodSpec::new("web")
        .inline("tls", &[("class", &class), ("scope", "node")])
        .claim("java", &[("format", "tls-pkcs12")]);
    let pod = sandbox.until_ready(&sandbox.create(pod).await).await;
    let (volume, of_web) = (
        Volume::of(&pod, "tls"),
        format!("web -n {}", sandbox.namespace),
    );
    assert_eq!(plugin::run(&format!("explain {of_web}")).await.0, 0);
    let (status, seen) = plugin::json(&format!("inspect {of_web}")).await;
    let certificate = json!({"names": ["node1", "10.200.0.11"], "issuer": "CN=secret-operator self-signed", "expiresAt": volume.leaf().not_after()});
    assert_eq!(
        (status, &seen["volumes"][1]["certificate"]),
        (0, &certificate)
    );
    assert!(
        seen["volumes"][0]["restartAt"].is_string() && seen["volumes"][1]["renewAt"].is_string()
    );
    assert!(
        plugin::run(&format!("inspect {of_web}"))
            .await
            .1
            .contains("restart in ")
    );

    let before = volume.signer();
    let (status, progress) = plugin::run(&format!("rotate-ca {class} --within 8s")).await;
    let phases: Vec<_> = progress
        .lines()
        .filter_map(|line| line.split(':').next())
        .collect();
    assert!(
        status == 0 && phases.first() == Some(&"Publishing") && phases.last() == Some(&"Complete"),
        "{progress}"
    );
    until("a new signer", async || volume.signer() != before).await;
    assert!(plugin::run("completion bash").await.1.contains("rotate-ca"));
}
