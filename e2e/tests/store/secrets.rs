use std::{fs, time::Duration};

use keyrail_e2e::{FakeNode, SYSTEM, kinds::CONFIG_MAP, kubectl, openssl, uid};
use keyrail_messages::secrets_store::{NotSynced, Part, SyncVolume};
use keyrail_volume::{File, PodId};
use serde_json::{Value, json};

use crate::scene::{Scene, consumer, synced, value};

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_secret_gains_keys_from_new_pods_and_lives_as_long_as_any_consumer() {
    let scene = Scene::new(json!([synced("db", "Opaque", &[("password", "password")])])).await;
    let (old_pod, old) = scene.pod("old", "answer").await;
    old.publish().await;
    let secret = scene.secrets().get("db").await;
    assert_eq!(
        secret["metadata"]["labels"],
        json!({"team": "a", "secrets-store.csi.k8s.io/managed": "true"})
    );
    assert_eq!(
        secret["metadata"]["ownerReferences"],
        json!([{"apiVersion": "v1", "kind": "Pod", "name": "old", "uid": uid(&old_pod)}])
    );

    scene.store.put("password", "second");
    scene.store.put("user", "admin");
    let both = synced(
        "db",
        "Opaque",
        &[("password", "password"), ("user", "user")],
    );
    scene
        .classes()
        .patch("app", json!({"spec": {"secretObjects": [both]}}))
        .await;
    scene
        .sandbox
        .event(&old_pod, "SecretNotSynced", &["no file user"])
        .await;
    // It stands for a ReplicaSet, whose controller would adopt or remove these Pods.
    let owner = scene
        .sandbox
        .objects(CONFIG_MAP)
        .create("owner", json!({}))
        .await;
    let owned = |name| {
        let mut pod = consumer(name, json!({"secretProviderClass": "app"}));
        let reference = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": uid(&owner), "controller": true});
        pod.manifest["metadata"] = json!({"ownerReferences": [reference]});
        pod
    };
    scene.place(owned("new")).await.1.publish().await;
    let owners = |secret: &Value| {
        secret["metadata"]["ownerReferences"]
            .as_array()
            .unwrap()
            .len()
    };
    // Losing its owner entry makes the old Pod write once more.
    let mine = scene.secrets().get("db").await["metadata"]["ownerReferences"][1].take();
    scene
        .secrets()
        .patch("db", json!({"metadata": {"ownerReferences": [mine]}}))
        .await;
    let rolled = scene
        .secrets()
        .until("db", "to be written for the old Pod", |it| owners(it) == 2)
        .await;
    assert_eq!(
        [value(&rolled, "password"), value(&rolled, "user")],
        ["second", "admin"]
    );

    for pod in ["new", "old"] {
        scene.sandbox.pods().delete_now(pod).await;
    }
    scene
        .secrets()
        .until("db", "to lose an owner", |it| owners(it) == 1)
        .await;
    scene.place(owned("later")).await.1.publish().await;
    assert_eq!(uid(&scene.secrets().get("db").await), uid(&secret));
    scene.sandbox.pods().delete_now("later").await;
    scene.sandbox.objects(CONFIG_MAP).delete("owner").await;
    scene.secrets().until_gone("db").await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn tls_is_converted_or_refused_and_foreign_token_and_huge_secrets_are_not_written() {
    let tls = |name| {
        synced(
            name,
            "kubernetes.io/tls",
            &[("tls.crt", name), ("tls.key", name), ("ca.crt", "ca")],
        )
    };
    let plain = |name, type_, file| synced(name, type_, &[("key", file)]);
    let mut objects = Vec::from(["rsa", "ec", "ed25519", "p12", "broken"].map(tls));
    objects.extend([
        plain("foreign", "Opaque", "password"),
        plain("token", "kubernetes.io/service-account-token", "password"),
        plain("huge", "Opaque", "huge"),
        plain("largest", "Opaque", "largest"),
    ]);
    let scene = Scene::new(objects.into()).await;
    let (store, work) = (&scene.store, tempfile::tempdir().unwrap());
    let run = |arguments: &str| openssl::run(work.path(), arguments).unwrap();
    let kinds = [
        ("rsa", "rsa:2048", "RSA "),
        ("ec", "ec -pkeyopt ec_paramgen_curve:P-256", "EC "),
        ("ed25519", "ed25519", ""),
    ];
    let mut certificate = String::new();
    for (name, kind, _) in kinds {
        certificate = run(&format!(
            "req -x509 -config /dev/null -nodes -subj /CN=a -newkey {kind} -keyout {name}"
        ));
        store.put(
            name,
            fs::read_to_string(work.path().join(name)).unwrap() + &certificate,
        );
    }
    run(&format!(
        "pkcs12 -export -in {}/rsa -passout pass: -out p12",
        store.0.path().display()
    ));
    store.put("p12", fs::read(work.path().join("p12")).unwrap());
    store.put(
        "broken",
        format!("{certificate}-----BEGIN PRIVATE KEY-----\nAAAA\n-----END PRIVATE KEY-----\n"),
    );
    store.put("ca", format!("# A comment\r\n{certificate}"));
    store.put("huge", vec![b'x'; (1 << 20) + 1]);
    store.put("largest", vec![b'x'; 1 << 20]);
    let foreign = scene
        .secrets()
        .create("foreign", json!({"stringData": {"key": "theirs"}}))
        .await;

    let (pod, mount) = scene.pod("web", "answer").await;
    mount.publish().await;
    for (name, _, label) in kinds {
        let secret = scene.secrets().get(name).await;
        assert_eq!(value(&secret, "ca.crt"), mount.volume.read("ca"));
        assert!(value(&secret, "tls.key").starts_with(&format!("-----BEGIN {label}PRIVATE KEY")));
        assert!(!value(&secret, "tls.crt").contains("KEY-"));
        for key in ["tls.crt", "tls.key"] {
            fs::write(work.path().join(key), value(&secret, key)).unwrap();
        }
        assert_eq!(
            run("pkey -in tls.key -pubout"),
            run("x509 -in tls.crt -noout -pubkey")
        );
    }
    assert_eq!(
        value(&scene.secrets().get("largest").await, "key").len(),
        1 << 20
    );
    for (name, words) in [
        ("p12", "PKCS#12"),
        ("broken", "no unencrypted"),
        ("token", "never synced"),
        ("huge", "1 MiB"),
    ] {
        scene
            .sandbox
            .event(&pod, "SecretNotSynced", &[name, words])
            .await;
        assert!(!scene.secrets().exists(name).await);
    }
    scene
        .sandbox
        .event(&pod, "SecretNotSynced", &["Secret foreign", "left alone"])
        .await;
    assert_eq!(scene.secrets().get("foreign").await, foreign);
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_node_syncs_only_what_the_classes_of_its_own_pods_name() {
    let scene = Scene::new(json!([synced("db", "Opaque", &[("password", "password")])])).await;
    let (other, (pod, _)) = (
        FakeNode::without_driver(&scene.sandbox.cluster).await,
        scene.pod("web", "answer").await,
    );
    let bus = other.bus(&scene.sandbox.cluster).await;
    let class_version = format!("{}/1", uid(&scene.classes().get("app").await));
    let ask = async |node: &FakeNode, name: &str| {
        let files = ["password", "extra"]
            .map(|file| File::new(&file.parse().unwrap(), "given"))
            .into();
        let question = SyncVolume {
            token: node.issuer_token.as_str().into(),
            pod: serde_json::from_value::<PodId>(pod["metadata"].clone()).unwrap(),
            volume: "store".parse().unwrap(),
            class_version: class_version.clone(),
            part: Part::Secret {
                name: name.parse().unwrap(),
                files,
                is_fresh: true,
            },
        };
        bus.ask_sealed(&question, Duration::from_secs(10))
            .await
            .unwrap()
    };
    for (node, name, words) in [
        (&other, "db", "no such Pod"),
        (&scene.node, "unlisted", "no such Secret"),
    ] {
        let answer = ask(node, name).await;
        assert!(
            matches!(&answer, Err(NotSynced::Refused(cause)) if cause.message.contains(words)),
            "{answer:?}"
        );
    }
    assert!(scene.secrets().list().await.is_empty());
    ask(&scene.node, "db").await.unwrap();
    assert_eq!(
        scene.secrets().get("db").await["data"],
        json!({"password": "Z2l2ZW4="})
    );
    let allowed = kubectl(&format!(
        "auth can-i --list --as system:serviceaccount:{SYSTEM}:csi-node"
    ))
    .unwrap();
    assert!(
        allowed.contains("secretproviderclasses")
            && !allowed.lines().any(|line| line.starts_with("secrets ")),
        "{allowed}"
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn while_store_sync_is_out_of_reach_only_a_mount_with_secrets_waits() {
    let scene = Scene::new(json!([synced("db", "Opaque", &[("password", "password")])])).await;
    scene
        .classes()
        .create("plain", scene.store.class("test", Value::Null))
        .await;
    let (key, aside) = (
        scene.node.root.path().join("bus/issuer.pub"),
        scene.node.root.path().join("aside"),
    );
    fs::rename(&key, &aside).unwrap();
    let (pod, mount) = scene.pod("web", "answer").await;
    let held = mount.begin();
    scene
        .sandbox
        .event(&pod, "KeyrailUnavailable", &["issuer.pub"])
        .await;
    scene
        .place(consumer("plain", json!({"secretProviderClass": "plain"})))
        .await
        .1
        .publish()
        .await;
    assert!(!held.is_finished());

    fs::rename(&aside, &key).unwrap();
    held.await.unwrap().unwrap();
    assert_eq!(value(&scene.secrets().get("db").await, "password"), "first");
    assert_eq!(
        scene.store.requests().len(),
        2,
        "the store was asked again during the wait"
    );
}
