//! Workloads that have no Pods to explain.

use keyrail_e2e::{
    PodSpec, Sandbox,
    kinds::{CRON_JOB, DAEMON_SET, DEPLOYMENT, JOB, NAMESPACE, QUOTA, STATEFUL_SET},
    plugin::{self, until_first_line_has},
    until,
};
use serde_json::json;

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn explain_says_what_refuses_the_pods_of_each_kind_of_workload() {
    let sandbox = Sandbox::new().await;
    let tenant = plugin::as_user_with(&sandbox, "admin").await;
    let quotas = sandbox.objects(QUOTA);
    quotas
        .create("none", json!({"spec": {"hard": {"pods": "0"}}}))
        .await;
    quotas
        .until("none", "to count", |quota| {
            quota["status"]["used"].is_object()
        })
        .await;

    let pod = |name: &str| PodSpec::new(name).inline("tls", &[]);
    let job =
        |pod: PodSpec| json!({"spec": {"template": pod.with("restartPolicy", "Never").manifest}});
    for (kind, name) in [
        (DEPLOYMENT, "web"),
        (STATEFUL_SET, "db"),
        (DAEMON_SET, "agent"),
    ] {
        sandbox
            .objects(kind)
            .create(name, pod(name).workload())
            .await;
    }
    sandbox.objects(JOB).create("once", job(pod("once"))).await;
    let quota = "new Pods are refused: exceeded quota: none";
    for subject in [
        "deployment.apps/web",
        "rs -l app=web",
        "sts db",
        "ds/agent",
        "job/once",
    ] {
        let output = until_first_line_has(&format!("{subject} {tenant}"), quota).await;
        assert!(output.contains("describe resourcequota"), "{output}");
    }
    let (_, all) = plugin::json(&format!("explain {tenant}")).await;
    let objects: Vec<_> = all["causes"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["objects"].as_array().unwrap().len())
        .collect();
    assert_eq!(objects, [4], "{all:#}");

    // A CronJob that has never run is judged by its template.
    let cron = |pod| json!({"spec": {"schedule": "0 0 31 2 *", "jobTemplate": job(pod)}});
    let misspelt = PodSpec::new("bad").inline("tls", &[("scope", "nodes")]);
    sandbox
        .objects(CRON_JOB)
        .create("good", cron(pod("good")))
        .await;
    sandbox
        .objects(CRON_JOB)
        .create("bad", cron(misspelt))
        .await;
    let output = until_first_line_has(&format!("cj good bad {tenant}"), "is not a scope").await;
    assert!(
        output.contains("edit cronjob/bad") && !output.contains("good"),
        "{output}"
    );
    let (status, output) = plugin::run(&format!("explain cronjob/good {tenant}")).await;
    assert!(
        status == 0 && output.ends_with("it waits for its schedule\n"),
        "{output}"
    );

    let restricted =
        json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    sandbox
        .cluster
        .all(NAMESPACE)
        .patch(&sandbox.namespace, restricted)
        .await;
    until("Pod Security to apply", async || {
        let refusal = sandbox
            .pods()
            .try_create("probe", pod("probe").manifest)
            .await;
        refusal.unwrap_err().to_string().contains("PodSecurity")
    })
    .await;
    sandbox
        .objects(DEPLOYMENT)
        .create("lax", pod("lax").workload())
        .await;
    let output =
        until_first_line_has(&format!("deploy lax {tenant}"), "violates PodSecurity").await;
    assert!(output.contains("edit deployment/lax"), "{output}");
}
