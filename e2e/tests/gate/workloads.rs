//! What `kubectl describe` shows of a workload whose Pods are held or refused.

use anyhow::ensure;
use keyrail_e2e::{
    Sandbox, eventually,
    gate::{gated_sandbox, held_pods, idle, needing},
    kinds::{CRON_JOB, DAEMON_SET, DEPLOYMENT, JOB, Kind, STATEFUL_SET},
    kubectl, until,
};
use serde_json::{Value, json};

use crate::{policy, workload};

/// Creates a workload of each kind with Pods like `pod`, and returns what to describe.
async fn each_kind(sandbox: &Sandbox, pod: impl Fn(&str) -> keyrail_e2e::PodSpec) -> Vec<String> {
    let mut set = workload(pod("set"), 2);
    set["spec"]["podManagementPolicy"] = "Parallel".into();
    let mut daemons = workload(pod("daemons"), 0);
    daemons["spec"].as_object_mut().unwrap().remove("replicas");
    // The Pods of an indexed Job differ even in their `generateName`.
    let job = json!({"spec": {
        "completionMode": "Indexed", "completions": 2, "parallelism": 2,
        "template": {"spec": pod("job").with("restartPolicy", "Never").manifest["spec"]},
    }});
    let cron = json!({"spec": {"schedule": "@yearly", "suspend": true, "jobTemplate": job}});
    let all: [(Kind, Value); 5] = [
        (DEPLOYMENT, workload(pod("web"), 2)),
        (STATEFUL_SET, set),
        (DAEMON_SET, daemons),
        (JOB, job),
        (CRON_JOB, cron),
    ];
    let mut names = Vec::new();
    for (kind, object) in all {
        sandbox.objects(kind).create(kind.2, object).await;
        names.push(format!("{0}/{0}", kind.2));
    }
    for run in ["first", "second"] {
        let namespace = &sandbox.namespace;
        kubectl(&format!(
            "-n {namespace} create job {run} --from cronjob/cronjobs"
        ))
        .unwrap();
    }
    names
}

async fn until_each_says_once(sandbox: &Sandbox, workloads: &[String], words: &str) {
    let cause = format!("{words}: Secret {}/login does not exist", sandbox.namespace);
    for workload in workloads {
        eventually(&format!("{workload} to say {cause:?} once"), async || {
            let said = kubectl(&format!("-n {} describe {workload}", sandbox.namespace))?;
            let ours = said.lines().filter(|line| line.contains("NeedsMissing"));
            let ours: Vec<_> = ours.collect();
            ensure!(matches!(ours[..], [one] if one.contains(&cause)), "{said}");
            Ok(())
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn each_kind_of_workload_says_once_why_its_pods_are_held() {
    let sandbox = gated_sandbox().await;
    let workloads = each_kind(&sandbox, |name| needing(name, "login")).await;
    // Two of each workload and of each of the CronJob's Jobs, but the DaemonSet has one node.
    until("all Pods to be held", async || {
        held_pods(&sandbox).await.len() == 11
    })
    .await;
    until_each_says_once(&sandbox, &workloads, "Its Pods are held").await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn each_kind_of_workload_says_once_why_its_pods_are_refused() {
    let sandbox = Sandbox::new().await;
    let require = json!([{"kind": "Secret", "name": "login"}]);
    let spec = json!({"kinds": [{"kind": "Pod"}], "require": require, "action": "Deny"});
    policy(&sandbox, spec, "InForce").await;
    let workloads = each_kind(&sandbox, |name| idle(name)).await;
    until_each_says_once(&sandbox, &workloads, "Its Pods are denied").await;
}
