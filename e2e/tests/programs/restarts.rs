//! The restarter, with Kubernetes' own controllers and no commons-operator.

use std::{collections::HashMap, time::Duration};

use anyhow::ensure;
use jiff::Timestamp;
use keyrail_e2e::{
    PodSpec, Sandbox, Volume, eventually_within,
    kinds::{DEPLOYMENT, DISRUPTION_BUDGET, JOB, NAMESPACE, SECRET, STATEFUL_SET},
    kubectl, name,
    replicas::{
        is_serving, is_still_there, make_overdue, pods_of, template, until_evicted, until_serving,
        workload,
    },
    restart_time, uid,
};
use serde_json::json;

/// Returns once the restarter has seen all that was done so far, and has had a round to act on it.
async fn until_restarter_has_looked(sandbox: &Sandbox) {
    let app = keyrail_e2e::unique("canary");
    workload(sandbox, DEPLOYMENT, &app, 1, PodSpec::new("")).await;
    for _ in 0..2 {
        let canary = until_serving(sandbox, &app, 1).await.remove(0);
        make_overdue(sandbox, &canary).await;
        until_evicted(sandbox, &canary).await;
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn two_of_three_pods_serve_through_three_lifetimes_and_none_outlives_its_certificate() {
    let sandbox = Sandbox::new().await;
    let class = sandbox.quick_class(json!({})).await;
    let options = [
        ("class", &*class),
        ("keyrail.dev/renewal", "restart"),
        // Three Pods take their turns within one lifetime, and on busy cores a turn takes 25 s.
        ("backend.autotls.cert.lifetime", "130s"),
        ("backend.autotls.cert.restart-buffer", "90s"),
        ("backend.autotls.cert.jitter-factor", "0"),
    ];
    let observe = async |kind, app| {
        let created = workload(
            &sandbox,
            kind,
            app,
            3,
            PodSpec::new("").inline("tls", &options),
        )
        .await;
        until_serving(&sandbox, app, 3).await;
        // As the program would have it, which reads its certificate only once.
        let mut expiries = HashMap::new();
        eventually_within(Duration::from_secs(400), "three lifetimes", async || {
            let (now, pods) = (Timestamp::now(), pods_of(&sandbox, app).await);
            let serving: Vec<_> = pods.iter().filter(|pod| is_serving(pod)).collect();
            assert!(serving.len() >= 2, "{app} has {} ready Pods", serving.len());
            for pod in serving {
                let expiry = *expiries
                    .entry(uid(pod).to_owned())
                    .or_insert_with(|| Volume::of(pod, "tls").leaf().not_after());
                assert!(
                    now < expiry,
                    "Pod {} holds an expired certificate",
                    name(pod)
                );
            }
            ensure!(
                expiries.len() >= 12,
                "{app} has had {} Pods",
                expiries.len()
            );
            Ok(())
        })
        .await;
        assert_eq!(
            sandbox.objects(kind).get(app).await["spec"]["template"],
            created["spec"]["template"]
        );
    };
    tokio::join!(observe(DEPLOYMENT, "web"), observe(STATEFUL_SET, "db"));
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_blocking_budget_is_named_and_holds_up_only_its_own_pod() {
    let sandbox = Sandbox::new().await;
    workload(&sandbox, STATEFUL_SET, "db", 2, PodSpec::new("")).await;
    let pods = until_serving(&sandbox, "db", 2).await;
    let budget = json!({"minAvailable": 1, "selector": {"matchLabels": {"statefulset.kubernetes.io/pod-name": "db-0"}}});
    let budgets = sandbox.objects(DISRUPTION_BUDGET);
    budgets.create("primary", json!({"spec": budget})).await;
    budgets
        .until("primary", "to be counted", |it| {
            it["status"]["currentHealthy"] == 1
        })
        .await;
    for pod in &pods {
        make_overdue(&sandbox, pod).await;
    }
    sandbox
        .event(&pods[0], "RestartBlocked", &["disruption budget primary"])
        .await;
    sandbox
        .event(&pods[1], "Restarting", &["need a restart"])
        .await;
    assert!(is_still_there(&sandbox, &pods[0]).await);
    budgets.delete("primary").await;
    until_evicted(&sandbox, &pods[0]).await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_pod_stays_while_its_successor_would_get_no_volume() {
    let sandbox = Sandbox::new().await;
    let class = sandbox.copying_class(json!({"key": "value"})).await;
    workload(
        &sandbox,
        DEPLOYMENT,
        "web",
        2,
        PodSpec::new("").inline("copy", &[("class", &class)]),
    )
    .await;
    let pods = until_serving(&sandbox, "web", 2).await;
    sandbox.objects(SECRET).delete(&class).await;
    sandbox.event(&pods[0], "RenewalFailed", &[]).await;
    // Its node says what it knows only of a Pod that has a restart time.
    let later = json!({"restarter.stackable.tech/expires-at.later": "2999-01-01T00:00:00Z"});
    let first = name(&pods[0]);
    sandbox
        .pods()
        .patch(first, json!({"metadata": {"annotations": later}}))
        .await;
    let is_told =
        |it: &serde_json::Value| it["metadata"]["annotations"]["keyrail.dev/holds"].is_string();
    sandbox
        .pods()
        .until(first, "to have an obstacle", is_told)
        .await;
    make_overdue(&sandbox, &pods[0]).await;
    sandbox
        .event(
            &pods[0],
            "RestartDelayed",
            &["would not get its volumes", "WaitingForSecret"],
        )
        .await;
    assert!(is_still_there(&sandbox, &pods[0]).await);
    sandbox.put_source(&class, json!({"key": "value"})).await;
    until_evicted(&sandbox, &pods[0]).await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_past_time_in_a_template_is_named_and_restarts_nothing() {
    let sandbox = Sandbox::new().await;
    let mut pod = PodSpec::new("");
    pod.manifest["metadata"]["annotations"] =
        json!({"restarter.stackable.tech/expires-at.a": "2020-01-01T00:00:00Z"});
    workload(&sandbox, DEPLOYMENT, "web", 1, pod).await;
    let pod = until_serving(&sandbox, "web", 1).await.remove(0);
    sandbox
        .event(&pod, "RestartIgnored", &["Pod template"])
        .await;
    until_restarter_has_looked(&sandbox).await;
    assert!(is_still_there(&sandbox, &pod).await);
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn pods_that_opt_out_or_that_nothing_would_replace_stay() {
    let (sandbox, exempt) = (Sandbox::new().await, Sandbox::new().await);
    let opt_out = json!({"keyrail.dev/restart": "false"});
    exempt
        .cluster
        .all(NAMESPACE)
        .patch(&exempt.namespace, json!({"metadata": {"labels": opt_out}}))
        .await;
    workload(&exempt, DEPLOYMENT, "web", 1, PodSpec::new("")).await;
    let mut pod = PodSpec::new("");
    pod.manifest["metadata"]["annotations"] = opt_out;
    workload(&sandbox, DEPLOYMENT, "web", 1, pod).await;
    let job = template("job", PodSpec::new("").with("restartPolicy", "OnFailure"));
    sandbox
        .objects(JOB)
        .create("job", json!({"spec": {"template": job}}))
        .await;
    sandbox
        .pods()
        .create("bare", template("bare", PodSpec::new("")))
        .await;

    let mut pods = Vec::new();
    for (sandbox, app) in [
        (&exempt, "web"),
        (&sandbox, "web"),
        (&sandbox, "job"),
        (&sandbox, "bare"),
    ] {
        let pod = until_serving(sandbox, app, 1).await.remove(0);
        make_overdue(sandbox, &pod).await;
        pods.push((sandbox, pod));
    }
    until_restarter_has_looked(&sandbox).await;
    for (sandbox, pod) in &pods {
        assert!(is_still_there(sandbox, pod).await, "{}", name(pod));
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_sub_path_mount_is_warned_of_and_restarted_or_else_reported() {
    let sandbox = Sandbox::new().await;
    let class = sandbox.quick_class(json!({})).await;
    let mut pod = PodSpec::new("bare").inline(
        "tls",
        &[("class", &class), ("backend.autotls.cert.lifetime", "30s")],
    );
    pod.manifest["spec"]["containers"][0]["volumeMounts"][0]["subPath"] = "tls.key".into();
    workload(&sandbox, DEPLOYMENT, "web", 1, pod.clone()).await;
    let bare = sandbox.create(pod).await;
    let first = until_serving(&sandbox, "web", 1).await.remove(0);
    let expiry = Volume::of(&first, "tls").leaf().not_after();
    sandbox
        .event(
            &first,
            "SubPathMount",
            &["container main", "mount the whole volume"],
        )
        .await;
    let timed = sandbox
        .pods()
        .until(name(&first), "to have a restart time", |it| {
            restart_time(it).is_some()
        })
        .await;
    assert!(restart_time(&timed).unwrap() < expiry);
    sandbox.event(&first, "Restarting", &[]).await;
    sandbox
        .event(&bare, "SubPathMount", &["restart the Pod"])
        .await;
    let tenant = keyrail_e2e::plugin::as_user_with(&sandbox, "view").await;
    keyrail_e2e::plugin::until_first_line_has(&format!("{} {tenant}", name(&bare)), "").await;
}

#[test]
#[ignore = "needs `cargo xtask test`"]
fn the_restarter_may_evict_and_may_neither_read_a_secret_nor_edit_a_workload() {
    let may = |what: &&str| {
        kubectl(&format!(
            "auth can-i {what} -A --as system:serviceaccount:keyrail-system:restarter"
        ))
        .is_ok()
    };
    let asked = [
        "create pods --subresource eviction",
        "get secrets",
        "list secrets",
        "patch deployments",
        "patch replicasets",
        "delete pods",
    ];
    assert_eq!(
        asked.into_iter().filter(may).collect::<Vec<_>>(),
        [asked[0]]
    );
}
