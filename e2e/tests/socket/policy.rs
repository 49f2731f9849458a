use keyrail_e2e::{
    FakeNode, Options,
    kinds::{CLASS, CONFIG_MAP, NAMESPACE, TRUST_STORE},
    plugin, unique, until,
};
use serde_json::json;

use crate::Scene;

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_policy_limits_namespaces_and_addresses_and_grants_extra_names() {
    let scene = Scene::new().await;
    let (namespace, mut spec) = (&scene.sandbox.namespace, scene.sandbox.auto_tls(true));
    spec["policy"] = json!({"namespaces": ["bank"], "ipRanges": ["10.0.0.0/8"], "dnsNames": ["*.{namespace}.example"], "spiffeTrustDomain": "corp.example"});
    let (class, own) = (
        scene.sandbox.class(spec).await,
        format!("web.{namespace}.example"),
    );
    let (pod, mount) = scene
        .inline(&[
            ("class", &class),
            ("keyrail.dev/dns-names", &own),
            ("keyrail.dev/spiffe", "true"),
        ])
        .await;
    let call = mount.begin();
    scene
        .sandbox
        .event(&pod, "NotAllowed", &[namespace, "policy.namespaces"])
        .await;
    scene
        .sandbox
        .cluster
        .all(CLASS)
        .patch(
            &class,
            json!({"spec": {"policy": {"namespaces": ["bank", "test-*"]}}}),
        )
        .await;
    call.await.unwrap().unwrap();
    assert_eq!(
        mount.volume.names(),
        [
            format!("DNS:{own}"),
            format!("URI:spiffe://corp.example/ns/{namespace}/sa/default")
        ]
    );

    let refusals: [(Options<'_>, &str, [&str; 2]); 4] = [
        (
            &[("class", &class), ("scope", "node")],
            "NotAllowed",
            [FakeNode::IP, "policy.ipRanges"],
        ),
        (
            &[
                ("class", &class),
                ("keyrail.dev/dns-names", "web.bank.example"),
            ],
            "InvalidOption",
            ["web.bank.example", "policy.dnsNames"],
        ),
        (
            &[("keyrail.dev/dns-names", &own)],
            "InvalidOption",
            [&own, "policy.dnsNames"],
        ),
        (
            &[("keyrail.dev/spiffe", "true")],
            "InvalidOption",
            ["spiffe", "policy.spiffeTrustDomain"],
        ),
    ];
    for (options, reason, words) in refusals {
        let (pod, mount) = scene.inline(options).await;
        mount.try_publish().await.unwrap_err();
        scene.sandbox.event(&pod, reason, &words).await;
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_selector_admits_a_namespace_while_it_has_the_label() {
    let (scene, team) = (Scene::new().await, unique("team"));
    let (sandbox, mut spec) = (&scene.sandbox, scene.sandbox.auto_tls(true));
    spec["policy"] = json!({"namespaceSelector": {"matchLabels": {"team": team}}});
    let class = sandbox.class(spec).await;
    let label = async |value: Option<&str>| {
        let labels = json!({"metadata": {"labels": {"team": value}}});
        sandbox
            .cluster
            .all(NAMESPACE)
            .patch(&sandbox.namespace, labels)
            .await;
    };
    let developer = plugin::as_user_with(sandbox, "edit").await;
    let is_listed = async |flags: &str| {
        plugin::run(&format!("classes {flags}"))
            .await
            .1
            .contains(&class)
    };
    let administrator = format!("-n {}", sandbox.namespace);

    let stores = sandbox.objects(TRUST_STORE);
    stores
        .create("trust", json!({"spec": {"secretClassName": class}}))
        .await;
    stores
        .until("trust", "to be refused", |it| {
            it["status"]["conditions"][0]["reason"] == "NotAllowed"
        })
        .await;
    let (pod, mount) = scene.inline(&[("class", &class)]).await;
    let call = mount.begin();
    sandbox.event(&pod, "NotAllowed", &["may not use"]).await;
    assert!(!is_listed(&administrator).await && !is_listed(&developer).await);

    label(Some(&team)).await;
    call.await.unwrap().unwrap();
    sandbox
        .objects(CONFIG_MAP)
        .until("trust", "to be written", |_| true)
        .await;
    assert!(is_listed(&administrator).await);
    until("the catalog", async || is_listed(&developer).await).await;

    label(None).await;
    until("the catalog", async || !is_listed(&developer).await).await;
    mount.volume.check().unwrap();
}
