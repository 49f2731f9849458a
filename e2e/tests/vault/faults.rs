//! What a class says while its Vault is at fault, and that it serves meanwhile.

use anyhow::ensure;
use keyrail_e2e::{Workload, eventually, kinds::CLASS, plugin, text, until, vault::policy};
use serde_json::json;

use crate::Scene;

impl Scene {
    /// Waits for a fault that does not stop the class.
    async fn until_it_warns(&self, reason: &str, fix: &str) {
        let ready = self.sandbox.until_class(&self.class, reason).await;
        assert_eq!(ready["status"], "True", "{ready}");
        assert!(text(&ready["message"]).contains(fix), "{ready}");
    }

    async fn until_all_is_well(&self) {
        self.sandbox.until_class(&self.class, "Serving").await;
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn pods_mount_while_vault_is_sealed_and_all_is_well_once_it_is_unsealed() {
    let scene = Scene::new(json!({"intermediateLifetime": "4m"})).await;
    let issuers = Workload::new(&scene.sandbox.cluster, "issuer");
    let class = &scene.class;
    let expiries = async || {
        let series = format!("keyrail_intermediate_expiry_timestamp_seconds{{class=\"{class}\"}}");
        issuers.metric(&series).await
    };
    until("each issuer's intermediate", async || {
        !expiries().await.contains(&0.0)
    })
    .await;

    scene.vault.seal().await;
    let before = expiries().await;
    scene
        .until_it_warns("VaultSealed", "vault operator unseal")
        .await;
    let (pod, _) = scene.mount().await;
    assert_eq!(scene.sandbox.mount_failures(&pod).await, [""; 0]);
    let failing = format!("keyrail_vault_failing{{class=\"{class}\",reason=\"VaultSealed\"}}");
    until("the metric", async || {
        issuers.metric(&failing).await == [1.0; 2]
    })
    .await;
    plugin::until_doctor_says("warning", &format!("secretclass/{class}"), "is sealed").await;

    scene.vault.unseal().await;
    scene.until_all_is_well().await;
    until("the metric to go", async || {
        issuers.metric(&failing).await == [0.0; 2]
    })
    .await;
    until("new intermediates", async || {
        expiries().await.iter().all(|it| !before.contains(it))
    })
    .await;
    scene.mount().await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn each_fault_is_named_with_its_fix_and_passes_when_it_is_mended() {
    let scene = Scene::new(json!({"intermediateLifetime": "1h"})).await;
    let issuers = Workload::new(&scene.sandbox.cluster, "issuer");
    let series = format!(
        "keyrail_intermediate_expiry_timestamp_seconds{{class=\"{}\"}}",
        scene.class
    );
    until("each issuer's intermediate", async || {
        !issuers.metric(&series).await.contains(&0.0)
    })
    .await;

    let usual = json!({"address": scene.vault.address, "role": "keyrail", "pkiMount": "pki", "serverCa": {"configMap": {"name": "vault-ca"}}});
    for (change, reason, fix) in [
        (
            json!({"address": "https://10.200.0.11:1"}),
            "VaultUnreachable",
            "check ca.vault.address",
        ),
        (
            json!({"serverCa": {"configMap": {"name": "kube-root-ca.crt"}}}),
            "VaultUnreachable",
            "is not from a CA in serverCa",
        ),
        (
            json!({"role": "nobody"}),
            "VaultForbidden",
            "bind that role",
        ),
        (
            json!({"pkiMount": "pik"}),
            "VaultRefused",
            "correct ca.vault.pkiMount",
        ),
    ] {
        scene.change(change).await;
        scene.until_it_warns(reason, fix).await;
        scene.change(usual.clone()).await;
        scene.until_all_is_well().await;
    }

    // A change of the lifetime makes the issuers ask for a signature now.
    scene
        .vault
        .allow(r#"path "other" { capabilities = ["read"] }"#)
        .await;
    scene.change(json!({"intermediateLifetime": "2h"})).await;
    scene
        .until_it_warns(
            "VaultForbidden",
            "give it `update` on pki/issuer/+/sign-intermediate",
        )
        .await;
    scene.mount().await;
    scene.vault.allow(policy()).await;
    scene.until_all_is_well().await;

    scene.vault.run("secrets tune -max-lease-ttl=1m pki").await;
    scene.change(json!({"intermediateLifetime": "3h"})).await;
    scene
        .until_it_warns(
            "VaultLifetimeCapped",
            "vault secrets tune -max-lease-ttl=10800s pki",
        )
        .await;

    let (vault, long_lived) = (&scene.vault, json!({"issuer": "default"}));
    vault.run("secrets tune -max-lease-ttl=87600h pki").await;
    vault
        .run(
            "write pki/root/rotate/internal common_name=brief issuer_name=brief key_type=ec ttl=2h",
        )
        .await;
    scene.change(json!({"issuer": "brief"})).await;
    scene
        .until_it_warns("VaultIssuerExpiring", "make its successor")
        .await;
    scene.change(long_lived).await;
    scene.until_all_is_well().await;

    // A lone server that has stepped down is a standby for ten seconds.
    eventually("the class to see a standby", async || {
        let _ = scene.vault.try_run("operator step-down").await;
        let class = scene.sandbox.cluster.all(CLASS).get(&scene.class).await;
        let ready = &class["status"]["conditions"][0];
        ensure!(ready["reason"] == "VaultStandby", "it says {ready}");
        Ok(())
    })
    .await;
    scene.until_all_is_well().await;
}
