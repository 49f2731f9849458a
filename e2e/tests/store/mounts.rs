use std::{fs, process::Command, time::Duration};

use keyrail_e2e::{kinds::EVENT, output, promptly, uid, until};
use serde_json::{Value, json};
use tonic::Code;

use crate::scene::{STATUS, STYLES, Scene, Store, ask_for_refresh, consumer};

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn both_styles_mount_once_survive_restarts_and_wipes_and_leave_nothing() {
    let mut scene = Scene::new(Value::Null).await;
    for style in STYLES {
        let (pod, mount) = scene.pod(style, style).await;
        mount.unpublish().await;
        // Killed with the tmpfs mounted, and the files not yet in place.
        scene.store.put(".hang", "");
        let (cut_off, ()) = (mount.begin(), scene.store.until_asked(1).await);
        assert_eq!(
            (mount.volume.mounts().len(), mount.volume.listing().len()),
            (1, 0)
        );
        scene.start_driver().await;
        cut_off.await.unwrap().unwrap_err();
        scene.store.remove(".hang");
        let volume = mount.publish().await;
        assert_eq!(
            (
                volume.read("password").as_str(),
                volume.mode("password"),
                volume.mode(".")
            ),
            ("first", 0o644, 0o755)
        );
        assert_eq!(volume.0.join("password").is_symlink(), style == "answer");

        let name = format!("{style}-{}-app", scene.sandbox.namespace);
        let status = scene
            .sandbox
            .objects(STATUS)
            .until(&name, "to be written", |_| true)
            .await;
        let expected = json!({
            "podName": style, "secretProviderClassName": "app", "targetPath": volume.0, "mounted": true,
            "objects": [{"id": "password", "version": "5"}],
        });
        assert_eq!(status["status"], expected);
        assert_eq!(status["metadata"]["ownerReferences"][0]["uid"], uid(&pod));
        assert_eq!(
            status["metadata"]["labels"]["internal.secrets-store.csi.k8s.io/node-name"],
            scene.node.name
        );

        let asked = scene.store.requests().len();
        scene.start_driver().await;
        mount.publish().await;
        assert_eq!(
            (volume.mounts().len(), scene.store.requests().len()),
            (1, asked)
        );
        output(
            Command::new("find")
                .arg(&volume.0)
                .args(["-mindepth", "1", "-delete"]),
        )
        .unwrap();
        assert_eq!(
            (
                mount.publish().await.read("password").as_str(),
                volume.mounts().len()
            ),
            ("first", 1)
        );
        mount.unpublish().await;
        mount.unpublish().await;
        scene.assert_nothing_is_left(&mount);
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_dead_failing_or_hanging_provider_is_named_and_delays_only_its_own_volumes() {
    let mut scene = Scene::new(Value::Null).await;
    let (pod, mut mount) = scene.pod("web", "itself").await;
    let who = format!("provider test on node {}", scene.node.name);
    mount.timeout = Duration::from_secs(4);
    scene.store.put(".hang", "");
    let error = mount.try_publish().await.unwrap_err();
    assert!(
        error.code() == Code::FailedPrecondition && error.message().contains("has not answered"),
        "{error}"
    );
    scene.sandbox.event(&pod, "ProviderSilent", &[&who]).await;
    scene.assert_nothing_is_left(&mount);

    mount.timeout = Duration::from_secs(120);
    let (held, ()) = (mount.begin(), scene.store.until_asked(1).await);
    let other = Store::new();
    let (_, free) = scene
        .place(consumer(
            "free",
            json!({"secretProviderClass": "app", "store": other.0.path()}),
        ))
        .await;
    assert_eq!(
        promptly("another volume", free.publish())
            .await
            .read("password"),
        "first"
    );

    scene.provider = None;
    scene
        .sandbox
        .event(
            &pod,
            "ProviderMissing",
            &[&who, "does not listen", "second/test.sock"],
        )
        .await;
    scene.store.put(".fail", "AccessDenied for role web");
    scene.store.remove(".hang");
    scene.start_provider("first").await;
    scene
        .sandbox
        .event(&pod, "ProviderFailed", &[&who, "AccessDenied for role web"])
        .await;
    scene.store.remove(".fail");
    held.await.unwrap().unwrap();
    assert_eq!(mount.volume.read("password"), "first");
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_deleted_or_replaced_pod_never_waits_and_leaves_nothing() {
    let mut scene = Scene::new(Value::Null).await;
    scene.store.put(".hang", "");
    let (_, mount) = scene.pod("web-0", "itself").await;
    let (held, ()) = (mount.begin(), scene.store.until_asked(1).await);
    scene.sandbox.pods().delete("web-0").await;
    for outcome in [
        promptly("the held call", held).await.unwrap(),
        promptly("a new call", mount.try_publish()).await,
    ] {
        assert!(outcome.unwrap_err().message().contains("being deleted"));
    }
    scene.assert_nothing_is_left(&mount);

    scene.sandbox.pods().delete_now("web-0").await;
    let (_, successor) = scene.pod("web-0", "itself").await;
    let (_cut_off, ()) = (successor.begin(), scene.store.until_asked(1).await);
    assert_eq!(
        promptly("the old Pod's call", mount.try_publish())
            .await
            .unwrap_err()
            .code(),
        Code::NotFound
    );
    scene.node.driver_mut().kill();
    scene.sandbox.pods().delete_now("web-0").await;
    scene.start_driver().await;
    scene.assert_nothing_is_left(&successor);
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn credentials_reach_the_provider_and_no_log_event_or_error() {
    const TOKENS: &str = "csi.storage.k8s.io/serviceAccount.tokens";
    let scene = Scene::new(Value::Null).await;
    let (pod, mut mount) = scene.pod("web", "answer").await;
    let tokens = json!({"vault": {"token": "token-of-the-pod"}}).to_string();
    mount.request.secrets = [
        (TOKENS.to_owned(), tokens.clone()),
        ("clientsecret".to_owned(), "hunter2".to_owned()),
    ]
    .into();
    mount.timeout = Duration::from_secs(3);
    scene.store.put(".fail", "rejected REQUEST");
    let error = mount.try_publish().await.unwrap_err();
    assert!(
        error.message().contains("rejected") && error.message().contains("[hidden]"),
        "{error}"
    );
    scene
        .sandbox
        .event(&pod, "ProviderFailed", &["rejected"])
        .await;
    let request = &scene.store.requests()[0];
    assert_eq!(request["attributes"][TOKENS], tokens);
    assert_eq!(request["secrets"]["clientsecret"], "hunter2");

    scene.store.remove(".fail");
    scene.store.put("password", "value-in-the-store");
    mount.publish().await;
    // A refresh uses what the kubelet handed over last.
    mount
        .request
        .secrets
        .insert("clientsecret".to_owned(), "hunter3".to_owned());
    mount.publish().await;
    ask_for_refresh(&scene.sandbox.pods(), "web").await;
    until("the new secret", async || {
        scene.store.requests().pop().unwrap()["secrets"]["clientsecret"] == "hunter3"
    })
    .await;
    let said = format!(
        "{error} {} {}",
        scene.node.driver().log(),
        json!(scene.sandbox.objects(EVENT).list().await)
    );
    for secret in ["token-of-the-pod", "hunter", "value-in-the-store"] {
        assert!(!said.contains(secret), "{secret} was written down");
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn bad_input_is_told_with_its_fix_and_an_earlier_drivers_volume_is_kept() {
    let scene = Scene::new(Value::Null).await;
    let (pod, mut mount) = scene.place(consumer("unnamed", json!({}))).await;
    assert_eq!(
        mount.try_publish().await.unwrap_err().code(),
        Code::InvalidArgument
    );
    scene
        .sandbox
        .event(
            &pod,
            "InvalidOption",
            &["volumeAttributes.secretProviderClass"],
        )
        .await;
    mount.request.readonly = false;
    assert!(
        mount
            .try_publish()
            .await
            .unwrap_err()
            .message()
            .contains("readOnly: true")
    );
    mount.request.target_path = scene.store.0.path().join("mount").display().to_string();
    assert!(
        mount
            .try_publish()
            .await
            .unwrap_err()
            .message()
            .contains("--kubelet-dir")
    );

    let (pod, mount) = scene
        .place(consumer("early", json!({"secretProviderClass": " Late "})))
        .await;
    let (held, empty) = (mount.begin(), Store::new());
    empty.remove("password");
    scene
        .sandbox
        .event(
            &pod,
            "WaitingForClass",
            &["SecretProviderClass late", "create it"],
        )
        .await;
    scene
        .classes()
        .create("late", empty.class("a/b", Value::Null))
        .await;
    scene
        .sandbox
        .event(&pod, "InvalidClass", &["spec.provider", "such as `vault`"])
        .await;
    scene
        .classes()
        .patch("late", json!({"spec": {"provider": "test"}}))
        .await;
    scene
        .sandbox
        .event(&pod, "ProviderFailed", &["gave no files"])
        .await;
    empty.put("password", "late");
    held.await.unwrap().unwrap();

    let no_group = consumer(
        "no-group",
        json!({"secretProviderClass": "app", "mode": "440"}),
    );
    let (pod, mount) = scene
        .place(no_group.with("securityContext", json!({"runAsUser": 1000})))
        .await;
    mount.publish().await;
    scene
        .sandbox
        .event(
            &pod,
            "UnreadableFiles",
            &["cannot read password", "fsGroup"],
        )
        .await;

    let (_, mount) = scene.pod("old", "answer").await;
    let script = "mkdir -p mount/..2026_01_01; cd mount; printf old > ..2026_01_01/password; ln -s ..2026_01_01 ..data; ln -s ..data/password";
    output(
        Command::new("sh")
            .args(["-ec", script])
            .current_dir(mount.volume.0.parent().unwrap()),
    )
    .unwrap();
    assert_eq!(mount.publish().await.read("password"), "old");
    ask_for_refresh(&scene.sandbox.pods(), "old").await;
    until("the refresh", async || {
        fs::read(mount.volume.0.join("password")).unwrap() == b"first"
    })
    .await;
}
