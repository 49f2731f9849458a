//! SecretSyncs, with the installed store-sync and a provider on each node.

use keyrail_e2e::{
    Sandbox, Workload,
    gate::{self, gated_sandbox, needing},
    kinds::{SECRET, SECRET_SYNC},
    plugin::{until_doctor_finds, until_first_line_has},
    syncs::{allow, fills_secrets_and_rolls_once, install_provider, only, secret_sync, until_sync},
    text, uid,
};
use serde_json::{Value, json};

use crate::scene::{CLASS, Store, ask_for_refresh, value};

/// With the class `app`, and the namespace's consent.
pub async fn serve(sandbox: &Sandbox) -> Store {
    let store = Store::new();
    let spec = install_provider(sandbox, store.0.path()).await;
    sandbox
        .objects(CLASS)
        .create("app", json!({"spec": spec}))
        .await;
    allow(sandbox).await;
    store
}

async fn until_password(sandbox: &Sandbox, wanted: &str) -> Value {
    let has_it = |it: &Value| value(it, "password") == wanted;
    sandbox
        .objects(SECRET)
        .until("db", &format!("to be {wanted}"), has_it)
        .await
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn secrets_are_filled_with_no_pod_and_the_gate_rolls_a_deployment_once() {
    let (sandbox, store) = (Sandbox::new().await, Store::new());
    let mut spec = install_provider(&sandbox, store.0.path()).await;
    spec["parameters"]["style"] = "itself".into();
    fills_secrets_and_rolls_once(&sandbox, spec, |it| store.put("password", it)).await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn with_the_store_down_a_secret_stays_and_the_gate_and_the_plugin_say_why() {
    let sandbox = gated_sandbox().await;
    let (store, syncs, namespace) = (
        serve(&sandbox).await,
        sandbox.objects(SECRET_SYNC),
        &sandbox.namespace,
    );
    syncs
        .create("db", secret_sync("app", only("password")))
        .await;
    until_sync(&sandbox, "db", "Written").await;
    let before = until_password(&sandbox, "first").await;

    store.put(".fail", "Vault is sealed: REQUEST");
    store.put("password", "second");
    ask_for_refresh(&syncs, "db").await;
    let said = until_sync(&sandbox, "db", "ProviderFailed").await;
    assert!(
        said.contains("Vault is sealed") && !said.contains("eyJ"),
        "{said}"
    );
    until_first_line_has(&format!("secretsync/db -n {namespace}"), "Vault is sealed").await;
    until_doctor_finds(
        &format!("secretsync/{namespace}/db"),
        "its last good Secret stays",
    )
    .await;

    let user = json!({"data": [{"sourcePath": "password", "targetKey": "user"}]});
    syncs.create("late", secret_sync("app", user)).await;
    sandbox.create(needing("web", "late")).await;
    let is_told = |it: &Value| {
        let said = text(&gate::condition(it)["message"]);
        said.contains("waits for SecretSync late") && said.contains("Vault is sealed")
    };
    sandbox.pods().until("web", "to be told", is_told).await;
    until_first_line_has(&format!("web -n {namespace}"), "SecretSync late").await;
    assert_eq!(sandbox.objects(SECRET).get("db").await, before);

    store.remove(".fail");
    until_password(&sandbox, "second").await;
    sandbox
        .pods()
        .until("web", "to be released", |it| !gate::is_held(it))
        .await;
    let logs = Workload::new(&sandbox.cluster, "store-sync").logs().await;
    assert!(logs.contains(namespace) && !logs.contains("eyJ"));
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_sync_mends_its_own_secret_and_leaves_any_other_alone() {
    let sandbox = Sandbox::new().await;
    let (store, syncs, secrets) = (
        serve(&sandbox).await,
        sandbox.objects(SECRET_SYNC),
        sandbox.objects(SECRET),
    );
    let theirs = secrets
        .create("db", json!({"stringData": {"password": "theirs"}}))
        .await;
    syncs
        .create("db", secret_sync("app", only("password")))
        .await;
    until_sync(&sandbox, "db", "NotOwned").await;
    assert_eq!(
        (secrets.get("db").await, store.requests()),
        (theirs, vec![])
    );

    secrets.delete("db").await;
    let first = until_password(&sandbox, "first").await;
    secrets
        .patch("db", json!({"stringData": {"password": "edited"}}))
        .await;
    until_password(&sandbox, "first").await;
    secrets.delete("db").await;
    assert_ne!(uid(&until_password(&sandbox, "first").await), uid(&first));
    store.put("password", "second");
    syncs
        .patch("db", json!({"spec": {"forceSynchronization": "1"}}))
        .await;
    until_password(&sandbox, "second").await;
    store.put("password", "third");
    ask_for_refresh(&sandbox.objects(CLASS), "app").await;
    until_password(&sandbox, "third").await;

    let token = json!({"type": "kubernetes.io/service-account-token"});
    for (change, reason, words) in [
        (
            json!({"secretObject": only("pasword")}),
            "SecretNotSynced",
            "Among its files are: password",
        ),
        (
            json!({"serviceAccountName": "absent"}),
            "TokenRefused",
            "no ServiceAccount absent",
        ),
        (
            json!({"secretObject": token}),
            "InvalidSpec",
            "never synced",
        ),
        (
            json!({"secretProviderClassName": "absent"}),
            "WaitingForClass",
            "create it",
        ),
    ] {
        syncs.patch("db", json!({"spec": change})).await;
        let said = until_sync(&sandbox, "db", reason).await;
        assert!(said.contains(words), "{said}");
    }
    assert_eq!(value(&secrets.get("db").await, "password"), "third");
    syncs.delete("db").await;
    secrets.until_gone("db").await;
}
