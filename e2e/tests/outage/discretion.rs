use std::fs;

use keyrail_e2e::{PodSpec, Sandbox, kinds::EVENT, unique};

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn no_key_token_or_password_is_in_any_log_or_event() {
    let (sandbox, password) = (Sandbox::new().await, unique("hunter2"));
    let secret = (
        "format.compatibility.tls-pkcs12.password",
        password.as_str(),
    );
    let misspelt = ("format.compatibility.tls-pkcs12.passwd", password.as_str());
    let good = sandbox
        .create(
            PodSpec::new("good")
                .claim("a", &[secret])
                .inline("b", &[secret, misspelt]),
        )
        .await;
    let bad = sandbox
        .create(PodSpec::new("bad").claim("tls", &[secret, ("scope", "none")]))
        .await;
    let stopped = sandbox
        .create(PodSpec::new("stopped").inline("tls", &[misspelt]))
        .await;
    sandbox.until_ready(&good).await;
    sandbox.event(&stopped, "FailedMount", &["passwd"]).await;
    sandbox.event(&bad, "FailedMount", &["none"]).await;

    let mut texts = vec![serde_json::to_string(&sandbox.cluster.all(EVENT).list().await).unwrap()];
    let pods = sandbox
        .cluster
        .within(keyrail_e2e::SYSTEM, keyrail_e2e::kinds::POD);
    for pod in pods.list().await {
        texts.push(pods.logs(keyrail_e2e::name(&pod)).await.unwrap_or_default());
    }
    texts.push(
        String::from_utf8_lossy(
            &fs::read(keyrail_e2e::state_file("logs/kubelet-node1.log")).unwrap(),
        )
        .into_owned(),
    );
    assert!(
        texts
            .iter()
            .any(|text| text.contains(&format!("pod={}/good", sandbox.namespace)))
    );
    // A PEM key, the same in base64, and the start of any JSON Web Token.
    for secret in [
        &password,
        "PRIVATE KEY",
        "LS0tLS1CRUdJTiBQUklWQVRF",
        "eyJhbGciOi",
    ] {
        assert!(
            !texts.iter().any(|text| text.contains(secret)),
            "{secret} was written down"
        );
    }
}
