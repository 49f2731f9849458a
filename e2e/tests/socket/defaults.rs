//! What a tenant cannot get from a class that says nothing about it.

use jiff::{SignedDuration, Timestamp};
use keyrail_e2e::{FakeNode, PodSpec, Sandbox, kinds::SERVICE, plugin, text, unique, until};
use serde_json::{Value, json};

use crate::{LIFETIME, Scene};

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_listener_gets_nothing_that_reaches_another_namespace_until_the_class_lists_it() {
    let scene = Scene::new().await;
    let (sandbox, class) = (&scene.sandbox, scene.sandbox.quick_class(json!({})).await);
    let cluster_ip = |service: Value| text(&service["spec"]["clusterIP"]).to_owned();
    let api_server = cluster_ip(
        sandbox
            .cluster
            .within("default", SERVICE)
            .get("kubernetes")
            .await,
    );
    for (address, why) in [
        ("kubernetes.default", "short name"),
        ("db.bank", "short name"),
        ("db-0.db.kube-system", "short name"),
        ("db", "short name"),
        ("localhost", "loopback"),
        ("127.0.0.1", "loopback"),
        ("*.example.com", "wildcard"),
        (&api_server, "belongs to a Service in another namespace"),
    ] {
        let (pod, mount) = scene.listening(&unique("web"), &class).await;
        sandbox.give_addresses(&pod, &[address]).await;
        let call = mount.begin();
        sandbox.event(&pod, "NotAllowed", &[address, why]).await;
        assert!(!mount.volume.0.exists(), "{address}");
        sandbox.allow_as_told(&pod, &[]).await;
        call.await.unwrap().unwrap();
        assert!(
            mount
                .volume
                .names()
                .iter()
                .any(|it| it.ends_with(&format!(":{address}")))
        );
    }

    // What listener-operator gives needs no entry, in `tls` or beside those.
    let service = json!({"spec": {"ports": [{"port": 443}]}});
    let own_ip = cluster_ip(sandbox.objects(SERVICE).create("web", service).await);
    for class in ["tls", &class] {
        let (pod, mount) = scene.listening(&unique("web"), class).await;
        let usual = [&*own_ip, &scene.node.name, FakeNode::IP, "lb.example.com"];
        sandbox.give_addresses(&pod, &usual).await;
        assert_eq!(mount.publish().await.names().len(), 1 + usual.len());
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn on_the_hosts_network_the_scope_pod_counts_as_node() {
    let scene = Scene::new().await;
    let mut spec = scene.sandbox.auto_tls(true);
    spec["policy"] = json!({"scopes": ["pod"]});
    let class = scene.sandbox.class(spec).await;
    let options = [("class", &*class), ("scope", "pod")];
    scene.inline(&options).await.1.publish().await;

    let pod = PodSpec::new("host")
        .with("hostNetwork", true)
        .inline("tls", &options);
    let (pod, mount) = scene.place(pod).await;
    let call = mount.begin();
    scene
        .sandbox
        .event(&pod, "NotAllowed", &["hostNetwork", "policy.scopes"])
        .await;
    assert!(!mount.volume.0.exists());
    scene.sandbox.allow_as_told(&pod, &[]).await;
    call.await.unwrap().unwrap();
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_near_miss_of_a_safety_option_stops_the_mount() {
    let scene = Scene::new().await;
    let password = "format.compatibility.tls-pkcs12.password";
    for (key, value, meant) in [
        ("provision-part", "public", "provision-parts"),
        (
            "keyrail.dev/provision-parts",
            "public",
            "secrets.stackable.tech/provision-parts",
        ),
        (
            "format.compatibility.tls-pkcs12.pasword",
            "hunter2",
            password,
        ),
        ("format.tls-pkcs12.password", "hunter2", password),
        (
            "keyrail.dev/pkcs12-password-secrets",
            "store",
            "pkcs12-password-secret",
        ),
        ("keyrail.dev/key-mod", "0600", "key-mode"),
    ] {
        let options = [("format", "tls-pkcs12"), (key, value)];
        for (pod, mount) in [scene.inline(&options).await, scene.claim(&options).await] {
            mount.try_publish().await.unwrap_err();
            let message = scene.sandbox.event(&pod, "InvalidOption", &[key]).await;
            assert!(
                message.ends_with(meant) && !message.contains("hunter2"),
                "{message}"
            );
            assert!(!mount.volume.0.exists());
        }
    }
    assert!(!scene.node.driver().log().contains("hunter2"));
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_pod_that_is_refused_has_no_say_in_how_long_a_rotation_takes() {
    let (scene, outsider) = tokio::join!(Scene::new(), Sandbox::new());
    let (sandbox, mut spec) = (&scene.sandbox, scene.sandbox.auto_tls(true));
    spec["policy"] = json!({"namespaces": [sandbox.namespace]});
    let class = sandbox.class(spec).await;
    let long = [("class", &*class), (LIFETIME, "15d")];
    scene.inline_in(&outsider, &long).await;
    scene
        .inline(&[&long[..], &[("keyrail.dev/dns-names", "a.example")]].concat())
        .await;
    let listening = [&long[..], &[("scope", "listener-volume=listener")]].concat();
    let (pod, _) = scene
        .place(
            PodSpec::new("web")
                .with_listener()
                .inline("tls", &listening),
        )
        .await;
    sandbox.give_addresses(&pod, &["localhost"]).await;
    // The issuers see Pods in order, and so know the others once they have served this one.
    let (_, mount) = scene.inline(&[("class", &class), (LIFETIME, "1h")]).await;
    mount.publish().await;

    let about_two_hours = |end: &str| {
        let left = end
            .parse::<Timestamp>()
            .unwrap()
            .duration_since(Timestamp::now());
        assert!(
            (SignedDuration::from_mins(115)..SignedDuration::from_mins(125)).contains(&left),
            "{left}"
        );
    };
    let (_, forecast) = plugin::json(&format!("rotate-ca {class} --dry-run")).await;
    about_two_hours(text(&forecast["completesAt"]));
    let (_, progress) = plugin::json(&format!("rotate-ca {class} --no-wait")).await;
    about_two_hours(text(&progress["message"]).rsplit(' ').next().unwrap());
    until("the new bundle", async || mount.volume.trust().len() == 2).await;
}
