//! A class's `extract` and `templates`, in volumes and their Secrets.

use std::fs;

use serde_json::json;

use crate::scene::{STYLES, Scene, value};

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn fields_and_templates_reach_volumes_and_secrets_and_a_missing_key_is_named() {
    let scene = Scene::new(json!([{"secretName": "db"}])).await;
    scene.store.put("login", r#"{"user": "app", "port": 5432}"#);
    let shaped = async |key: &str| {
        let url = format!("pg://{{{{ .{key} }}}}:{{{{ .password }}}}@db:{{{{ .port }}}}");
        let spec = json!({"extract": [{"objectName": "login"}], "templates": {"url": url}});
        scene.classes().patch("app", json!({"spec": spec})).await;
    };
    shaped("usr").await;
    let (pod, mount) = scene.pod("early", "answer").await;
    let mend = async {
        let said = scene
            .sandbox
            .event(&pod, "TemplateFailed", &["template url", "no key usr"])
            .await;
        assert!(!said.contains("first"), "{said}");
        shaped("user").await;
    };
    tokio::join!(mount.publish(), mend);

    for style in STYLES {
        let (_, mount) = scene.pod(style, style).await;
        mount.publish().await;
        let read = |name| fs::read_to_string(mount.volume.0.join(name)).unwrap();
        assert_eq!(
            ["url", "user", "password"].map(read),
            ["pg://app:first@db:5432", "app", "first"]
        );
    }
    let secret = scene.secrets().get("db").await;
    assert_eq!(
        Vec::from_iter(secret["data"].as_object().unwrap().keys()),
        ["port", "url", "user"]
    );
    assert_eq!(value(&secret, "url"), "pg://app:first@db:5432");
}
