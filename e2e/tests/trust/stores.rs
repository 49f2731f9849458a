//! ClusterTrustStores, and what trust-distributor may do to ConfigMaps.

use base64::prelude::{BASE64_STANDARD, Engine};
use keyrail_e2e::{
    Sandbox,
    kinds::{CLASS, CLUSTER_TRUST_STORE, CONFIG_MAP, NAMESPACE, SECRET},
    openssl::{self, Ca},
    text,
};
use kube::api::DeleteParams;
use serde_json::{Value, json};

use crate::{as_distributor, certificates};

const LABEL: &str = "keyrail.dev/cluster-trust-store";

/// Makes the sandbox's namespace match the selector of `store`, or with `None`, no longer.
async fn select(sandbox: &Sandbox, store: Option<&str>) {
    let labels = json!({"metadata": {"labels": {"store": store}}});
    sandbox
        .cluster
        .all(NAMESPACE)
        .patch(&sandbox.namespace, labels)
        .await;
}

/// Creates a store with the name of the sandbox's namespace, which is the first that it selects.
async fn create_store(sandbox: &Sandbox, mut spec: Value) -> &str {
    let store = &sandbox.namespace;
    spec["namespaceSelector"] = json!({"matchLabels": {"store": store}});
    sandbox
        .create_cluster_wide(CLUSTER_TRUST_STORE, store, json!({"spec": spec}))
        .await;
    select(sandbox, Some(store)).await;
    store
}

async fn until_store(sandbox: &Sandbox, reason: &str, namespaces: Option<u32>) -> String {
    let fits = |it: &Value| {
        it["status"]["conditions"][0]["reason"] == reason
            && it["status"]["namespaces"] == json!(namespaces)
    };
    let stores = sandbox.cluster.all(CLUSTER_TRUST_STORE);
    let store = stores
        .until(&sandbox.namespace, &format!("to be {reason}"), fits)
        .await;
    text(&store["status"]["conditions"][0]["message"]).to_owned()
}

