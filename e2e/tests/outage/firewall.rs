//! A firewall between the control plane and the Pods, as in a private GKE cluster.

use std::{fs, process::Command};

use anyhow::ensure;
use keyrail_e2e::{
    Sandbox, Workload, eventually,
    gate::{GATE, gated_sandbox, is_held, needing, rehearse},
    kinds::{CREATION_GATE, OLD_CLASS},
    output, plugin, state_file, text, unique, until,
};
use serde_json::{Value, json};

/// Drops what the dev cluster's control plane sends to Pods, until this is dropped.
struct Firewall(String);

impl Firewall {
    /// `ports` is a list for `--dports`. Ports from 32768 stay open: there the API server answers
    /// the Pods' own calls.
    fn close(ports: &str) -> Self {
        let rule = format!("OUTPUT -d 10.244.0.0/16 -p tcp -m multiport --dports {ports} -j DROP");
        iptables("--insert", &rule).unwrap();
        Self(rule)
    }

    fn of_gke() -> Self {
        Self::close("1:442,444:10249,10251:32767")
    }
}

impl Drop for Firewall {
    fn drop(&mut self) {
        if let Err(error) = iptables("--delete", &self.0) {
            eprintln!("{error}");
        }
    }
}

/// Runs in the API server's network namespace, which is the dev cluster's own.
fn iptables(verb: &str, rule: &str) -> anyhow::Result<String> {
    let pid = fs::read_to_string(state_file("pids/kube-apiserver.pid"))?;
    output(
        Command::new("nsenter")
            .args(["--net", "--target", pid.trim(), "iptables", verb])
            .args(rule.split(' ')),
    )
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn both_webhooks_work_where_only_443_and_10250_are_open() {
    let sandbox = gated_sandbox().await;
    let _firewall = Firewall::of_gke();
    until("a Pod to be held", async || {
        is_held(&rehearse(&sandbox, needing("probe", "absent")).await)
    })
    .await;
    let class = json!({"spec": sandbox.auto_tls(false)});
    sandbox
        .create_cluster_wide(OLD_CLASS, &unique("class"), class)
        .await;
}

/// Waits for this reason of `Ready`, and returns its message.
async fn ready_message(sandbox: &Sandbox, gate: &str, reason: &str) -> String {
    let has_reason = |gate: &Value| gate["status"]["conditions"][0]["reason"] == reason;
    let gates = sandbox.cluster.all(CREATION_GATE);
    let gate = gates.until(gate, reason, has_reason).await;
    text(&gate["status"]["conditions"][0]["message"]).to_owned()
}

async fn until_doctor_says(state: &str) -> Value {
    eventually(&format!("doctor to say {state}"), async || {
        let (_, diagnosis) = plugin::json("doctor --request-timeout 5s").await;
        let mut checks = diagnosis["checks"].as_array().into_iter().flatten();
        let check = checks.find(|it| it["subject"] == "reach/cluster-gate");
        let check = check.cloned().unwrap_or_default();
        ensure!(check["state"] == state, "it says {check}");
        Ok(check)
    })
    .await
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_gate_that_the_api_server_cannot_reach_says_so_until_the_port_is_open() {
    let (sandbox, gate) = (Sandbox::new().await, unique("gate"));
    let servers = Workload::new(&sandbox.cluster, GATE);
    let alarm = async || -> f64 {
        let values = servers.metric("keyrail_gate_unreachable").await;
        values.iter().sum()
    };
    let firewall = Firewall::close("8443,10250");
    let spec = json!({
        "kinds": [{"kind": "Pod"}], "namespaces": [sandbox.namespace], "action": "Deny",
        "require": [{"kind": "Secret", "name": "licence"}],
    });
    let (status, check) = tokio::join!(
        async {
            sandbox
                .create_cluster_wide(CREATION_GATE, &gate, json!({"spec": spec}))
                .await;
            ready_message(&sandbox, &gate, "Unreachable").await
        },
        until_doctor_says("stuck")
    );
    for said in [&status, text(&check["detail"])] {
        for words in ["get no answer", "TCP 10250", "host-network"] {
            assert!(said.contains(words), "{words} is not in: {said}");
        }
        assert!(!said.contains("/t/"), "a token may be in: {said}");
    }
    assert_eq!(alarm().await, 1.0);

    drop(firewall);
    tokio::join!(
        ready_message(&sandbox, &gate, "InForce"),
        until_doctor_says("ok")
    );
    assert_eq!(alarm().await, 0.0);
}
