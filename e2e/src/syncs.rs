//! SecretSyncs, and a value's whole way from a store to a running program.

use std::{fs, path::Path};

use anyhow::ensure;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::{
    PodSpec, SYSTEM, Sandbox, condition, eventually, eventually_within,
    kinds::{DAEMON_SET, DEPLOYMENT, Kind, PROVIDER_CLASS, REPLICA_SET, ROLE_BINDING, SECRET_SYNC},
    lay_over, provider,
    replicas::{is_serving, pods_of, until_serving},
    run_advice, text, unique,
    wait::patience,
};

pub const RECORD: &str = "keyrail.dev/inputs";
const DOCKER_CONFIG: &str =
    r#"{"auths": {"registry.example": {"auth": "{{ printf "%s:%s" .user .token | b64enc }}"}}}"#;

/// As the ServiceAccount `default`.
pub fn secret_sync(class: &str, secret: Value) -> Value {
    json!({"spec": {"secretProviderClassName": class, "serviceAccountName": "default", "secretObject": secret}})
}

/// The `secretObject` with one file, under its own name.
pub fn only(file: &str) -> Value {
    json!({"type": "Opaque", "data": [{"sourcePath": file, "targetKey": file}]})
}

/// The RoleBinding with which a namespace allows SecretSyncs.
pub fn consent() -> Value {
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "keyrail-secret-sync-tokens"});
    json!({"roleRef": role, "subjects": [{"kind": "ServiceAccount", "name": "store-sync", "namespace": SYSTEM}]})
}

pub async fn allow(sandbox: &Sandbox) {
    sandbox
        .objects(ROLE_BINDING)
        .create("syncs", consent())
        .await;
}

/// The `spec` of a class of `test-provider`.
pub fn class_spec(provider: &str, store: &Path) -> Value {
    json!({"provider": provider, "parameters": {"store": store}, "tokenAudiences": ["vault"]})
}

/// Runs `test-provider` on each node, and returns the `spec` of a class for `store`.
pub async fn install_provider(sandbox: &Sandbox, store: &Path) -> Value {
    let (name, sets) = (unique("test"), sandbox.objects(DAEMON_SET));
    sets.create(
        &name,
        provider::everywhere(provider::test_daemon_set(&name, store)),
    )
    .await;
    sets.until(&name, "to run", |it| it["status"]["numberReady"] == 2)
        .await;
    class_spec(&name, store)
}

/// Sets one of `test-provider`'s objects, which it never sees in part.
pub fn put(store: &Path, name: &str, content: impl AsRef<[u8]>) {
    fs::write(store.join(".partial"), content).unwrap();
    fs::rename(store.join(".partial"), store.join(name)).unwrap();
}

/// Waits for the reason of the condition `Ready`, and returns its message.
pub async fn until_sync(sandbox: &Sandbox, name: &str, reason: &str) -> String {
    let has_it = |it: &Value| {
        let ready = condition(it, "Ready");
        ready["reason"] == reason && ready["observedGeneration"] == it["metadata"]["generation"]
    };
    let sync = sandbox
        .objects(SECRET_SYNC)
        .until(name, &format!("to be {reason}"), has_it)
        .await;
    text(&condition(&sync, "Ready")["message"]).to_owned()
}

/// A workload with Reloader's annotation, whose variable `VALUE` is a Secret's key.
pub fn following(name: &str, secret: &str, key: &str) -> Value {
    let mut pod = PodSpec::new(name);
    let from = json!({"secretKeyRef": {"name": secret, "key": key}});
    pod.manifest["spec"]["containers"][0]["env"] = json!([{"name": "VALUE", "valueFrom": from}]);
    let mut workload = pod.workload();
    workload["metadata"]["annotations"] = json!({"reloader.stakater.com/auto": "true"});
    workload
}

/// Waits until cluster-gate has noted what the workload uses.
pub async fn until_recorded(sandbox: &Sandbox, kind: Kind, name: &str) -> Value {
    let has_it = |it: &Value| it["metadata"]["annotations"][RECORD].is_string();
    sandbox
        .objects(kind)
        .until(name, "to be recorded", has_it)
        .await
}

/// Waits until its Pods are `replicas` ready ones, whose `VALUE` is `wanted`.
pub async fn until_all_have(sandbox: &Sandbox, app: &str, replicas: usize, wanted: &str) {
    eventually(&format!("{app} to have {wanted}"), async || {
        for pod in until_serving(sandbox, app, replicas).await {
            ensure!(sandbox.exec(&pod, "printf %s \"$VALUE\"")? == wanted);
        }
        Ok(())
    })
    .await;
}

/// With no Pod, a pull secret and a split Secret are made, and a Deployment then follows a change.
/// `spec` is of a class whose one file is `password`, which `put` sets.
pub async fn fills_secrets_and_rolls_once(sandbox: &Sandbox, mut spec: Value, put: impl Fn(&str)) {
    let put = |token| put(&json!({"user": "app", "token": token}).to_string());
    put("first");
    lay_over(
        &mut spec,
        json!({"extract": [{"objectName": "password"}], "templates": {"docker": DOCKER_CONFIG}}),
    );
    let metadata = json!({"annotations": {"keyrail.dev/rotation-interval": "3s"}});
    sandbox
        .objects(PROVIDER_CLASS)
        .create("login", json!({"metadata": metadata, "spec": spec}))
        .await;
    let pull = json!({"type": "kubernetes.io/dockerconfigjson", "data": [{"sourcePath": "docker", "targetKey": ".dockerconfigjson"}]});
    for (name, secret) in [("pull", pull), ("login", json!({}))] {
        sandbox
            .objects(SECRET_SYNC)
            .create(name, secret_sync("login", secret))
            .await;
    }
    run_advice(&until_sync(sandbox, "pull", "TokenRefused").await);
    let value = async |name, key| {
        until_sync(sandbox, name, "Written").await;
        sandbox
            .cluster
            .secret_value(&sandbox.namespace, name, key)
            .await
    };
    let config: Value = serde_json::from_slice(&value("pull", ".dockerconfigjson").await).unwrap();
    assert_eq!(
        config["auths"]["registry.example"]["auth"],
        BASE64_STANDARD.encode("app:first")
    );
    assert_eq!(value("login", "user").await, b"app");

    let mut web = following("web", "login", "token");
    web["spec"]["replicas"] = 2.into();
    let web = sandbox.objects(DEPLOYMENT).create("web", web).await;
    until_all_have(sandbox, "web", 2, "first").await;
    until_recorded(sandbox, DEPLOYMENT, "web").await;
    put("second");
    eventually_within(patience(), "the roll to end", async || {
        let pods = pods_of(sandbox, "web").await;
        assert!(
            pods.iter().filter(|it| is_serving(it)).count() >= 2,
            "there is a gap"
        );
        ensure!(
            pods.iter()
                .all(|it| it["metadata"]["annotations"]["keyrail.dev/rolled-at"].is_string())
        );
        Ok(())
    })
    .await;
    until_all_have(sandbox, "web", 2, "second").await;
    sandbox
        .event(&web, "Rolled", &["key token of Secret login has changed"])
        .await;
    assert_eq!(sandbox.objects(REPLICA_SET).list().await.len(), 2);
}
