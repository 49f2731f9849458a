//! What the issuer's token is good for, with Vault set up as the manual says.

use jiff::{SignedDuration, Timestamp};
use keyrail_e2e::{text, until};
use keyrail_pki::{Certificate, KeyType, PrivateKey};
use serde_json::{Value, json};

use crate::Scene;

impl Scene {
    /// Has the issuers log in again, and returns a token that Vault was shown.
    async fn overhear_token(&self, lifetime: &str) -> String {
        self.vault.record_logins().await;
        self.change(json!({"intermediateLifetime": lifetime})).await;
        until("a login", async || !self.vault.recorded_logins().is_empty()).await;
        self.vault.recorded_logins().remove(0)
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_token_that_one_vault_is_shown_does_not_log_in_at_another() {
    let (one, other) = tokio::join!(Scene::new(json!({})), Scene::new(json!({})));
    let token = one.overhear_token("1d").await;
    one.vault.log_in(&token).await.unwrap();
    other.vault.log_in(&token).await.unwrap_err();

    // A role with the audience that names no server makes the issuer show no such token.
    for scene in [&one, &other] {
        scene.vault.accept_audience("vault.keyrail.dev").await;
    }
    one.change(json!({"intermediateLifetime": "2d"})).await;
    let ready = one.sandbox.until_class(&one.class, "VaultForbidden").await;
    assert!(
        text(&ready["message"]).contains(&one.vault.audience()),
        "{ready}"
    );
    for token in one.vault.recorded_logins() {
        other.vault.log_in(&token).await.unwrap_err();
    }
    one.mount().await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_stolen_token_gets_no_intermediate_of_over_a_week_and_none_that_can_have_its_own() {
    let scene = Scene::new(json!({"permittedDnsDomains": ["svc.cluster.local"]})).await;
    let (vault, jwt) = (&scene.vault, scene.overhear_token("1d").await);
    let token = vault.log_in(&jwt).await.unwrap();
    let key = PrivateKey::generate(KeyType::P256).unwrap();
    vault.write("csr", &key.signing_request().unwrap());
    let request =
        json!({"csr": key.signing_request().unwrap(), "common_name": "x", "max_path_length": "0"});
    let with = async |key: &str, value: Value| {
        let mut request = request.clone();
        request[key] = value;
        request
            .as_object_mut()
            .unwrap()
            .retain(|_, value| !value.is_null());
        vault.write("request", &request.to_string());
        vault
            .try_run_as(
                &token,
                "write pki/issuer/default/sign-intermediate @request",
            )
            .await
    };

    let signed = with("ttl", "8000h".into()).await.unwrap();
    let longest = Certificate::from_pem(text(&signed["data"]["certificate"]).as_bytes()).unwrap();
    assert!(longest.not_after() <= Timestamp::now() + SignedDuration::from_hours(168));
    let in_a_month = format!("{:.0}", Timestamp::now() + SignedDuration::from_hours(720));
    for refused in [
        with("not_after", in_a_month.into()).await,
        with("max_path_length", json!("-1")).await,
        with("use_csr_values", json!(true)).await,
        with("max_path_length", Value::Null).await,
    ] {
        assert!(
            refused
                .unwrap_err()
                .to_string()
                .contains("permission denied")
        );
    }
}
