use keyrail_e2e::{
    Workload,
    gate::{GATE, gated_sandbox, needing},
    hostile::post_review,
    kinds::MUTATING_WEBHOOKS,
    text,
};
use keyrail_kube::CallError;
use serde_json::json;

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn only_a_caller_that_can_read_the_webhook_configuration_gets_an_answer() {
    let sandbox = gated_sandbox().await;
    let request = json!({
        "uid": "1", "kind": {"version": "v1", "kind": "Pod"}, "namespace": sandbox.namespace,
        "object": needing("probe", "absent").manifest,
    });
    let review = json!({"request": request}).to_string();
    let path = async || {
        let configuration = sandbox
            .cluster
            .all(MUTATING_WEBHOOKS)
            .get("keyrail-gate")
            .await;
        text(&configuration["webhooks"][0]["clientConfig"]["service"]["path"]).to_owned()
    };
    for gate in Workload::new(&sandbox.cluster, GATE).pods().await {
        for guess in [
            "/hold",
            "/workload",
            "/t/00000000000000000000000000000000/hold",
            "/hold/t",
        ] {
            let is_refused = async || {
                matches!(
                    post_review(&gate, guess, &review).await,
                    Err(CallError::Status { code: 403, .. })
                )
            };
            keyrail_e2e::until(&format!("{guess} to be refused"), is_refused).await;
        }
        assert!(
            post_review(&gate, &path().await, &review)
                .await
                .unwrap()
                .contains("absent does not exist")
        );
    }
}
