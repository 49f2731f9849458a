//! Others edit the webhook configurations, as AKS's Admissions Enforcer does.

use std::time::Duration;

use anyhow::ensure;
use keyrail_e2e::{
    Cluster, SYSTEM, eventually,
    gate::{GATE, gated_sandbox, is_held, needing, rehearse},
    kinds::{CREATION_GATE, LEASE, MUTATING_WEBHOOKS, SECRET, VALIDATING_WEBHOOKS},
    plugin, until,
};
use serde_json::{Value, json};

use crate::{Undo, policy};

const CONFIGURATION: &str = "keyrail-gate";
const OPT_OUT: &str = "admissions.enforcer/disabled";

/// Appends its expressions to the `namespaceSelector` of every webhook that lacks them.
struct Enforcer {
    cluster: Cluster,
    expressions: Vec<Value>,
    honours_opt_out: bool,
}

impl Enforcer {
    fn of_aks(cluster: &Cluster) -> Self {
        let not_in = |key, value| json!({"key": key, "operator": "NotIn", "values": [value]});
        Self {
            cluster: cluster.clone(),
            expressions: vec![
                not_in("control-plane", "true"),
                not_in("kubernetes.azure.com/managedby", "aks"),
            ],
            honours_opt_out: false,
        }
    }

    /// Goes once through both configurations, and returns how many it had to change.
    async fn pass(&self) -> usize {
        let mut changed = 0;
        for kind in [MUTATING_WEBHOOKS, VALIDATING_WEBHOOKS] {
            let configurations = self.cluster.all(kind);
            let found = configurations.get(CONFIGURATION).await;
            if self.honours_opt_out && found["metadata"]["annotations"][OPT_OUT] == "true" {
                continue;
            }
            let mut webhooks = found["webhooks"].clone();
            for webhook in webhooks.as_array_mut().unwrap() {
                let listed = &mut webhook["namespaceSelector"]["matchExpressions"];
                let listed = listed.as_array_mut().unwrap();
                for expression in &self.expressions {
                    if !listed.contains(expression) {
                        listed.push(expression.clone());
                    }
                }
            }
            if webhooks != found["webhooks"] {
                let version = &found["metadata"]["resourceVersion"];
                let patch = json!({"metadata": {"resourceVersion": version}, "webhooks": webhooks});
                if let Err(error) = configurations.try_patch(CONFIGURATION, patch).await {
                    assert!(error.is_conflict(), "{error}");
                }
                changed += 1;
            }
        }
        changed
    }

    async fn during(&self, work: impl Future<Output = ()>) {
        let _rewrite = Undo::new(&[
            "annotate",
            "mutatingwebhookconfiguration,validatingwebhookconfiguration",
            CONFIGURATION,
            "keyrail.dev/own-expressions-",
        ]);
        self.pass().await;
        let enforce = async {
            let mut ticks = tokio::time::interval(Duration::from_millis(100));
            loop {
                ticks.tick().await;
                self.pass().await;
            }
        };
        tokio::select! {
            () = enforce => {}
            () = work => {}
        }
    }
}

/// Waits until nobody has written the webhooks for as long as the gate takes to look at them twice.
/// The renewals of its Lease are the clock.
async fn until_quiet(cluster: &Cluster) {
    let generations = async || {
        let mut generations = Vec::new();
        for kind in [MUTATING_WEBHOOKS, VALIDATING_WEBHOOKS] {
            let mut found = cluster.all(kind).get(CONFIGURATION).await;
            generations.push(found["metadata"]["generation"].take());
        }
        generations
    };
    let leases = cluster.within(SYSTEM, LEASE);
    eventually("the rewriting to end", async || {
        let before = generations().await;
        for _ in 0..2 {
            let last = leases.get(GATE).await;
            let is_renewed = |lease: &Value| lease["spec"] != last["spec"];
            leases.until(GATE, "to be renewed", is_renewed).await;
        }
        let after = generations().await;
        ensure!(before == after, "generations {before:?} became {after:?}");
        Ok(())
    })
    .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn both_configurations_opt_out_of_the_enforcer_of_aks() {
    let enforcer = Enforcer {
        honours_opt_out: true,
        ..Enforcer::of_aks(&Cluster::as_admin().await)
    };
    assert_eq!(enforcer.pass().await, 0);
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn an_enforcer_that_ignores_the_opt_out_is_not_fought_and_a_new_certificate_is_served() {
    let sandbox = gated_sandbox().await;
    let cluster = &sandbox.cluster;
    let holds = async || is_held(&rehearse(&sandbox, needing("probe", "absent")).await);
    let work = async {
        let secrets = cluster.within(SYSTEM, SECRET);
        secrets
            .patch("cluster-gate-tls", json!({"data": null}))
            .await;
        let is_served = |secret: &Value| {
            let identity = secret["data"]["identity.pem"].as_str();
            identity.is_some_and(|pem| !pem.is_empty())
        };
        secrets
            .until("cluster-gate-tls", "to have a certificate", is_served)
            .await;
        until("the gate to answer", holds).await;

        // An expression that a CreationGate no longer has must not pass for the platform's.
        let spec = json!({
            "kinds": [{"kind": "Pod"}], "action": "Hold",
            "require": [{"kind": "Secret", "name": "licence"}],
            "objectSelector": {"matchLabels": {"no": "pod"}},
        });
        let gate = policy(&sandbox, spec, "InForce").await;
        let widened = json!({"spec": {"objectSelector": null}});
        cluster.all(CREATION_GATE).patch(&gate, widened).await;
        let mutating = cluster.all(MUTATING_WEBHOOKS);
        let selects_all = |found: &Value| {
            let mut webhooks = found["webhooks"].as_array().unwrap().iter();
            let name = format!("{gate}.policy.gate.keyrail.dev");
            webhooks.any(|it| it["name"] == name && it["objectSelector"] == json!({}))
        };
        mutating
            .until(CONFIGURATION, "to select every Pod", selects_all)
            .await;

        // What the gate wrote itself is still put back.
        let mut webhooks = mutating.get(CONFIGURATION).await["webhooks"].take();
        webhooks[0]["rules"] = json!([]);
        mutating
            .patch(CONFIGURATION, json!({"webhooks": webhooks}))
            .await;
        let has_rules = |found: &Value| found["webhooks"][0]["rules"][0].is_object();
        mutating
            .until(CONFIGURATION, "to get its rules back", has_rules)
            .await;
        until_quiet(cluster).await;
    };
    Enforcer::of_aks(cluster).during(work).await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn doctor_finds_an_edit_that_switches_the_gate_off() {
    let sandbox = gated_sandbox().await;
    let enforcer = Enforcer {
        expressions: vec![json!({"key": "example.com/nowhere", "operator": "Exists"})],
        ..Enforcer::of_aks(&sandbox.cluster)
    };
    let finding = plugin::until_doctor_finds("selectors/cluster-gate", "example.com/nowhere");
    enforcer.during(finding).await;
    until("the fix that doctor gives to work", async || {
        is_held(&rehearse(&sandbox, needing("probe", "absent")).await)
    })
    .await;
}
