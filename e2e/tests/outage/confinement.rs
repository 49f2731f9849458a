//! The component `confined-issuer`.

use keyrail_e2e::{
    Installation, PodSpec, SYSTEM, Sandbox, Volume, audit,
    kinds::{CLUSTER_ROLE, ROLE_BINDING, TRUST_STORE},
    kubectl,
    manifests::{objects, overlay, render},
    name, text,
};
use serde_json::{Value, json};

const NAMESPACES: &str = "KEYRAIL_SECRET_NAMESPACES";
const ROLE: &str = "keyrail-issuer";
const SECRETS_ROLE: &str = "keyrail-issuer-secrets";

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_confined_issuer_serves_the_listed_namespaces_and_says_why_not_the_others() {
    let (listed, other) = tokio::join!(Sandbox::new(), Sandbox::new());
    // The class's status and the TrustStores are the work of the Lease holder.
    let mut installation = Installation::borrow().await;
    installation.keep(CLUSTER_ROLE, ROLE).await;
    installation
        .keep_namespaced(ROLE_BINDING, SECRETS_ROLE)
        .await;
    let (cluster, issuers) = (&listed.cluster, installation.workload("issuer"));
    let rendered = objects(&render(overlay("base", &["confined-issuer"])));
    let object = |kind: &str, wanted: &str| {
        let found = rendered
            .iter()
            .find(|it| it["kind"] == kind && name(it) == wanted);
        found.unwrap().clone()
    };
    listed
        .create_cluster_wide(
            CLUSTER_ROLE,
            SECRETS_ROLE,
            object("ClusterRole", SECRETS_ROLE),
        )
        .await;
    for namespace in [SYSTEM, &listed.namespace] {
        let mut binding = object("RoleBinding", SECRETS_ROLE);
        binding["metadata"]["namespace"] = namespace.into();
        binding["subjects"][0]["namespace"] = SYSTEM.into();
        cluster
            .within(namespace, ROLE_BINDING)
            .create(SECRETS_ROLE, binding)
            .await;
    }
    issuers
        .set_variable(NAMESPACES, Some(&listed.namespace))
        .await;
    issuers.until_settled().await;
    let (roles, mark) = (cluster.all(CLUSTER_ROLE), audit::Mark::now());
    roles
        .patch(ROLE, json!({"rules": object("ClusterRole", ROLE)["rules"]}))
        .await;
    let may_read = format!(
        "auth can-i get secrets -n {} --as system:serviceaccount:{SYSTEM}:issuer",
        other.namespace
    );
    keyrail_e2e::until("the right to go", async || kubectl(&may_read).is_err()).await;

    let (signing, copying) = (
        listed.quick_class(json!({})).await,
        listed.copying_class(json!({"password": "listed"})).await,
    );
    let pod = PodSpec::new("web")
        .inline("tls", &[("class", &signing)])
        .inline("copy", &[("class", &copying)]);
    let served = listed.until_ready(&listed.create(pod.clone()).await).await;
    assert_eq!(Volume::of(&served, "copy").read("password"), "listed");

    // A certificate and a ConfigMap need no Secret of the Pod's namespace.
    other
        .put_source(&copying, json!({"password": "other"}))
        .await;
    let certified = other
        .create(PodSpec::new("certified").inline("tls", &[("class", &signing)]))
        .await;
    other.until_ready(&certified).await;
    other
        .event(
            &other.create(pod).await,
            "SecretsOutOfReach",
            &["--secret-namespaces"],
        )
        .await;
    for (kind, reason) in [("ConfigMap", "Written"), ("Secret", "SecretsOutOfReach")] {
        let (stores, store) = (other.objects(TRUST_STORE), kind.to_lowercase());
        stores
            .create(
                &store,
                json!({"spec": {"secretClassName": signing, "targetKind": kind}}),
            )
            .await;
        let has_reason = |it: &Value| it["status"]["conditions"][0]["reason"] == reason;
        stores.until(&store, reason, has_reason).await;
    }
    other
        .until_class(&other.quick_class(json!({})).await, "SecretsOutOfReach")
        .await;

    let is_refused = |call: &Value| call["responseStatus"]["code"] == 403;
    let calls = mark.calls_by("issuer");
    let refused = Vec::from_iter(
        calls
            .iter()
            .filter(|it| is_refused(it))
            .map(|it| text(&it["requestURI"])),
    );
    assert_eq!(refused, [""; 0]);
}
