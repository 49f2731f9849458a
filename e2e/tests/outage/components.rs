//! The installed servers, csi-node and the kubelet, stopped under real Pods.

use std::fs;

use futures::future::join_all;
use keyrail_e2e::{
    FakeNode, Installation, PodSpec, SYSTEM, Sandbox, Starts, Volume, Workload, daemon,
    kinds::{CLAIM, CRD, POD, POD_LISTENERS},
    name, plugin, promptly, soon, text, uid, until,
};
use rustix::process::{Signal, kill_process};
use serde_json::Value;

const SCOPE: (&str, &str) = ("scope", "listener-volume=listener");

fn with_listener(name: &str) -> PodSpec {
    PodSpec::new(name).with_listener().claim("tls", &[SCOPE])
}

/// The `faults` tests freeze and stop each server by itself.
#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn deletion_never_waits_for_the_servers_and_the_plugin_names_each_that_is_gone() {
    let installation = Installation::borrow().await;
    let (sandbox, starts) = (Sandbox::new().await, Starts::new());
    sandbox.provide_listener_claim().await;
    let doomed = sandbox.create(starts.note(with_listener("doomed"))).await;
    sandbox.event(&doomed, "WaitingForListener", &[]).await;

    // `explain` names only one, so they go in the reverse of its order.
    let servers = ["listener-resolver", "issuer", "nats"].map(|it| installation.workload(it));
    servers[0].scale(0).await;
    let live = sandbox.create(with_listener("live")).await;
    sandbox.give_addresses(&live, &["live.example"]).await;
    sandbox
        .event(&live, "KeyrailUnavailable", &["listener-resolver"])
        .await;
    for server in &servers {
        server.scale(0).await;
        let cause = format!("no {} runs", server.name);
        tokio::join!(
            plugin::until_it_explains(&sandbox.namespace, "live", "bus", &cause, "--replicas=2"),
            plugin::until_doctor_finds(&server.name, "0/0 ready")
        );
    }
    sandbox.pods().delete("doomed").await;
    soon("the claim", sandbox.objects(CLAIM).until_gone("doomed-tls")).await;
    assert!(starts.so_far().is_empty());

    join_all(servers.iter().map(|it| it.scale(2))).await;
    sandbox.until_ready(&live).await;
}

/// Both cases share one death, because the kubelet waits ever longer to restart a container.
#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn after_the_driver_died_deletion_ends_the_second_call_and_truncated_records_are_adopted() {
    let installation = Installation::borrow().await;
    let (sandbox, starts) = (Sandbox::new().await, Starts::new());
    let csi_node = installation.workload("csi-node");
    sandbox.provide_listener_claim().await;
    let held = sandbox.create(starts.note(with_listener("held"))).await;
    let short = [
        ("backend.autotls.cert.lifetime", "20s"),
        ("keyrail.dev/renewal", "in-place"),
    ];
    let running = PodSpec::new("web").inline("a", &short).claim("b", &short);
    let running = sandbox.until_ready(&sandbox.create(running).await).await;
    sandbox.event(&held, "WaitingForListener", &[]).await;

    let mut drivers = csi_node.pods().await.into_iter();
    let driver = drivers
        .find(|it| it["spec"]["nodeName"] == "node1")
        .unwrap();
    let frozen = csi_node.freeze().await;
    assert_eq!(truncate_records(&running), 2);
    kill_process(Workload::process_of(&driver), Signal::KILL).unwrap();
    drop(frozen);
    let restarts = |pod: &Value| pod["status"]["containerStatuses"][0]["restartCount"].as_u64();
    let system_pods = sandbox.cluster.within(SYSTEM, POD);
    system_pods
        .until(name(&driver), "to restart", |now| {
            restarts(now) > restarts(&driver)
        })
        .await;

    let deletion_ends_the_second_call = async {
        sandbox.event(&held, "FailedMount", &["Unavailable"]).await;
        // The new process says again what the call waits for.
        let said = format!("pod={}/held ", sandbox.namespace);
        csi_node.log_line(&[&said, "WaitingForListener"]).await;
        sandbox.pods().delete("held").await;
        promptly("the call", csi_node.log_line(&[&said, "how=\"throwaway\""])).await;
        soon("the claim", sandbox.objects(CLAIM).until_gone("held-tls")).await;
        assert!(starts.so_far().is_empty());
    };
    tokio::join!(
        deletion_ends_the_second_call,
        until_adopted_and_renewed(&sandbox, &csi_node, &running)
    );
}

