//! What must hold of the keytabs from any kind of realm.

use futures::future::join_all;
use keyrail_e2e::{FakeNode, PodSpec, Sandbox, kinds::NODE, realm::assert_works};
use serde_json::json;

use crate::Scene;

pub async fn every_scope_works_on_a_dual_stack_node(scene: &Scene) {
    let addresses =
        [FakeNode::IP, "2001:db8::7"].map(|ip| json!({"type": "InternalIP", "address": ip}));
    scene
        .sandbox
        .cluster
        .all(NODE)
        .patch_status(&scene.node.name, json!({"addresses": addresses}))
        .await;
    let options = scene.options(&[("scope", "node,service=web,pod,listener-volume=listener")]);
    let (pod, mount) = scene
        .place(
            PodSpec::new("db-0")
                .with("subdomain", "db")
                .with_listener()
                .inline("data", &options),
        )
        .await;
    scene
        .sandbox
        .give_addresses(&pod, &["db.example.com"])
        .await;
    let volume = mount.publish().await;
    assert_eq!(volume.listing(), ["keytab", "krb5.conf"]);
    let [web, db, own] = ["web", "db", "db-0.db"].map(|name| scene.service(name));
    let hosts = [
        &scene.node.name,
        FakeNode::IP,
        "2001:db8::7",
        &web,
        &db,
        &own,
        "db.example.com",
    ];
    assert_works(&volume, &hosts.map(|host| format!("HTTP/{host}")));
}

pub async fn twenty_pods_share_a_new_principal(scene: &Scene) {
    let options = [
        ("scope", "service=shared"),
        ("kerberos.service.names", "kafka"),
    ];
    let pods = join_all(
        (0..20).map(async |number| scene.inline(&format!("sharer-{number}"), &options).await),
    )
    .await;
    for volume in join_all(pods.iter().map(|(_, mount)| mount.publish())).await {
        assert_works(&volume, &[format!("kafka/{}", scene.service("shared"))]);
    }
}

pub async fn a_nodes_principal_is_one_namespaces_until_the_class_names_both(scene: &Scene) {
    let on_node = |service| [("scope", "node"), ("kerberos.service.names", service)];
    let principals =
        |service| [&scene.node.name, FakeNode::IP].map(|host| format!("{service}/{host}"));
    let (_, first) = scene.inline("first", &on_node("ours")).await;
    assert_works(&first.publish().await, &principals("ours"));

    let other = Sandbox::new().await;
    let place = async |name: &str, service| {
        let pod = PodSpec::new(name).inline("data", &scene.options(&on_node(service)));
        let pod = other.create(pod.on(&scene.node.name)).await;
        let mount = scene.node.mount(&pod, "data");
        (pod, mount)
    };
    assert_works(
        &place("own", "theirs").await.1.publish().await,
        &principals("theirs"),
    );
    // A principal stays its namespace's when no Pod has it.
    scene.sandbox.pods().delete_now("first").await;
    let (pod, second) = place("second", "ours").await;
    let call = second.begin();
    other
        .event(&pod, "NotAllowed", &["has the key of ours/"])
        .await;
    assert!(!second.volume.0.exists());
    other.allow_as_told(&pod, &[&scene.sandbox.namespace]).await;
    call.await.unwrap().unwrap();
    assert_works(&second.volume, &principals("ours"));
}