async fn until_holds(sandbox: &Sandbox, store: &str, count: usize) -> Value {
    let has_them = |it: &Value| text(&it["data"]["ca.crt"]).matches("BEGIN").count() == count;
    sandbox
        .objects(CONFIG_MAP)
        .until(store, &format!("to have {count} CAs"), has_them)
        .await
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn each_namespace_has_the_trust_that_it_may_and_only_while_it_matches() {
    let (first, second) = tokio::join!(Sandbox::new(), Sandbox::new());
    let (open, private) = (
        first.quick_class(json!({})).await,
        second.quick_class(json!({})).await,
    );
    let admit = async |namespaces: Value| {
        let policy = json!({"spec": {"policy": {"namespaces": namespaces}}});
        first.cluster.all(CLASS).patch(&private, policy).await;
    };
    admit(json!([second.namespace])).await;
    let roots = json!([{"configMap": {"namespace": first.namespace, "name": "roots"}}]);
    let classes = [open.to_uppercase(), private.clone()];
    let store = create_store(
        &first,
        json!({"secretClassNames": classes, "additionalTrustRoots": roots}),
    )
    .await;
    assert!(
        until_store(&first, "WaitingForTrustRoot", None)
            .await
            .contains("/roots does not exist")
    );
    assert!(!first.objects(CONFIG_MAP).exists(store).await);

    let root = Ca::new("root", 30).certificate;
    let from_windows = json!({"data": {"ca.crt": root.replace('\n', "\r\n")}});
    first
        .objects(CONFIG_MAP)
        .create("roots", from_windows)
        .await;
    select(&second, Some(store)).await;
    let held = certificates(text(&until_holds(&first, store, 2).await["data"]["ca.crt"]));
    let own = first
        .cluster
        .secret_value(&first.namespace, "ca", "0.ca.crt")
        .await;
    assert_eq!(
        held,
        certificates(&(root + &String::from_utf8(own).unwrap()))
    );
    until_holds(&second, store, 3).await;
    until_store(&first, "Written", Some(2)).await;

    first.begin_rotation(&open, "1h").await;
    until_holds(&first, store, 3).await;
    admit(json!([])).await;

    // A tenant's edits are undone, and its annotations stay.
    let edit = json!({"metadata": {"labels": null, "annotations": {"a": "b"}}, "data": {"ca.crt": "", "more": ""}});
    first.objects(CONFIG_MAP).patch(store, edit).await;
    let mended = until_holds(&first, store, 3).await;
    assert_eq!(mended["metadata"]["annotations"]["a"], "b");
    assert!(mended["data"]["more"].is_null() && mended["metadata"]["labels"][LABEL] == "true");
    let is_as_first = |it: &Value| it["data"] == mended["data"];
    second
        .objects(CONFIG_MAP)
        .until(store, "to lose the private CA", is_as_first)
        .await;

    // Without a source, what has been written stays, where it still belongs.
    first.objects(CONFIG_MAP).delete("roots").await;
    until_store(&first, "WaitingForTrustRoot", None).await;
    keyrail_e2e::plugin::until_doctor_finds(&format!("clustertruststore/{store}"), "roots").await;
    select(&second, None).await;
    second.objects(CONFIG_MAP).until_gone(store).await;
    assert_eq!(first.objects(CONFIG_MAP).get(store).await, mended);

    first.cluster.all(CLUSTER_TRUST_STORE).delete(store).await;
    first.objects(CONFIG_MAP).until_gone(store).await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_config_map_of_someone_elses_is_never_written() {
    let sandbox = Sandbox::new().await;
    let (class, config_maps) = (
        sandbox.quick_class(json!({})).await,
        sandbox.objects(CONFIG_MAP),
    );
    let theirs = config_maps
        .create(&sandbox.namespace, json!({"data": {"ca.crt": "theirs"}}))
        .await;
    let store = create_store(
        &sandbox,
        json!({"secretClassNames": [class], "format": "tls-pkcs12"}),
    )
    .await;
    assert!(
        until_store(&sandbox, "NotOwned", Some(0))
            .await
            .contains(&sandbox.namespace)
    );

    let distributor = as_distributor(&sandbox).await;
    let as_it = distributor.within(&sandbox.namespace, CONFIG_MAP);
    let labelled = json!({"metadata": {"labels": {LABEL: "true"}}, "data": {"Corefile": ""}});
    let mut taken = theirs.clone();
    taken["metadata"]["labels"] = json!({LABEL: "true"});
    for refusal in [
        as_it.try_replace(taken).await.map(drop),
        as_it.try_delete(store, &DeleteParams::default()).await,
        as_it.try_create("unlabelled", json!({})).await.map(drop),
        as_it.try_create("no-trust", labelled).await.map(drop),
    ] {
        let refusal = refusal.unwrap_err().to_string();
        assert!(refusal.contains("trust-distributor may only"), "{refusal}");
    }
    let secret = distributor
        .within(&sandbox.namespace, SECRET)
        .try_get("ca")
        .await;
    assert!(secret.unwrap_err().to_string().contains("forbidden"));
    assert_eq!(config_maps.get(store).await, theirs);

    config_maps.delete(store).await;
    until_store(&sandbox, "Written", Some(1)).await;
    let written = config_maps.get(store).await;
    let directory = tempfile::tempdir().unwrap();
    let bytes = BASE64_STANDARD.decode(text(&written["binaryData"]["truststore.p12"]));
    std::fs::write(directory.path().join("p12"), bytes.unwrap()).unwrap();
    let pem = openssl::run(directory.path(), "pkcs12 -in p12 -passin pass: -nokeys").unwrap();
    assert_eq!(certificates(&pem).len(), 1);
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_public_roots_go_under_the_key_that_is_named() {
    let sandbox = Sandbox::new().await;
    let store = create_store(&sandbox, json!({"publicRoots": true, "key": "run.sh"})).await;
    assert!(
        until_store(&sandbox, "InvalidSpec", None)
            .await
            .contains(".pem")
    );
    let key = json!({"spec": {"key": "ca-certificates.crt"}});
    sandbox
        .cluster
        .all(CLUSTER_TRUST_STORE)
        .patch(store, key)
        .await;
    until_store(&sandbox, "Written", Some(1)).await;
    let written = sandbox.objects(CONFIG_MAP).get(store).await;
    let roots = certificates(text(&written["data"]["ca-certificates.crt"]));
    assert!(roots.len() > 100 && roots.iter().any(|it| it.subject().contains("ISRG Root X1")));
}
