//! What a class and the admission policies keep a tenant, or a node, from doing.

use jiff::{SignedDuration, Timestamp};
use keyrail_e2e::{
    Cluster, PodSpec, Sandbox,
    kinds::{CLASS, Kind, NODE, POD, SERVICE_ACCOUNT},
    text, uid, until,
};
use serde_json::json;

use crate::{LIFETIME, Scene};

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_listener_never_names_another_namespaces_service_and_a_policy_limits_the_rest() {
    let scene = Scene::new().await;
    let (open, mut closed) = (
        scene.sandbox.quick_class(json!({})).await,
        scene.sandbox.auto_tls(true),
    );
    closed["policy"] = json!({"listenerNames": ["*.{namespace}.example"], "scopes": ["service", "listener-volume"]});
    let (closed, own) = (
        scene.sandbox.class(closed).await,
        format!("web.{}.example", scene.sandbox.namespace),
    );
    for (pod, class, address, refusal) in [
        (
            "foreign",
            &open,
            "web.other.svc.cluster.local",
            Some("a name in another namespace"),
        ),
        (
            "node",
            &closed,
            "node1",
            Some("outside policy.listenerNames"),
        ),
        ("own", &closed, &own, None),
    ] {
        let (pod, mount) = scene.listening(pod, class).await;
        scene.sandbox.give_addresses(&pod, &[address]).await;
        match refusal {
            Some(words) => {
                mount.try_publish().await.unwrap_err();
                scene
                    .sandbox
                    .event(&pod, "NotAllowed", &[address, words])
                    .await;
            }
            None => assert!(
                mount
                    .publish()
                    .await
                    .names()
                    .contains(&format!("DNS:{address}"))
            ),
        }
        assert_eq!(mount.volume.0.exists(), refusal.is_none());
    }
    let refusal = scene
        .inline(&[("class", &closed), ("scope", "node")])
        .await
        .1
        .try_publish()
        .await
        .unwrap_err();
    assert!(refusal.message().contains("policy.scopes"), "{refusal}");
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_class_raises_a_lifetime_to_its_least() {
    let scene = Scene::new().await;
    let class = scene
        .sandbox
        .quick_class(json!({"minCertificateLifetime": "1h"}))
        .await;
    let (pod, mount) = scene.inline(&[("class", &class), (LIFETIME, "1s")]).await;
    assert!(
        mount.publish().await.leaf().not_after() > Timestamp::now() + SignedDuration::from_mins(55)
    );
    scene
        .sandbox
        .event(&pod, "LifetimeRaised", &["1s is raised to 1h"])
        .await;
    let (classes, too_long) = (
        scene.sandbox.cluster.all(CLASS),
        json!({"autoTls": {"minCertificateLifetime": "16d"}}),
    );
    classes
        .patch(&class, json!({"spec": {"backend": too_long}}))
        .await;
    classes
        .until(&class, "to say so", |it| {
            text(&it["status"]["conditions"][0]["message"]).contains("at most 15d")
        })
        .await;
}

/// A client of a new ServiceAccount in the sandbox, which has `role` and a token that names `node`.
async fn holder_of(sandbox: &Sandbox, role: &str, node: &str) -> Cluster {
    const BINDING: Kind = Kind(
        "rbac.authorization.k8s.io/v1",
        "ClusterRoleBinding",
        "clusterrolebindings",
    );
    let (account, accounts) = (
        keyrail_e2e::unique("agent"),
        sandbox.objects(SERVICE_ACCOUNT),
    );
    accounts.create(&account, json!({})).await;
    let binding = json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
        "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": sandbox.namespace}],
    });
    sandbox
        .create_cluster_wide(BINDING, &account, binding)
        .await;
    let pod = sandbox
        .create(
            PodSpec::new(&account)
                .on(node)
                .with("serviceAccountName", account.as_str()),
        )
        .await;
    let bound = json!({"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": account, "uid": uid(&pod)}});
    let token = accounts
        .post_to(&account, "token", json!({"spec": bound}))
        .await;
    let cluster = &sandbox.cluster;
    let holder = Cluster::with(
        cluster.kubeconfig(&cluster.address(), Some(text(&token["status"]["token"]))),
    )
    .await;
    // A csi-node may read Pods, and a provisioner Nodes.
    until("its role", async || {
        let (pods, nodes) = (holder.within(&sandbox.namespace, POD), holder.all(NODE));
        pods.try_get(&account).await.is_ok() || nodes.try_get(node).await.is_ok()
    })
    .await;
    holder
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_admission_policies_hold_under_any_name_and_namespace_and_spare_administrators() {
    let scene = Scene::new().await;
    let (sandbox, node, label) = (
        &scene.sandbox,
        &scene.node.name,
        json!({"metadata": {"labels": {"a": "b"}}}),
    );
    sandbox.create(PodSpec::new("web").on(node)).await;
    let as_node = holder_of(sandbox, "keyrail-csi-node", node)
        .await
        .within(&sandbox.namespace, POD);
    let refusal = as_node.try_patch("web", label.clone()).await.unwrap_err();
    assert!(
        refusal
            .to_string()
            .contains("nothing of a Pod but annotations"),
        "{refusal}"
    );
    as_node
        .patch(
            "web",
            json!({"metadata": {"annotations": {"keyrail.dev/mounted-at": "now"}}}),
        )
        .await;
    let refusal = holder_of(sandbox, "keyrail-provisioner", node)
        .await
        .all(NODE)
        .try_patch(node, label.clone())
        .await;
    assert!(
        refusal
            .unwrap_err()
            .to_string()
            .contains("provisioner may only remove")
    );
    let administrator = holder_of(sandbox, "cluster-admin", node).await;
    administrator
        .within(&sandbox.namespace, POD)
        .patch("web", label.clone())
        .await;
    administrator.all(NODE).patch(node, label).await;
}
