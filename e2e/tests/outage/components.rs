use std::{fs, process::Command};

use keyrail_e2e::{
    FakeNode, PodSpec, Sandbox, Starts, Volume, Workload,
    kinds::{CLAIM, CRD, POD_LISTENERS},
    promptly, state_file, until,
};
use rustix::process::{Pid, Signal, kill_process};

const SCOPE: (&str, &str) = ("scope", "listener-volume=listener");

/// Deletes two waiting Pods during the outage: one on the real kubelet, and one whose files stay to
/// be looked at.
async fn deletion_never_waits(component: &'static str, is_frozen: bool) {
    let (sandbox, starts) = (Sandbox::new().await, Starts::new());
    let (workload, node) = (
        Workload::new(&sandbox.cluster, component),
        FakeNode::start(&sandbox.cluster).await,
    );
    sandbox.provide_listener_claim().await;
    let pod = |name| PodSpec::new(name).with_listener().claim("tls", &[SCOPE]);
    let (real, watched) = (
        sandbox.create(starts.note(pod("real"))).await,
        sandbox.create(pod("watched").on(&node.name)).await,
    );
    let mount = node.mount(&watched, "tls");
    let call = mount.begin();
    for pod in [&real, &watched] {
        sandbox.event(pod, "WaitingForListener", &[]).await;
    }

    let frozen = if is_frozen {
        Some(workload.freeze().await)
    } else {
        None
    };
    if !is_frozen {
        workload.scale(0).await;
    }
    let live = sandbox.create(pod("live")).await;
    sandbox.give_addresses(&live, &["live.example"]).await;
    sandbox
        .event(
            &live,
            "KeyrailUnavailable",
            &[if component == "nats" {
                "NATS"
            } else {
                component
            }],
        )
        .await;
    if !is_frozen {
        let cause = format!("no {component} runs");
        keyrail_e2e::plugin::until_it_explains(
            &sandbox.namespace,
            "live",
            "bus",
            &cause,
            "--replicas=2",
        )
        .await;
        keyrail_e2e::plugin::until_doctor_finds(component, "0/0 ready").await;
    }
    for name in ["real", "watched"] {
        sandbox.pods().delete(name).await;
    }
    promptly("the call", call).await.unwrap().unwrap();
    mount.volume.assert_throwaway();
    mount.unpublish().await;
    mount.publish().await.assert_throwaway();
    assert!(mount.volume.names().is_empty());
    promptly("the claim", sandbox.objects(CLAIM).until_gone("real-tls")).await;
    assert!(starts.so_far().is_empty());

    drop(frozen);
    workload.scale(2).await;
    sandbox.until_ready(&live).await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn deletion_never_waits_for_nats() {
    deletion_never_waits("nats", true).await;
    deletion_never_waits("nats", false).await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn deletion_never_waits_for_the_issuer() {
    deletion_never_waits("issuer", true).await;
    deletion_never_waits("issuer", false).await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn deletion_never_waits_for_the_resolver() {
    deletion_never_waits("listener-resolver", true).await;
    deletion_never_waits("listener-resolver", false).await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn deletion_ends_the_kubelets_second_call_after_the_driver_died_in_the_first() {
    let (sandbox, starts) = (Sandbox::new().await, Starts::new());
    let csi_node = Workload::new(&sandbox.cluster, "csi-node");
    sandbox.provide_listener_claim().await;
    let pod = sandbox
        .create(starts.note(PodSpec::new("web").with_listener().claim("tls", &[SCOPE])))
        .await;
    sandbox.event(&pod, "WaitingForListener", &[]).await;
    let driver = csi_node
        .pods()
        .await
        .into_iter()
        .find(|pod| pod["spec"]["nodeName"] == "node1")
        .unwrap();
    kill_process(Workload::process_of(&driver), Signal::KILL).unwrap();
    sandbox.event(&pod, "FailedMount", &["Unavailable"]).await;
    // The new process says again what the call waits for.
    let said = format!("pod={}/web ", sandbox.namespace);
    let restarts =
        |pod: &serde_json::Value| pod["status"]["containerStatuses"][0]["restartCount"].as_u64();
    let system_pods = sandbox
        .cluster
        .within(keyrail_e2e::SYSTEM, keyrail_e2e::kinds::POD);
    system_pods
        .until(keyrail_e2e::name(&driver), "to restart", |now| {
            restarts(now) > restarts(&driver)
        })
        .await;
    csi_node.log_line(&[&said, "WaitingForListener"]).await;

    sandbox.pods().delete("web").await;
    promptly("the call", csi_node.log_line(&[&said, "how=\"throwaway\""])).await;
    promptly("the claim", sandbox.objects(CLAIM).until_gone("web-tls")).await;
    assert!(starts.so_far().is_empty());
    csi_node.until_settled().await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn files_stay_through_restarts_of_the_kubelet_and_the_driver() {
    let sandbox = Sandbox::new().await;
    let pod = sandbox
        .until_ready(&sandbox.create(PodSpec::new("web").inline("tls", &[])).await)
        .await;
    let certificate = sandbox.exec(&pod, "cat /tls/tls.crt").unwrap();
    let csi_node = Workload::new(&sandbox.cluster, "csi-node");
    csi_node.roll().await;
    let kubelet = fs::read_to_string(state_file("pids/kubelet-node1.pid")).unwrap();
    kill_process(
        Pid::from_raw(kubelet.trim().parse().unwrap()).unwrap(),
        Signal::KILL,
    )
    .unwrap();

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
    csi_node.until_settled().await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_resolver_does_without_its_crd_and_notices_when_it_comes() {
    let sandbox = Sandbox::new().await;
    let node = FakeNode::start(&sandbox.cluster).await;
    let (crds, crd) = (
        sandbox.cluster.all(CRD),
        "podlisteners.listeners.stackable.tech",
    );
    crds.destroy(crd).await;
    crds.until_gone(crd).await;
    Workload::new(&sandbox.cluster, "listener-resolver")
        .roll()
        .await;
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

    let file = "../deploy/kustomize/components/listener-crds/crds.yaml";
    assert!(
        Command::new("kubectl")
            .args(["apply", "--server-side", "-f", file])
            .output()
            .unwrap()
            .status
            .success()
    );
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
