//! A Deployment's only Pod goes after its successor is ready.

use anyhow::ensure;
use jiff::{SignedDuration, Timestamp};
use keyrail_e2e::{
    Cluster, Installation, PodSpec, Sandbox, eventually,
    kinds::{DEPLOYMENT, DISRUPTION_BUDGET, Kind, POD, QUOTA},
    name,
    replicas::{
        is_serving, is_still_there, make_overdue, pods_of, until_evicted, until_serving, workload,
    },
};
use serde_json::json;

const REPLICA_SET: Kind = Kind("apps/v1", "ReplicaSet", "replicasets");

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_successor_is_ready_first_under_a_budget_and_while_the_manifest_is_applied_again() {
    let sandbox = Sandbox::new().await;
    let mut manifest = PodSpec::new("web").workload();
    (manifest["apiVersion"], manifest["kind"]) = ("apps/v1".into(), "Deployment".into());
    (
        manifest["metadata"]["name"],
        manifest["metadata"]["namespace"],
    ) = ("web".into(), json!(sandbox.namespace));
    manifest["spec"]["replicas"] = 1.into();
    manifest["spec"]["strategy"] = json!({"rollingUpdate": {"maxUnavailable": 0}});
    // As Argo CD and Flux do.
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, manifest.to_string()).unwrap();
    let apply = || Installation::apply(&format!("-f {}", file.path().display())).unwrap();
    apply();
    let budget = json!({"maxUnavailable": 0, "selector": {"matchLabels": {"app": "web"}}});
    sandbox
        .objects(DISRUPTION_BUDGET)
        .create("web", json!({"spec": budget}))
        .await;
    let old = until_serving(&sandbox, "web", 1).await.remove(0);
    let stored = async || {
        let mut all = sandbox.objects(REPLICA_SET).list().await;
        all.extend(sandbox.objects(DEPLOYMENT).list().await);
        Vec::from_iter(
            all.iter()
                .map(|it| [&it["metadata"]["generation"], &it["spec"]].map(Clone::clone)),
        )
    };
    let before = stored().await;
    make_overdue(&sandbox, &old).await;
    eventually("its successor", async || {
        apply();
        let pods = pods_of(&sandbox, "web").await;
        assert!(pods.iter().any(is_serving), "no Pod serves");
        ensure!(
            pods.len() == 1 && name(&pods[0]) != name(&old),
            "there are {}",
            pods.len()
        );
        Ok(())
    })
    .await;
    sandbox.event(&old, "Replacing", &["successor"]).await;
    assert_eq!(stored().await, before);
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_successor_that_a_quota_forbids_is_named_and_the_pod_goes_shortly_before_it_would_fail() {
    let sandbox = Sandbox::new().await;
    let quotas = sandbox.objects(QUOTA);
    quotas
        .create("one", json!({"spec": {"hard": {"pods": "1"}}}))
        .await;
    quotas
        .until("one", "to be counted", |it| {
            it["status"]["used"].is_object()
        })
        .await;
    workload(&sandbox, DEPLOYMENT, "web", 1, PodSpec::new("")).await;
    // It lets no Pod go while none has a controller.
    let budget = json!({"maxUnavailable": 1, "selector": {"matchLabels": {"app": "web"}}});
    sandbox
        .objects(DISRUPTION_BUDGET)
        .create("web", json!({"spec": budget}))
        .await;
    let old = until_serving(&sandbox, "web", 1).await.remove(0);
    let fails_in = async |time| {
        let holds = json!({"validUntil": Timestamp::now() + time}).to_string();
        let patch = json!({"metadata": {"annotations": {"keyrail.dev/holds": holds}}});
        sandbox.pods().patch(name(&old), patch).await;
    };
    fails_in(SignedDuration::from_hours(1)).await;
    make_overdue(&sandbox, &old).await;
    sandbox.event(&old, "Replacing", &[]).await;
    sandbox
        .event(
            &old,
            "RestartDelayed",
            &["successor has not become ready", "quota"],
        )
        .await;
    assert!(is_still_there(&sandbox, &old).await);
    let given_back = sandbox.pods().get(name(&old)).await;
    for field in ["labels", "ownerReferences"] {
        assert_eq!(given_back["metadata"][field], old["metadata"][field]);
    }
    fails_in(SignedDuration::from_secs(5)).await;
    until_evicted(&sandbox, &old).await;
    until_serving(&sandbox, "web", 1).await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_restarter_can_change_nothing_else_of_a_pod() {
    let sandbox = Sandbox::new().await;
    let (cluster, mut timed) = (&sandbox.cluster, PodSpec::new(""));
    timed.manifest["metadata"]["annotations"] =
        json!({"restarter.stackable.tech/expires-at.a": "2999-01-01T00:00:00Z"});
    let token = cluster.token("restarter", json!({})).await;
    let restarter = Cluster::with(cluster.kubeconfig(&cluster.address(), Some(&token))).await;
    let set = |path: &str, value| json!({"op": "add", "path": path, "value": value});
    let release = [
        set("/metadata/ownerReferences/0/controller", json!(false)),
        json!({"op": "remove", "path": "/metadata/labels/pod-template-hash"}),
    ];
    let patch = async |pod: &str, more: &[_]| {
        let pods = restarter.within(&sandbox.namespace, POD);
        pods.try_json_patch(pod, json!([&release, more].concat()))
            .await
    };
    let mut names = Vec::new();
    for (app, pod) in [("plain", PodSpec::new("")), ("timed", timed)] {
        workload(&sandbox, DEPLOYMENT, app, 1, pod.scheduled_on("nowhere")).await;
        let first = async || {
            pods_of(&sandbox, app)
                .await
                .pop()
                .ok_or(anyhow::anyhow!("none"))
        };
        names.push(name(&eventually("a Pod", first).await).to_owned());
    }
    for (pod, more) in [
        (&names[0], vec![]),
        (
            &names[1],
            vec![set("/spec/containers/0/image", json!("other"))],
        ),
        (&names[1], vec![set("/metadata/labels/app", json!("other"))]),
        (&names[1], vec![set("/metadata/annotations/a", json!("b"))]),
        (
            &names[1],
            vec![set("/metadata/ownerReferences/0/uid", json!("other"))],
        ),
    ] {
        let refusal = patch(pod, &more).await.unwrap_err().to_string();
        assert!(refusal.contains("the restarter may"), "{more:?}: {refusal}");
    }
    let mark = set("/metadata/labels/keyrail.dev~1released-from", json!("a"));
    patch(&names[1], &[mark]).await.unwrap();
    let to_another = json!([set("/metadata/labels/pod-template-hash", json!("other"))]);
    let pods = restarter.within(&sandbox.namespace, POD);
    let refusal = pods
        .try_json_patch(&names[1], to_another)
        .await
        .unwrap_err();
    assert!(
        refusal.to_string().contains("the restarter may"),
        "{refusal}"
    );
}
