//! A SecretSync gives nobody more than a Pod would, even if store-sync is taken over.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use keyrail_e2e::{
    Cluster, SYSTEM, Sandbox, eventually,
    kinds::{Kind, ROLE_BINDING, SECRET, SECRET_SYNC, SERVICE_ACCOUNT},
    syncs::{allow, only, secret_sync, until_sync},
    text,
};
use serde_json::{Value, json};

use crate::{scene::CLASS, syncs::serve};

const ROLE: Kind = Kind("rbac.authorization.k8s.io/v1", "Role", "roles");

async fn with_token(cluster: &Cluster, token: &str) -> Cluster {
    Cluster::with(cluster.kubeconfig(&cluster.address(), Some(token))).await
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_provider_gets_one_short_token_of_the_syncs_own_namespace() {
    let sandbox = Sandbox::new().await;
    let store = serve(&sandbox).await;
    let posing = json!({"csi.storage.k8s.io/pod.namespace": SYSTEM, "csi.storage.k8s.io/serviceAccount.name": "issuer"});
    let classes = sandbox.objects(CLASS);
    classes
        .patch("app", json!({"spec": {"parameters": posing}}))
        .await;
    sandbox
        .objects(SECRET_SYNC)
        .create("db", secret_sync("app", only("password")))
        .await;
    until_sync(&sandbox, "db", "Written").await;

    let attributes = store.requests().pop().unwrap()["attributes"].take();
    let attribute = |name| text(&attributes[format!("csi.storage.k8s.io/{name}")]);
    assert_eq!(
        ["pod.namespace", "serviceAccount.name"].map(attribute),
        [&sandbox.namespace, "default"]
    );
    let tokens: Value = serde_json::from_str(attribute("serviceAccount.tokens")).unwrap();
    let token = text(&tokens["vault"]["token"]);
    let claims = BASE64_URL_SAFE_NO_PAD
        .decode(token.split('.').nth(1).unwrap())
        .unwrap();
    let claims: Value = serde_json::from_slice(&claims).unwrap();
    assert_eq!(
        claims["sub"],
        format!("system:serviceaccount:{}:default", sandbox.namespace)
    );
    assert_eq!(
        (&claims["aud"], claims["exp"].as_i64()),
        (&json!(["vault"]), claims["iat"].as_i64().map(|it| it + 600))
    );

    classes
        .patch("app", json!({"spec": {"tokenAudiences": ["corp"]}}))
        .await;
    let said = until_sync(&sandbox, "db", "TokenRefused").await;
    assert!(said.contains("the audience corp is not listed"), "{said}");
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn store_sync_gets_no_other_token() {
    let (sandbox, other) = tokio::join!(Sandbox::new(), Sandbox::new());
    allow(&sandbox).await;
    let cluster = &sandbox.cluster;
    let taken_over = with_token(cluster, &cluster.token("store-sync", json!({})).await).await;
    let ask = async |namespace: &str, audiences: Value, seconds: u32| {
        let body = json!({"spec": {"audiences": audiences, "expirationSeconds": seconds}});
        taken_over
            .within(namespace, SERVICE_ACCOUNT)
            .try_post_to("default", "token", body)
            .await
    };
    let own = sandbox.namespace.as_str();
    eventually("the consent to apply", async || {
        Ok(ask(own, json!(["vault"]), 600).await?)
    })
    .await;
    for (namespace, audiences, seconds, words) in [
        (own, json!(["vault"]), 601, "ten minutes"),
        (own, json!(["vault", "openbao"]), 600, "one audience"),
        (own, json!([]), 600, "keyrail-secret-sync-tokens"),
        (
            own,
            json!(["https://kubernetes.default.svc"]),
            600,
            "could accept",
        ),
        (own, json!(["keyrail"]), 600, "could accept"),
        (
            other.namespace.as_str(),
            json!(["vault"]),
            600,
            "cannot create resource",
        ),
        (SYSTEM, json!(["vault"]), 600, "cannot create resource"),
    ] {
        let said = ask(namespace, audiences, seconds)
            .await
            .unwrap_err()
            .to_string();
        assert!(said.contains(words), "{said}");
    }
    let annotations = json!({"kubernetes.io/service-account.name": "default"});
    let lasting = json!({"metadata": {"annotations": annotations}, "type": "kubernetes.io/service-account-token"});
    let said = taken_over
        .within(own, SECRET)
        .try_create("token", lasting)
        .await
        .unwrap_err()
        .to_string();
    assert!(said.contains("writes no Secret of the type"), "{said}");
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn only_those_who_may_create_pods_may_write_a_sync() {
    let sandbox = Sandbox::new().await;
    let rule = |group, resource| json!({"apiGroups": [group], "resources": [resource], "verbs": ["create"]});
    let syncs = rule("secret-sync.x-k8s.io", "secretsyncs");
    sandbox
        .objects(ROLE)
        .create("author", json!({"rules": [syncs]}))
        .await;
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "author"});
    let binding =
        json!({"roleRef": role, "subjects": [{"kind": "ServiceAccount", "name": "default"}]});
    sandbox
        .objects(ROLE_BINDING)
        .create("author", binding)
        .await;
    let token = sandbox
        .objects(SERVICE_ACCOUNT)
        .post_to("default", "token", json!({"spec": {}}))
        .await;
    let author = with_token(&sandbox.cluster, text(&token["status"]["token"])).await;
    let author = author.within(&sandbox.namespace, SECRET_SYNC);
    let write = async || {
        author
            .try_create("db", secret_sync("app", only("password")))
            .await
    };
    eventually("the policy's refusal", async || {
        let said = write().await.unwrap_err().to_string();
        anyhow::ensure!(said.contains("only those who may create Pods"), said);
        Ok(())
    })
    .await;
    sandbox
        .objects(ROLE)
        .patch("author", json!({"rules": [syncs, rule("", "pods")]}))
        .await;
    eventually("the right to apply", async || Ok(write().await?)).await;
}
