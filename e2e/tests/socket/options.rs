//! Volume options, as people type them.

use jiff::Timestamp;
use keyrail_e2e::{FakeNode, Options, PodSpec, Volume};
use serde_json::json;
use tonic::Code;

use crate::{LIFETIME, NO_JITTER, Scene};

fn minutes_granted(volume: &Volume) -> i64 {
    let leaf = volume.leaf();
    assert!(leaf.not_before() < Timestamp::now());
    leaf.not_after().duration_since(leaf.not_before()).as_mins() - 5
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn options_are_read_as_meant() {
    let scene = Scene::new().await;
    let (node, ip) = (
        format!("DNS:{}", scene.node.name),
        format!("IP Address:{}", FakeNode::IP),
    );
    let options = [
        ("scope", "pod, node,"),
        (LIFETIME, "24H"),
        (
            "backend.autotls.cert.domain-components-in-subject-dn",
            "True",
        ),
        NO_JITTER,
    ];
    let volume = scene
        .place(PodSpec::new("web").claim("tls", &options))
        .await
        .1
        .publish()
        .await;
    assert_eq!(
        (volume.names(), minutes_granted(&volume)),
        (vec![node.clone(), ip.clone()], 24 * 60)
    );
    let subject = format!(
        "pod, DC = web, DC = {}, DC = svc, DC = cluster, DC = local\n",
        scene.sandbox.namespace
    );
    assert!(
        volume
            .openssl("x509 -in tls.crt -noout -subject -nameopt oneline")
            .unwrap()
            .ends_with(&subject)
    );

    let options = [
        ("class", " TLS\r\n"),
        ("scope", "service=a ,node"),
        (LIFETIME, "1.5h"),
        NO_JITTER,
    ];
    let volume = scene.inline(&options).await.1.publish().await;
    assert_eq!(
        (volume.names(), minutes_granted(&volume)),
        (vec![scene.sandbox.service_name("a"), node, ip], 90)
    );

    let volume = scene
        .claim(&[(LIFETIME, "1h"), NO_JITTER])
        .await
        .1
        .publish()
        .await;
    assert_eq!(minutes_granted(&volume), 60);

    let services = ["Kafka-Broker", "*.kafka-hl", "kafka-0.kafka-hl"];
    let scope = services.map(|name| format!("service={name}")).join(",");
    let volume = scene.inline(&[("scope", &scope)]).await.1.publish().await;
    assert_eq!(
        volume.names(),
        services.map(|name| scene.sandbox.service_name(name))
    );
    let (_, mount) = scene.inline(&[("scope", "service=my_web")]).await;
    let refusal = mount.begin().await.unwrap().unwrap_err();
    assert!(
        refusal.message().contains("no Service can have that name"),
        "{refusal}"
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn files_can_be_renamed_or_left_out() {
    let scene = Scene::new().await;
    let names = [
        ("format.tls-pem.cert-name", "a/b/cert.pem"),
        ("format.tls-pem.key-name", "a/key"),
        ("format.tls-pem.ca-name", "root"),
    ];
    for (_, mount) in [scene.claim(&names).await, scene.inline(&names).await] {
        let volume = mount.publish().await;
        assert_eq!(volume.listing(), ["a", "root"]);
        volume
            .openssl("verify -CAfile root a/b/cert.pem")
            .and(volume.openssl("pkey -in a/key -noout"))
            .unwrap();
    }
    assert_eq!(
        scene
            .claim(&[("provision-parts", "public")])
            .await
            .1
            .publish()
            .await
            .listing(),
        ["ca.crt"]
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_bad_option_is_named_on_the_pod_with_its_value_and_the_fix() {
    let scene = Scene::new().await;
    let cases: [(Options<'_>, [&str; 3]); 7] = [
        (
            &[("scope", "nodes")],
            [
                "secrets.stackable.tech/scope",
                "\"nodes\"",
                "list node, pod",
            ],
        ),
        (
            &[("scope", "listener-volume=lb")],
            [
                "secrets.stackable.tech/scope",
                "lb",
                "name its listener volume",
            ],
        ),
        (
            &[(LIFETIME, "1week")],
            [LIFETIME, "\"1week\"", "such as `1d`"],
        ),
        (
            &[("format", "pkcs12")],
            ["secrets.stackable.tech/format", "\"pkcs12\"", "tls-pkcs12"],
        ),
        (
            &[("format.tls-pem.key-name", "../key")],
            ["key-name", "\"../key\"", "a path inside the volume"],
        ),
        (
            &[("format.tls-pem.cert-name", "ca.crt")],
            ["cert-name", "\"ca.crt\"", "a name of its own"],
        ),
        (
            &[
                (LIFETIME, "1h"),
                ("backend.autotls.cert.restart-buffer", "2h"),
            ],
            ["restart-buffer", "\"2h\"", "shorter"],
        ),
    ];
    for (options, words) in cases {
        let (pod, mount) = scene.claim(options).await;
        let refusal = mount.try_publish().await.unwrap_err();
        assert!(
            matches!(
                refusal.code(),
                Code::InvalidArgument | Code::FailedPrecondition
            ),
            "{refusal}"
        );
        scene.sandbox.event(&pod, "InvalidOption", &words).await;
        assert!(!mount.volume.0.exists());
    }
    let (pod, mount) = scene
        .place(PodSpec::new("classless").volume(
            "tls",
            "csi",
            json!({"driver": keyrail_volume::DRIVER}),
        ))
        .await;
    mount.try_publish().await.unwrap_err();
    scene
        .sandbox
        .event(
            &pod,
            "InvalidOption",
            &["secrets.stackable.tech/class is missing", "such as `tls`"],
        )
        .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn what_may_be_a_mistake_gives_a_warning_and_a_volume() {
    let scene = Scene::new().await;
    let password = keyrail_e2e::unique("hunter2");
    let (pod, mount) = scene
        .claim(&[
            // Without the right key beside it, this would stop the mount.
            ("format.compatibility.tls-pkcs12.pasword", &password),
            ("format.compatibility.tls-pkcs12.password", &password),
            (LIFETIME, "90d"),
            NO_JITTER,
        ])
        .await;
    assert_eq!(minutes_granted(&mount.publish().await), 15 * 24 * 60);
    let warning = scene
        .sandbox
        .event(
            &pod,
            "UnknownOption",
            &["pasword", "Did you mean", "tls-pkcs12.password"],
        )
        .await;
    assert!(!warning.contains(&password) && !scene.node.driver().log().contains(&password));
    scene
        .sandbox
        .event(
            &pod,
            "LifetimeCut",
            &["90d", "15d", "maxCertificateLifetime"],
        )
        .await;

    let (pod, mount) = scene
        .place(
            PodSpec::new("web")
                .with("securityContext", json!({"runAsUser": 1000}))
                .claim("tls", &[]),
        )
        .await;
    mount.publish().await;
    scene
        .sandbox
        .event(&pod, "UnreadableFiles", &["container main", "fsGroup"])
        .await;
}
