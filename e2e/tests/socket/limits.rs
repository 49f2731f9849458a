//! The stated limits: what is within them works, and what is beyond is refused in words.

use base64::prelude::{BASE64_STANDARD, Engine};
use keyrail_e2e::kinds::{CONFIG_MAP, SECRET};
use keyrail_pki::{Authority, KeyType};
use serde_json::json;

use crate::Scene;

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_largest_secret_is_delivered_whole() {
    let scene = Scene::new().await;
    let class = scene
        .sandbox
        .class(json!({"backend": {"k8sSearch": {"searchNamespace": {"pod": {}}}}}))
        .await;
    let bytes: Vec<u8> = (0..(1 << 20) - 16)
        .map(|number| (number % 251) as u8)
        .collect();
    let secret = json!({"metadata": {"labels": {"secrets.stackable.tech/class": class}}, "data": {"large": BASE64_STANDARD.encode(&bytes)}});
    scene.sandbox.objects(SECRET).create("large", secret).await;
    assert!(
        std::fs::read(
            scene
                .claim(&[("class", &class)])
                .await
                .1
                .publish()
                .await
                .0
                .join("large")
        )
        .unwrap()
            == bytes
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn too_many_scopes_names_or_roots_are_refused_with_the_limit() {
    let scene = Scene::new().await;
    let scopes = |count| {
        (0..count)
            .map(|number| format!("service=s{number}"))
            .collect::<Vec<_>>()
            .join(",")
    };
    assert_eq!(
        scene
            .inline(&[("scope", &scopes(256))])
            .await
            .1
            .publish()
            .await
            .names()
            .len(),
        256
    );
    assert!(
        scene
            .inline(&[("scope", &scopes(257))])
            .await
            .1
            .try_publish()
            .await
            .unwrap_err()
            .message()
            .contains("more than 256")
    );

    let (pod, mount) = scene.listening("web", "tls").await;
    let addresses: Vec<_> = (0..1024)
        .map(|number| format!("a{number}.example"))
        .collect();
    scene
        .sandbox
        .give_addresses(
            &pod,
            &addresses.iter().map(String::as_str).collect::<Vec<_>>(),
        )
        .await;
    assert!(
        mount
            .try_publish()
            .await
            .unwrap_err()
            .message()
            .contains("the most is 1024")
    );

    let (now, later) = (
        jiff::Timestamp::now(),
        jiff::Timestamp::now() + jiff::SignedDuration::from_hours(48),
    );
    let roots: String = (0..500)
        .map(|_| {
            Authority::generate("root", KeyType::P256, now, later)
                .unwrap()
                .certificate()
                .to_pem()
        })
        .collect();
    scene
        .sandbox
        .objects(CONFIG_MAP)
        .create("roots", json!({"data": {"all.crt": roots}}))
        .await;
    let place = json!({"name": "roots", "namespace": scene.sandbox.namespace});
    let (pod, mount) = scene
        .inline(&[(
            "class",
            &scene
                .sandbox
                .quick_class(json!({"additionalTrustRoots": [{"configMap": place}]}))
                .await,
        )])
        .await;
    let _call = mount.begin();
    scene
        .sandbox
        .event(&pod, "WaitingForTrustRoot", &["over 500 certificates"])
        .await;
}
