//! The conversion webhook, its Lease, and its CRD.

use std::{process::Command, time::Instant};

use keyrail_e2e::{
    Cluster, Frozen, OldClient, PodSpec, SYSTEM, Sandbox, Undo, Workload, audit, eventually,
    kinds::{CLASS, CRD, LEASE, OLD_CLASS, POD, SECRET},
    kubectl, name, output, text, unique, until,
};
use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};

const WEBHOOK: &str = "conversion-webhook";
const CLASSES: &str = "secretclasses.secrets.stackable.tech";

async fn bundle(cluster: &Cluster) -> Value {
    cluster.all(CRD).get(CLASSES).await["spec"]["conversion"]["webhook"]["clientConfig"]["caBundle"]
        .take()
}

fn back_to_one_replica() -> Undo {
    Undo::new(&["scale", "-n", SYSTEM, "deployment", WEBHOOK, "--replicas=1"])
}

/// Takes the trust away, as a careless `kubectl replace` would.
async fn remove_bundle(cluster: &Cluster) {
    cluster
        .all(CRD)
        .patch(
            CLASSES,
            json!({"spec": {"conversion": {"webhook": {"clientConfig": {"caBundle": null}}}}}),
        )
        .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn an_old_client_sees_no_error_through_a_restart_scaling_and_a_new_apply() {
    let sandbox = Sandbox::new().await;
    let (cluster, old_name) = (&sandbox.cluster, unique("old"));
    let issuer =
        json!({"issuer": {"kind": "Issuer", "name": "ca"}, "defaultCertificateLifetime": "42h"});
    let old =
        json!({"spec": {"renewal": "in-place", "backend": {"experimentalCertManager": issuer}}});
    let old = sandbox.create_cluster_wide(OLD_CLASS, &old_name, old).await;
    let new = cluster.all(CLASS).get(&old_name).await;
    assert_eq!(
        new["spec"],
        json!({"renewal": "in-place", "backend": {"certManager": old["spec"]["backend"]["experimentalCertManager"]}})
    );
    assert_eq!(
        new["spec"]["backend"]["certManager"]["defaultCertificateLifetime"],
        "42h"
    );

    let (webhook, client, trusted) = (
        Workload::new(cluster, WEBHOOK),
        OldClient::start(cluster),
        bundle(cluster).await,
    );
    let served = cluster
        .within(SYSTEM, SECRET)
        .get("conversion-webhook-tls")
        .await["data"]
        .take();
    let _replicas = back_to_one_replica();
    webhook.roll().await;
    webhook.scale(3).await;
    webhook.scale(1).await;
    let apply = format!(
        "apply -k {} --prune=false",
        keyrail_e2e::state_file("kustomize").display()
    );
    let reapply = move || {
        kubectl(&format!(
            "{apply} --server-side --force-conflicts --field-manager=gitops"
        ))
        .and(kubectl(&apply))
    };
    tokio::task::spawn_blocking(reapply).await.unwrap().unwrap();
    assert_eq!(bundle(cluster).await, trusted);
    assert!(
        cluster
            .within(SYSTEM, SECRET)
            .get("conversion-webhook-tls")
            .await["data"]
            == served
    );
    client.finish_without_error().await;
}

async fn holder(cluster: &Cluster) -> String {
    text(&cluster.within(SYSTEM, LEASE).get(WEBHOOK).await["spec"]["holderIdentity"]).to_owned()
}

/// Runs `fault` on the holder's Pod, gives the holder work, and returns once a successor has done
/// that work.
async fn hand_over<T>(
    cluster: &Cluster,
    how: &str,
    fault: impl AsyncFnOnce(&Value) -> T,
) -> (T, String) {
    let (old, pod) = eventually("a holder", async || {
        let holder = holder(cluster).await;
        let pod = cluster
            .within(SYSTEM, POD)
            .try_get(holder.split_once('_').unwrap_or(("none", "")).0)
            .await?;
        Ok((holder, pod))
    })
    .await;
    let (began, outcome) = (Instant::now(), fault(&pod).await);
    remove_bundle(cluster).await;
    until("a successor", async || {
        ![&old, ""].contains(&&*holder(cluster).await)
    })
    .await;
    eprintln!("handover after {how}: {:.1?}", began.elapsed());
    until("the trust to be back", async || {
        bundle(cluster).await.is_string()
    })
    .await;
    (outcome, name(&pod).to_owned())
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn only_the_holder_writes_whether_the_last_was_stopped_killed_frozen_or_cut_off() {
    let cluster = Cluster::as_admin().await;
    let (webhook, mark) = (Workload::new(&cluster, WEBHOOK), audit::Mark::now());
    let _replicas = back_to_one_replica();
    webhook.scale(3).await;
    let signal = |pod: &Value, signal| kill_process(Workload::process_of(pod), signal).unwrap();
    let route = |pod: &Value, verb: &str| {
        let pid = Workload::process_of(pod).as_raw_nonzero().to_string();
        let mut command = Command::new("nsenter");
        command.args([
            "-n",
            "-t",
            &pid,
            "ip",
            "route",
            verb,
            "blackhole",
            "10.96.0.1",
        ]);
        command
    };
    // The old holder comes back to find work, which it must leave to the new one.
    let stands_down = async |pod: &str| {
        remove_bundle(&cluster).await;
        until("it to stand down", async || {
            cluster
                .within(SYSTEM, POD)
                .logs(pod)
                .await
                .unwrap()
                .contains("no longer leading")
        })
        .await;
        until("the trust to be back", async || {
            bundle(&cluster).await.is_string()
        })
        .await;
    };

    let (frozen, pod) = hand_over(&cluster, "a freeze", async |pod| {
        Frozen::new(vec![Workload::process_of(pod)])
    })
    .await;
    drop(frozen);
    stands_down(&pod).await;
    let (cut, cut_off) = hand_over(&cluster, "a cut", async |pod| {
        output(&mut route(pod, "add")).unwrap();
        Undo::by(route(pod, "del"))
    })
    .await;
    drop(cut);
    stands_down(&cut_off).await;
    hand_over(&cluster, "SIGKILL", async |pod| signal(pod, Signal::KILL)).await;
    hand_over(&cluster, "SIGTERM", async |pod| {
        cluster.within(SYSTEM, POD).delete(name(pod)).await
    })
    .await;
    webhook.scale(1).await;

    // Whoever last wrote the Lease holds it, and nobody else so much as tries another write.
    let (mut holder, mut writers) = (Value::Null, Vec::new());
    for call in mark
        .calls_by(WEBHOOK)
        .iter()
        .filter(|call| !["get", "list", "watch"].contains(&text(&call["verb"])))
    {
        let pod = &call["user"]["extra"]["authentication.kubernetes.io/pod-name"][0];
        // The kernel delivers what was sent into the cut once it is mended. That must fail, by
        // its precondition.
        if *pod == cut_off && call["responseStatus"]["code"].as_u64() >= Some(400) {
            continue;
        }
        if call["objectRef"]["resource"] != "leases" {
            assert!(
                *pod == holder || holder.is_null(),
                "{pod} wrote while {holder} held the Lease: {call}"
            );
            writers.push(pod.clone());
        } else if call["responseStatus"]["code"] == 200 {
            holder = pod.clone();
        }
    }
    writers.dedup();
    assert!(writers.len() >= 3, "only {writers:?} wrote");
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn old_objects_are_rewritten_and_then_pods_mount_without_the_webhook() {
    let sandbox = Sandbox::new().await;
    let (cluster, class) = (&sandbox.cluster, unique("old"));
    let store_as = async |stored: &str| {
        let mut versions = cluster.all(CRD).get(CLASSES).await["spec"]["versions"].take();
        versions
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .for_each(|version| version["storage"] = (version["name"] == stored).into());
        let crd = cluster
            .all(CRD)
            .patch(CLASSES, json!({"spec": {"versions": versions}}))
            .await;
        assert_eq!(crd["status"]["storedVersions"].as_array().unwrap().len(), 2);
    };
    let usual =
        json!({"spec": {"versions": cluster.all(CRD).get(CLASSES).await["spec"]["versions"]}});
    let _storage = Undo::new(&[
        "patch",
        "crd",
        CLASSES,
        "--type=merge",
        "-p",
        &usual.to_string(),
    ]);
    store_as("v1alpha1").await;
    // Discovery changes once the API server has taken up the new storage version.
    let is_taken_up = || {
        let discovery = kubectl("get --raw /apis/secrets.stackable.tech/v1alpha1").unwrap();
        let kinds = serde_json::from_str::<Value>(&discovery).unwrap()["resources"].take();
        // The group's kinds come in any order.
        kinds
            .as_array()
            .unwrap()
            .iter()
            .any(|kind| kind["storageVersionHash"] == storage_hash("v1alpha1"))
    };
    until("the old storage version", async || is_taken_up()).await;
    sandbox
        .create_cluster_wide(OLD_CLASS, &class, json!({"spec": sandbox.auto_tls(true)}))
        .await;
    cluster
        .all(CLASS)
        .until(&class, "to be ready", |class| {
            class["status"]["conditions"][0]["status"] == "True"
        })
        .await;
    store_as("v1alpha2").await;
    cluster
        .all(CRD)
        .until(CLASSES, "to be trimmed", |crd| {
            crd["status"]["storedVersions"] == json!(["v1alpha2"])
        })
        .await;

    let webhook = Workload::new(cluster, WEBHOOK);
    let _replicas = back_to_one_replica();
    webhook.scale(0).await;
    cluster.all(OLD_CLASS).try_get(&class).await.unwrap_err();
    Workload::new(cluster, "issuer").roll().await;
    sandbox
        .until_ready(
            &sandbox
                .create(PodSpec::new("web").claim("tls", &[("class", &class)]))
                .await,
        )
        .await;
    webhook.scale(1).await;
}

/// As the API server computes it.
fn storage_hash(version: &str) -> String {
    use base64::prelude::{BASE64_STANDARD, Engine};
    let kind = format!("secrets.stackable.tech/{version}/SecretClass");
    BASE64_STANDARD.encode(
        &aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, kind.as_bytes()).as_ref()[..8],
    )
}
