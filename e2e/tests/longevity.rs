//! Pods talk mutual TLS while their certificates, their CA and Keyrail itself are replaced under
//! them.
#![cfg(test)]

use std::{collections::HashSet, fs};

use jiff::Timestamp;
use keyrail_e2e::{
    PodSpec, Sandbox, Starts, Volume, Workload, eventually_within, name, restart_time, text,
    unique, until,
};
use serde_json::json;

const TLS: &str = "-cert tls.crt -key tls.key -CAfile ca.crt -verify_return_error";

/// A new process, and so the files of the moment, for each connection. Two that shared a log would
/// tear its lines.
fn server() -> String {
    let serve = format!(
        "cd -P /tls/..data; timeout 3 openssl s_server -accept $1 -naccept 1 -www -Verify 2 {TLS}"
    );
    format!(
        "serve() {{ while :; do ({serve} || :) >/dev/null 2>>/host/server-$1; done; }}; serve 8001 & serve 8002"
    )
}

fn client(files: &str, address: &str, log: &str) -> String {
    let call = format!(
        "printf 'GET / HTTP/1.0\\r\\n\\r\\n' | timeout 5 openssl s_client -quiet -connect {address} {TLS} 2>&1"
    );
    format!(
        "cp -rL /tls/ /tmp/at-start; while :; do cd -P {files}; {call} | grep -E '^HTTP|error' >>/host/{log} || :; sleep 0.4; done"
    )
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn no_connection_fails_through_three_ca_rotations_and_restarts() {
    let (sandbox, shared) = (Sandbox::new().await, Starts::new());
    let class = sandbox
        .quick_class(json!({"ca": {"caCertificateLifetime": "96s", "caCertificateRetirementDuration": "0s"}}))
        .await;
    let options = [
        ("class", &*class),
        ("backend.autotls.cert.jitter-factor", "0"),
    ];
    let pod = |name: &str, script: &str| {
        PodSpec::new(name)
            .sharing(shared.directory())
            .running(script)
    };
    let server = sandbox
        .until_ready(
            &sandbox
                .create(pod("server", &server()).inline("tls", &options))
                .await,
        )
        .await;
    let (address, volume) = (text(&server["status"]["podIP"]), Volume::of(&server, "tls"));
    sandbox
        .create(
            pod(
                "reloading",
                &client("/tls/..data", &format!("{address}:8001"), "reloading"),
            )
            .inline("tls", &options),
        )
        .await;
    let log = |name: &str| fs::read_to_string(shared.directory().join(name)).unwrap_or_default();
    let answers = |name: &str| log(name).matches("HTTP/1.0 200").count();

    // As commons-operator and a StatefulSet would.
    let restart_at_the_annotated_time = async {
        loop {
            let script = client("/tmp/at-start", &format!("{address}:8002"), "restarted");
            let pod = sandbox
                .create(pod(&unique("restarted"), &script).claim("tls", &options))
                .await;
            sandbox
                .pods()
                .until(name(&pod), "to be due", |pod| {
                    restart_time(pod).is_some_and(|time| time <= Timestamp::now())
                })
                .await;
            sandbox.pods().delete(name(&pod)).await;
            sandbox.pods().until_gone(name(&pod)).await;
        }
    };
    let rotate = async {
        let mut signers = HashSet::from([volume.signer()]);
        for restarted in [Some("csi-node"), Some("issuer"), None] {
            let new_signer = async || {
                volume.until_renewed().await;
                anyhow::ensure!(signers.insert(volume.signer()), "the same CA signs");
                Ok(())
            };
            eventually_within(
                std::time::Duration::from_secs(240),
                "a new CA to sign",
                new_signer,
            )
            .await;
            let before = ["reloading", "restarted"].map(answers);
            if let Some(name) = restarted {
                Workload::new(&sandbox.cluster, name).roll().await;
            }
            until("more connections", async || {
                answers("reloading") > before[0] + 3 && answers("restarted") > before[1] + 3
            })
            .await;
        }
    };
    tokio::select! {
        () = rotate => {}
        () = restart_at_the_annotated_time => {}
    }
    eprintln!(
        "{} and {} connections",
        answers("reloading"),
        answers("restarted")
    );
    // Between two server processes a connection is refused or reset, which says nothing of
    // certificates.
    let is_fault = |line: &&str| {
        [
            "verify error",
            "certificate",
            "alert",
            "key values",
            "Could not",
        ]
        .iter()
        .any(|word| line.contains(word) && !line.starts_with("depth"))
    };
    let logs = ["server-8001", "server-8002", "reloading", "restarted"]
        .map(log)
        .concat();
    assert_eq!(
        logs.lines()
            .filter(is_fault)
            .filter(|line| !line.contains("must return a certificate"))
            .collect::<Vec<_>>(),
        [""; 0]
    );
}
