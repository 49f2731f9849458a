//! `kubectl keyrail`, as a cluster's administrator and as a namespace's own users.

mod tenants;
mod truth;
mod workloads;

use futures::future::join_all;
use keyrail_e2e::{
    FakeNode, Options, PodSpec, Sandbox, Volume, eventually,
    kinds::{CLASS, DEPLOYMENT, NAMESPACE, POD_LISTENERS, QUOTA},
    plugin::{self, until_first_line_has, until_it_explains},
    text, uid, until,
};
use serde_json::json;

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn explain_names_the_true_cause_of_each_broken_mount_to_a_namespaces_admin() {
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
    let unfit = sandbox.copying_class(json!({"user": "a"})).await;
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
            "edit deployment/scope",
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
            "patch secretclass",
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
            "edit deployment/format",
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
        // No object shows this one. Only a mount finds it.
        (
            pod("unfit", &[("class", &unfit), ("format", "tls-pem")]),
            "class",
            "has no key",
            "describe pod unfit-",
        ),
    ];
    let (namespace, tenant) = (
        &sandbox.namespace,
        &plugin::as_user_with(&sandbox, "admin").await,
    );
    let deployments = sandbox.objects(DEPLOYMENT);
    for (pod, ..) in &cases {
        let mut deployment = pod.workload();
        deployment["spec"]["replicas"] = if pod.name == "unlistened" { 2 } else { 1 }.into();
        deployments.create(&pod.name, deployment).await;
    }
    let unaddressed = eventually("a Pod of unaddressed", async || {
        let mut pods = sandbox.pods().list().await.into_iter();
        pods.find(|pod| pod["metadata"]["labels"]["app"] == "unaddressed")
            .ok_or(anyhow::anyhow!("none"))
    });
    let listeners = json!({"spec": {"listeners": {"listener": {"scope": "Cluster"}}}});
    let name = format!("pod-{}", uid(&unaddressed.await));
    sandbox
        .objects(POD_LISTENERS)
        .create(&name, listeners)
        .await;

    for (pod, step, cause, fix) in &cases {
        let subject = format!("deploy/{}", pod.name);
        let output = until_first_line_has(&format!("{subject} {tenant}"), cause).await;
        println!("{subject}:\n{output}");
        let views = [tenant.clone(), format!("-n {namespace}")]
            .map(|flags| format!("explain {subject} {flags}"));
        eventually(
            &format!("both users to be told the same of {subject}"),
            async || {
                let seen = join_all(views.iter().map(|it| plugin::json(it))).await;
                let (own, admins) = (&seen[0].1["causes"][0], &seen[1].1["causes"][0]);
                // Why a node has no csi-node is in Keyrail's namespace.
                let is_same = own["cause"] == admins["cause"]
                    || (pod.name == "driverless" && text(&admins["cause"]).contains(cause));
                anyhow::ensure!(
                    is_same
                        && own["step"] == *step
                        && admins["step"] == *step
                        && text(&admins["fix"]).contains(fix),
                    "the namespace's admin sees {own:#}, and the cluster's {admins:#}"
                );
                Ok(())
            },
        )
        .await;
    }

    // With no argument, each cause comes once, and the one that two Pods have is first.
    let (status, all) = plugin::json(&format!("explain {tenant}")).await;
    let causes = all["causes"].as_array().unwrap();
    assert!(status == 1 && causes.len() == cases.len(), "{causes:#?}");
    assert_eq!(causes[0]["objects"].as_array().unwrap().len(), 2);
    until_first_line_has(&format!("class/{closed} {tenant}"), "cannot use it").await;
    until_first_line_has("-A -l app=format", "format is kerberos").await;
    let (_, steps) = plugin::run(&format!(
        "explain deployments.apps CLASS -o wide -n {namespace}"
    ))
    .await;
    assert!(
        steps.contains("volume tls stands at class, for ")
            && steps.contains("$ kubectl get secretclasses"),
        "{steps}"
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
    // The gate quotes the issuer, so a held Pod's class is named without any mount.
    let viewer = plugin::as_user_with(&sandbox, "view").await;
    sandbox
        .create(PodSpec::new("classless").inline("tls", &[("class", "absent")]))
        .await;
    let output = until_first_line_has(&format!("held {viewer}"), "/login does not exist").await;
    assert!(output.starts_with("held: "), "{output}");
    until("the gate's words", async || {
        let (_, output) = plugin::run(&format!("explain classless {viewer}")).await;
        output.starts_with("SecretClass absent does not exist\n")
    })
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
    let tenant = plugin::as_user_with(&sandbox, "admin").await;
    let well = format!(
        "Pod {}/web is in order: 2 Keyrail volumes\n",
        sandbox.namespace
    );
    for arguments in [of_web.clone(), format!("web {tenant}")] {
        assert_eq!(
            plugin::run(&format!("explain {arguments}")).await,
            (0, well.clone())
        );
    }
    let (status, seen) = plugin::json(&format!("inspect {of_web}")).await;
    let leaf = volume.leaf();
    let certificate = json!({
        "names": ["node1", "10.200.0.11"], "issuer": "CN=secret-operator self-signed", "expiresAt": leaf.not_after(),
        "serial": leaf.serial(), "sha256": leaf.sha256(), "subject": "CN=generated certificate for pod",
    });
    // They are sorted by expiry, which has a random part.
    let shown = |name: &str| {
        let mut all = seen["volumes"].as_array().unwrap().iter();
        all.find(|it| it["volume"] == name).unwrap()
    };
    assert_eq!((status, &shown("tls")["certificate"]), (0, &certificate));
    assert!(shown("java")["restartAt"].is_string() && shown("tls")["renewAt"].is_string());
    assert!(
        plugin::run(&format!("inspect {of_web}"))
            .await
            .1
            .contains("restart in ")
    );

    assert_eq!(
        plugin::json(&format!("inspect web {tenant}")).await,
        (0, seen.clone())
    );
    let (_, several) = plugin::json(&format!("inspect class/{class} {tenant}")).await;
    assert_eq!(several["items"], json!([seen]));
    let annotations = &sandbox.pods().get("web").await["metadata"]["annotations"];
    assert!(annotations["keyrail.dev/report"].is_null(), "{annotations}");
    let viewer = plugin::as_user_with(&sandbox, "view").await;
    let (status, error) = plugin::run(&format!("inspect web {viewer}")).await;
    assert!(status == 2 && error.contains("the role `edit`"), "{error}");

    let (status, forecast) = plugin::json(&format!("rotate-ca {class} --dry-run")).await;
    let counts = ["pods", "renewedInPlace", "restarted"].map(|it| forecast[it].as_u64().unwrap());
    assert_eq!((status, counts), (0, [1, 1, 0]), "{forecast}");
    let annotations = &sandbox.cluster.all(CLASS).get(&class).await["metadata"]["annotations"];
    assert!(
        annotations["keyrail.dev/rotate-ca"].is_null(),
        "{annotations}"
    );

    let before = volume.signer();
    let (status, progress) = plugin::run(&format!("rotate-ca {class} --within 8s")).await;
    let phases: Vec<_> = progress
        .lines()
        .filter_map(|line| line.split(':').next())
        // Those may be about the objects of another test.
        .filter(|word| *word != "warning")
        .collect();
    assert!(
        status == 0 && phases.first() == Some(&"Publishing") && phases.last() == Some(&"Complete"),
        "{progress}"
    );
    until("a new signer", async || volume.signer() != before).await;
    assert!(plugin::run("completion bash").await.1.contains("rotate-ca"));
}
