//! The one write that a csi-node makes to a Pod.

use keyrail_e2e::{PodSpec, Sandbox, uid};
use keyrail_kube::{CallError, Seen, annotate};
use serde_json::{Value, json};

async fn set(sandbox: &Sandbox, seen: &Value, key: &str) -> Result<(), CallError> {
    let pod = Seen {
        name: "web",
        uid: uid(seen),
        has_annotations: seen["metadata"]["annotations"].is_object(),
    };
    let pods = kube::Api::namespaced(sandbox.cluster.client.clone(), &sandbox.namespace);
    annotate(&pods, pod, &[(key.to_owned(), "yes".to_owned())].into()).await
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn only_the_pod_that_was_seen_is_annotated_and_not_once_it_is_being_deleted() {
    let sandbox = Sandbox::new().await;
    let (pods, spec) = (
        sandbox.pods(),
        PodSpec::new("web").with("nodeSelector", json!({"no": "where"})),
    );
    let bare = sandbox.create(spec.clone()).await;
    set(&sandbox, &bare, "a.example/first").await.unwrap();
    set(&sandbox, &bare, "a.example/over-an-unseen-one")
        .await
        .unwrap_err();
    let annotated = pods
        .patch(
            "web",
            json!({"metadata": {"finalizers": ["a.example/stay"]}}),
        )
        .await;
    set(&sandbox, &annotated, "second").await.unwrap();

    pods.delete_now("web").await;
    set(&sandbox, &annotated, "while-deleting")
        .await
        .unwrap_err();
    let last = pods
        .patch("web", json!({"metadata": {"finalizers": null}}))
        .await;
    assert_eq!(
        last["metadata"]["annotations"],
        json!({"a.example/first": "yes", "second": "yes"})
    );

    pods.until_gone("web").await;
    set(&sandbox, &bare, "gone").await.unwrap();
    sandbox.create(spec).await;
    set(&sandbox, &bare, "on-the-successor").await.unwrap_err();
    assert_eq!(
        pods.get("web").await["metadata"]["annotations"],
        Value::Null
    );
}
