use std::{fs::File, io::Write};

use keyrail_e2e::{PodLogs, PodSpec, Sandbox, kinds::EVENT, leak_in, state_file, unique};

/// `Installation` and `OwnServers` search the logs of the Pods and processes that tests replace.
#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn no_key_token_or_password_is_in_any_log_or_event() {
    let (sandbox, password) = (Sandbox::new().await, unique("hunter2"));
    let secret = (
        "format.compatibility.tls-pkcs12.password",
        password.as_str(),
    );
    let misspelt = ("format.compatibility.tls-pkcs12.passwd", password.as_str());
    let good = sandbox
        .create(
            PodSpec::new("good")
                .claim("a", &[secret])
                .inline("b", &[secret, misspelt]),
        )
        .await;
    let bad = sandbox
        .create(PodSpec::new("bad").claim("tls", &[secret, ("scope", "none")]))
        .await;
    let stopped = sandbox
        .create(PodSpec::new("stopped").inline("tls", &[misspelt]))
        .await;
    sandbox.until_ready(&good).await;
    sandbox.event(&stopped, "FailedMount", &["passwd"]).await;
    sandbox.event(&bad, "FailedMount", &["none"]).await;

    let mut logs = PodLogs::default();
    logs.follow("");
    assert!(logs.mention(&format!("pod={}/good", sandbox.namespace)));
    logs.assert_no_leak(&[&password]);
    let mut events = tempfile::tempfile().unwrap();
    let all = serde_json::to_vec(&sandbox.cluster.all(EVENT).list().await).unwrap();
    events.write_all(&all).unwrap();
    assert_eq!(leak_in(&events, &[&password]), None, "in an Event");
    let kubelet = File::open(state_file("logs/kubelet-node1.log")).unwrap();
    assert_eq!(
        leak_in(&kubelet, &[&password]),
        None,
        "in the kubelet's log"
    );
}
