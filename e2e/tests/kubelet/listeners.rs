//! Pods that wait for their listeners' addresses.

use std::fs;

use futures::future::join_all;
use keyrail_e2e::{
    PodSpec, Sandbox, Starts, Volume, Workload,
    kinds::{CLAIM, NAMESPACE, POD_LISTENERS},
    name, until,
};
use serde_json::{Value, json};

const SCOPE: (&str, &str) = ("scope", "listener-volume=listener");

async fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new().await;
    sandbox.provide_listener_claim().await;
    sandbox
}

async fn has_failed_call(sandbox: &Sandbox, pod: &Value) -> bool {
    sandbox
        .mount_failures(pod)
        .await
        .iter()
        .any(|message| message.contains("rpc error"))
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_pod_waits_says_why_and_is_released_in_the_open_call() {
    let (sandbox, starts) = (sandbox().await, Starts::new());
    let pod = sandbox
        .create(starts.note(PodSpec::new("web").with_listener().claim("tls", &[SCOPE])))
        .await;
    sandbox
        .event(
            &pod,
            "WaitingForListener",
            &["volume tls", "listener volume listener"],
        )
        .await;
    assert!(starts.so_far().is_empty());

    sandbox
        .give_addresses(&pod, &["web.example", "198.51.100.4"])
        .await;
    sandbox.until_ready(&pod).await;
    let verify = "openssl verify -CAfile /tls/ca.crt -verify_hostname web.example -verify_ip 198.51.100.4 /tls/tls.crt";
    sandbox.exec(&pod, verify).unwrap();
    assert_eq!(starts.so_far(), ["web"]);
    assert!(
        !has_failed_call(&sandbox, &pod).await,
        "the kubelet had to call again"
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_namespace_of_waiting_pods_is_deleted_and_no_container_starts() {
    let (sandbox, starts) = (sandbox().await, Starts::new());
    let pod = |number| {
        starts.note(
            PodSpec::new(format!("web-{number}"))
                .with_listener()
                .claim("tls", &[SCOPE])
                .inline("more", &[SCOPE]),
        )
    };
    let pods = join_all((0..6).map(|number| sandbox.create(pod(number)))).await;
    for pod in &pods {
        sandbox
            .event(pod, "WaitingForListener", &["volume tls"])
            .await;
    }
    sandbox.objects(CLAIM).delete("listener").await;
    sandbox
        .objects(CLAIM)
        .patch("listener", json!({"metadata": {"finalizers": null}}))
        .await;

    sandbox
        .cluster
        .all(NAMESPACE)
        .delete(&sandbox.namespace)
        .await;
    // On a busy cluster, the namespace controller alone takes ten seconds to get to them.
    until("the Pods to be deleted", async || {
        let is_deleting = |pod: &Value| pod["metadata"]["deletionTimestamp"].is_string();
        sandbox.pods().list().await.iter().all(is_deleting)
    })
    .await;
    keyrail_e2e::soon(
        "the Pods",
        until("the Pods to go", async || {
            sandbox.pods().list().await.is_empty()
        }),
    )
    .await;
    sandbox
        .cluster
        .all(NAMESPACE)
        .until_gone(&sandbox.namespace)
        .await;
    assert_eq!(starts.so_far(), [""; 0]);
    let csi_node = Workload::new(&sandbox.cluster, "csi-node");
    for pod in &pods {
        // The kubelet may have removed the Pod's directory before the answer was ready.
        let line = csi_node
            .log_line(&[
                "elapsed",
                &format!("{}/{} ", sandbox.namespace, name(pod)),
                "volume=tls",
            ])
            .await;
        let endings = [
            "how=\"throwaway\"",
            "how=\"self_signed\"",
            "the Pod no longer exists",
        ];
        assert!(endings.iter().any(|ending| line.contains(ending)), "{line}");
        until("its mounts to go", async || {
            !fs::read_to_string("/proc/self/mounts")
                .unwrap()
                .contains(keyrail_e2e::uid(pod))
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_deleting_pod_whose_containers_run_keeps_its_real_files() {
    let sandbox = sandbox().await;
    let pod = PodSpec::new("web")
        .with("terminationGracePeriodSeconds", 600)
        .with_listener()
        .inline("tls", &[SCOPE]);
    let pod = sandbox.create(pod).await;
    sandbox.give_addresses(&pod, &["web.example"]).await;
    sandbox.until_ready(&pod).await;
    let certificate = Volume::of(&pod, "tls").read("tls.crt");

    sandbox.objects(POD_LISTENERS).delete_all().await;
    sandbox.pods().delete("web").await;
    sandbox.event(&pod, "Killing", &[]).await;
    let socket = "/var/lib/kubelet/plugins/secrets.stackable.tech/csi.sock";
    keyrail_e2e::Mount::new("/var/lib/kubelet".as_ref(), socket.as_ref(), &pod, "tls")
        .publish()
        .await;
    assert_eq!(sandbox.exec(&pod, "cat /tls/tls.crt").unwrap(), certificate);
    sandbox.pods().delete_now("web").await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn two_hundred_waiting_mounts_delay_no_other() {
    let sandbox = sandbox().await;
    let add = |pod: PodSpec, number| pod.inline(&format!("v{number}"), &[SCOPE]);
    let pod = |number| {
        (0..10).fold(
            PodSpec::new(format!("waiting-{number}")).with_listener(),
            add,
        )
    };
    let pods = join_all((0..20).map(|number| sandbox.create(pod(number)))).await;
    let waits = async |pod: &Value| {
        sandbox
            .events(pod)
            .await
            .iter()
            .filter(|event| event.0 == "WaitingForListener")
            .count()
    };
    for pod in &pods {
        until("its ten mounts to wait", async || waits(pod).await >= 10).await;
    }

    let plain = sandbox
        .create(PodSpec::new("plain").claim("tls", &[]))
        .await;
    let served = sandbox
        .create(
            PodSpec::new("served")
                .with_listener()
                .inline("tls", &[SCOPE]),
        )
        .await;
    sandbox.give_addresses(&served, &["web.example"]).await;
    join_all([&plain, &served].map(|pod| sandbox.until_ready(pod))).await;
    for pod in &pods {
        assert!(
            !has_failed_call(&sandbox, pod).await,
            "a waiting call had to end first"
        );
    }
    sandbox.pods().delete_all().await;
    until("the Pods to go", async || {
        sandbox.pods().list().await.is_empty()
    })
    .await;
}
