//! Extra trust roots and TrustStores.

use base64::prelude::{BASE64_STANDARD, Engine};
use keyrail_e2e::{
    Sandbox,
    kinds::{CLASS, CONFIG_MAP, SECRET, TRUST_STORE},
    openssl::Ca,
    text, uid, until,
};
use keyrail_pki::Certificate;
use serde_json::{Value, json};

use crate::{Scene, pkcs12::entries};

async fn trust_store(sandbox: &Sandbox, name: &str, spec: Value, reason: &str) -> Value {
    sandbox
        .objects(TRUST_STORE)
        .create(name, json!({"spec": spec}))
        .await;
    until_it_says(sandbox, name, reason).await
}

async fn until_it_says(sandbox: &Sandbox, name: &str, reason: &str) -> Value {
    sandbox
        .objects(TRUST_STORE)
        .until(name, reason, |store| {
            store["status"]["conditions"][0]["reason"] == reason
        })
        .await
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn volumes_and_trust_stores_have_the_extra_roots_in_order_and_follow_them() {
    let scene = Scene::new().await;
    let (sandbox, [a, b, c, d]) = (
        &scene.sandbox,
        ["a", "b", "c", "d"].map(|name| Ca::new(name, 30).certificate),
    );
    let der = BASE64_STANDARD.encode(Certificate::from_pem(c.as_bytes()).unwrap().der());
    sandbox
        .objects(CONFIG_MAP)
        .create(
            "roots",
            json!({"data": {"two.crt": a.clone() + &b, "README": "roots"}}),
        )
        .await;
    sandbox
        .objects(SECRET)
        .create("roots", json!({"data": {"one.der": der}}))
        .await;
    let place = json!({"name": "roots", "namespace": sandbox.namespace});
    let class = sandbox
        .quick_class(json!({"additionalTrustRoots": [{"configMap": place}, {"secret": place}]}))
        .await;
    let (pod, mount) = scene.inline(&[("class", &class)]).await;
    let volume = mount.publish().await;
    let own = volume.trust()[0].to_pem();
    assert_eq!(volume.read("ca.crt"), [&*own, &a, &b, &c].concat());
    sandbox
        .event(&pod, "TrustRootSkipped", &["README", "ConfigMap"])
        .await;
    let stores = scene
        .claim(&[("class", &class), ("format", "tls-pkcs12")])
        .await
        .1
        .publish()
        .await;
    assert_eq!(
        entries(&stores, "truststore.p12", ""),
        ["1", "2", "3", "4"].map(|alias| format!("{alias} trustedCertEntry"))
    );
    let subjects = stores
        .openssl("pkcs12 -in truststore.p12 -passin pass:")
        .unwrap();
    let order: Vec<_> = subjects
        .lines()
        .filter(|line| line.starts_with("subject"))
        .filter_map(|line| line.chars().last())
        .collect();
    assert_eq!(order[1..], ['a', 'b', 'c']);

    trust_store(
        sandbox,
        "pem",
        json!({"secretClassName": class, "tlsPemCaName": "bundle.pem"}),
        "Written",
    )
    .await;
    assert_eq!(
        sandbox.objects(CONFIG_MAP).get("pem").await["data"],
        json!({"bundle.pem": volume.read("ca.crt")})
    );
    sandbox
        .objects(CONFIG_MAP)
        .patch("roots", json!({"data": {"two.crt": d}}))
        .await;
    let bundle = [own, d, c].concat();
    until("the volume to follow", async || {
        volume.read("ca.crt") == bundle
    })
    .await;
    sandbox
        .objects(CONFIG_MAP)
        .until("pem", "to follow", |map| {
            map["data"]["bundle.pem"] == bundle
        })
        .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_trust_store_is_mended_moved_and_rotated_but_never_rewritten_for_nothing() {
    let sandbox = Sandbox::new().await;
    let (class, maps, secrets) = (
        sandbox.quick_class(json!({})).await,
        sandbox.objects(CONFIG_MAP),
        sandbox.objects(SECRET),
    );
    let store = trust_store(
        &sandbox,
        "java",
        json!({"secretClassName": class, "format": "tls-pkcs12"}),
        "Written",
    )
    .await;
    let written = maps.get("java").await;
    assert_eq!(
        written["metadata"]["ownerReferences"][0]["uid"],
        uid(&store)
    );
    // A change that makes the issuer look again, and make the same bytes.
    sandbox
        .objects(TRUST_STORE)
        .patch("java", json!({"spec": {"tlsPemCaName": "unused"}}))
        .await;
    sandbox
        .objects(TRUST_STORE)
        .until("java", "to be seen", |it| {
            it["status"]["conditions"][0]["observedGeneration"] == 2
        })
        .await;
    assert_eq!(maps.get("java").await, written);

    maps.patch("java", json!({"binaryData": null})).await;
    maps.until("java", "to be mended", |map| {
        map["binaryData"] == written["binaryData"]
    })
    .await;
    sandbox
        .objects(TRUST_STORE)
        .patch("java", json!({"spec": {"targetKind": "Secret"}}))
        .await;
    secrets
        .until("java", "to take over", |secret| {
            secret["data"] == written["binaryData"]
        })
        .await;
    maps.until_gone("java").await;
    sandbox
        .cluster
        .all(CLASS)
        .patch(
            &class,
            json!({"metadata": {"annotations": {"keyrail.dev/rotate-ca": "1"}}}),
        )
        .await;
    secrets
        .until("java", "to follow the rotation", |secret| {
            secret["data"] != written["binaryData"]
        })
        .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_trust_store_says_why_it_cannot_be_written_and_leaves_foreign_objects_alone() {
    let sandbox = Sandbox::new().await;
    let foreign = sandbox
        .objects(CONFIG_MAP)
        .create("taken", json!({"data": {"ca.crt": "theirs"}}))
        .await;
    trust_store(
        &sandbox,
        "taken",
        json!({"secretClassName": "tls"}),
        "NotOwned",
    )
    .await;
    assert_eq!(sandbox.objects(CONFIG_MAP).get("taken").await, foreign);
    let orphan = trust_store(
        &sandbox,
        "orphan",
        json!({"secretClassName": "absent"}),
        "WaitingForClass",
    )
    .await;
    assert!(text(&orphan["status"]["conditions"][0]["message"]).contains("secretClassName"));
    trust_store(
        &sandbox,
        "keytab",
        json!({"secretClassName": "tls", "format": "kerberos"}),
        "InvalidOption",
    )
    .await;
    sandbox.objects(CONFIG_MAP).delete("taken").await;
    until_it_says(&sandbox, "taken", "Written").await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_search_classs_trust_store_needs_only_the_public_file() {
    let sandbox = Sandbox::new().await;
    let data = json!({"ca.crt": Ca::new("theirs", 30).certificate});
    sandbox
        .objects(CONFIG_MAP)
        .create("source", json!({"data": data}))
        .await;
    let search = json!({"searchNamespace": {"pod": {}}, "trustStoreConfigMapName": "source"});
    let class = sandbox
        .class(json!({"backend": {"k8sSearch": search}}))
        .await;
    for (name, format) in [
        ("own", Value::Null),
        ("pem", json!("tls-pem")),
        ("java", json!("tls-pkcs12")),
    ] {
        let mut spec = json!({"secretClassName": class, "format": format});
        spec.as_object_mut()
            .unwrap()
            .retain(|_, value| !value.is_null());
        trust_store(&sandbox, name, spec, "Written").await;
        let output = sandbox.objects(CONFIG_MAP).get(name).await;
        assert!(if name == "java" {
            output["binaryData"]["truststore.p12"].is_string()
        } else {
            output["data"] == data
        });
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_new_root_reaches_files_and_truststores_with_no_signature_also_after_a_restart() {
    let mut scene = Scene::new().await;
    let class = scene.sandbox.quick_class(json!({})).await;
    let password = json!({"password": "from-a-Secret"});
    scene
        .sandbox
        .put_secret("stores", Value::Null, password)
        .await;
    let (own, stores) = (("class", class.as_str()), ("format", "tls-pkcs12"));
    let typed = ("format.compatibility.tls-pkcs12.password", "typed");
    let in_secret = ("keyrail.dev/pkcs12-password-secret", "stores");
    let mut volumes = Vec::new();
    for options in [&[own][..], &[own, stores, typed], &[own, stores, in_secret]] {
        volumes.push(scene.inline(options).await.1.publish().await);
    }
    let private = || {
        let names = ["tls.key", "keystore.p12", "keystore.p12"];
        let files = volumes.iter().zip(names);
        Vec::from_iter(files.map(|(it, name)| std::fs::read(it.0.join(name)).unwrap()))
    };
    let (before, leaf) = (private(), volumes[0].leaf());
    let until_they_trust = async |count| {
        until("the new trust", async || {
            let stores = [(&volumes[1], "typed"), (&volumes[2], "from-a-Secret")];
            volumes[0].trust().len() == count
                && stores
                    .iter()
                    .all(|(it, password)| entries(it, "truststore.p12", password).len() == count)
        })
        .await;
    };

    let root = json!({"root.crt": Ca::new("extra", 30).certificate});
    scene.sandbox.put_secret("roots", Value::Null, root).await;
    let place = json!({"name": "roots", "namespace": scene.sandbox.namespace});
    let roots = |roots| json!({"spec": {"backend": {"autoTls": {"additionalTrustRoots": roots}}}});
    let classes = scene.sandbox.cluster.all(CLASS);
    classes
        .patch(&class, roots(json!([{"secret": place}])))
        .await;
    until_they_trust(2).await;
    scene.node.driver_mut().kill();
    classes.patch(&class, roots(json!([]))).await;
    scene.node.start_driver().await;
    until_they_trust(1).await;
    assert!(private() == before && volumes[0].leaf() == leaf);
    volumes[0].check().unwrap();
}