/// Returns how many the Pod has.
fn truncate_records(pod: &Value) -> usize {
    let records = fs::read_dir("/var/lib/kubelet/plugins/secrets.stackable.tech/volumes");
    let records = records.unwrap().flatten();
    let ours = records.filter(|record| record.file_name().to_string_lossy().starts_with(uid(pod)));
    ours.map(|record| fs::write(record.path(), "").unwrap())
        .count()
}

async fn until_adopted_and_renewed(sandbox: &Sandbox, csi_node: &Workload, pod: &Value) {
    let claim = sandbox.objects(CLAIM).get("web-b").await;
    let volumes = ["a", text(&claim["spec"]["volumeName"])].map(|it| Volume::of(pod, it));
    let said = format!("pod={}/web ", sandbox.namespace);
    csi_node.log_line(&[&said, "volume=b", "adopted"]).await;
    join_all(volumes.iter().map(Volume::until_renewed)).await;
    sandbox.exec(pod, "cat /a/tls.key /b/tls.key").unwrap();
    csi_node.until_settled().await;
    let explain = format!("explain web -n {}", sandbox.namespace);
    until("explain to be content", async || {
        plugin::run(&explain).await.0 == 0
    })
    .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn files_stay_through_restarts_of_the_kubelet_and_the_driver() {
    let installation = Installation::borrow().await;
    let sandbox = Sandbox::new().await;
    let pod = sandbox
        .until_ready(&sandbox.create(PodSpec::new("web").inline("tls", &[])).await)
        .await;
    let certificate = sandbox.exec(&pod, "cat /tls/tls.crt").unwrap();
    let csi_node = installation.workload("csi-node");
    csi_node.replace().await;
    kill_process(daemon("kubelet-node1"), Signal::KILL).unwrap();

    csi_node
        .log_line(&[&format!("pod={}/web ", sandbox.namespace), "kept"])
        .await;
    until("the Pod to be reached", async || {
        sandbox
            .exec(&pod, "cat /tls/tls.crt")
            .is_ok_and(|now| now == certificate)
    })
    .await;
    assert_eq!(Volume::of(&pod, "tls").mounts().len(), 1);
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_resolver_does_without_its_crd_and_notices_when_it_comes() {
    let mut installation = Installation::borrow().await;
    let sandbox = Sandbox::new().await;
    let node = FakeNode::start(&sandbox.cluster).await;
    let (crds, crd) = (
        sandbox.cluster.all(CRD),
        "podlisteners.listeners.stackable.tech",
    );
    installation.keep(CRD, crd).await;
    crds.destroy(crd).await;
    crds.until_gone(crd).await;
    installation.workload("listener-resolver").replace().await;
    let pod = sandbox
        .create(
            PodSpec::new("web")
                .on(&node.name)
                .with_listener()
                .inline("tls", &[SCOPE]),
        )
        .await;
    let call = node.mount(&pod, "tls").begin();
    sandbox
        .event(
            &pod,
            "WaitingForListener",
            &["no PodListeners CRD", "install listener-operator"],
        )
        .await;

    installation.restore_objects().await;
    until("the kind", async || {
        sandbox
            .objects(POD_LISTENERS)
            .try_list(&Default::default())
            .await
            .is_ok()
    })
    .await;
    sandbox.give_addresses(&pod, &["web.example"]).await;
    call.await.unwrap().unwrap();
}
