//! Promise 7, with real programs and no option. It runs alone, since its lifetimes leave seconds for
//! each restart.

use std::time::Duration;

use keyrail_e2e::{
    Installation, PodSpec, Sandbox,
    kinds::DEPLOYMENT,
    name,
    replicas::{is_still_there, make_overdue, until_evicted, until_serving, workload},
    unattended::{PORT, Server, Trial},
};
use serde_json::{Value, json};

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn openssls_server_is_replaced_in_time_and_programs_that_read_are_left_alone() {
    let installation = Installation::borrow().await;
    let trial = Trial::new(Duration::from_secs(90)).await;
    let serve = format!(
        "exec openssl s_server -quiet -www -accept {PORT} -cert /tls/tls.crt -key /tls/tls.key \
         -CAfile /tls/ca.crt -Verify 1 -verify_return_error"
    );
    let server = Server::new(PodSpec::new("openssl").running(&serve));

    let script = "load() { cat /tls/tls.key /tls/ca.crt >/dev/null; }; trap load HUP; load; \
                  while :; do sleep 1000 & wait || :; done";
    let reloading = PodSpec::new("").running(script);
    let reloading = trial.with_volume(reloading, &[("keyrail.dev/reload-signal", "SIGHUP")]);
    let reading =
        PodSpec::new("").running("while sleep 1; do cat /tls/tls.key /tls/ca.crt >/dev/null; done");
    let mut pods = Vec::new();
    for (app, pod) in [
        ("reloading", reloading),
        ("reading", trial.with_volume(reading, &[])),
    ] {
        workload(&trial.sandbox, DEPLOYMENT, app, 1, pod).await;
        pods.extend(until_serving(&trial.sandbox, app, 1).await);
    }

    trial
        .run(&[server], installation.workload("csi-node").replace())
        .await;
    for pod in &pods {
        assert!(
            is_still_there(&trial.sandbox, pod).await,
            "{} was restarted",
            name(pod)
        );
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_pod_stays_beyond_its_restart_time_while_no_issuer_is_ready() {
    let (installation, sandbox) = (Installation::borrow().await, Sandbox::new().await);
    let pod = PodSpec::new("").inline("tls", &[("keyrail.dev/renewal", "restart")]);
    workload(&sandbox, DEPLOYMENT, "web", 2, pod).await;
    let pod = until_serving(&sandbox, "web", 2).await.remove(0);
    let is_timed = |it: &Value| it["metadata"]["annotations"]["keyrail.dev/holds"] != json!(null);
    sandbox
        .pods()
        .until(name(&pod), "to have a restart time", is_timed)
        .await;
    let issuer = installation.workload("issuer");
    issuer.scale(0).await;
    make_overdue(&sandbox, &pod).await;
    sandbox.event(&pod, "RestartDelayed", &["no issuer"]).await;
    assert!(is_still_there(&sandbox, &pod).await);
    issuer.scale(2).await;
    until_evicted(&sandbox, &pod).await;
}
