//! Pods and namespaces churn, and a tenant is hostile, while every part is killed, frozen or cut
//! off. `cargo xtask chaos` makes the run long.

mod faults;

use std::{
    cell::Cell,
    collections::{BTreeMap, HashMap},
    fs,
};

use anyhow::ensure;
use futures::future::join_all;
use keyrail_e2e::{
    Cluster, Installation, SYSTEM, Sandbox, Starts, Workload, daemon,
    endurance::{Logs, Quiet, churn, hostility},
    eventually,
    kinds::{PERSISTENT_VOLUME, POD},
    name, text, uid,
};

/// Faults follow each other without a break. After so many, every part is let up.
const CALM_EVERY: u64 = 40;

/// So many faults should hit every part.
const HITS_ALL: u64 = 200;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// How often each of Keyrail's Pods has restarted, by UID. One that a fault has killed is being
/// deleted, and is left out.
async fn restarts(cluster: &Cluster) -> HashMap<String, (String, u64)> {
    let pods = eventually("the Pods", async || {
        Ok(cluster
            .within(SYSTEM, POD)
            .try_list(&Default::default())
            .await?)
    })
    .await;
    let count = |pod: &serde_json::Value| {
        let container = &pod["status"]["containerStatuses"][0];
        // Killing a kubelet cancels the starts that it has under way. Those processes never
        // ran.
        let is_cancelled = container["lastState"]["terminated"]["reason"] == "StartError";
        container["restartCount"]
            .as_u64()
            .unwrap_or(0)
            .saturating_sub(is_cancelled.into())
    };
    let live = pods
        .iter()
        .filter(|pod| pod["metadata"]["deletionTimestamp"].is_null());
    live.map(|pod| (uid(pod).to_owned(), (name(pod).to_owned(), count(pod))))
        .collect()
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_promises_hold_through_faults() {
    let (seed, count) = (
        setting("KEYRAIL_CHAOS_SEED", 1),
        setting("KEYRAIL_CHAOS_FAULTS", 10),
    );
    let installation = Installation::borrow().await;
    let (sandbox, shared) = (Sandbox::new().await, Starts::new());
    let (cluster, csi_node) = (&sandbox.cluster, installation.workload("csi-node"));
    let workloads = Workload::all(cluster).await;
    let tasks = async || {
        join_all(
            workloads
                .iter()
                .map(|workload| workload.metric("keyrail_tasks")),
        )
        .await
    };
    let mut hostile = hostility::tenant().await;
    let tasks_before = tasks().await;
    let reside = async |node| {
        let pod = churn::checking(node, &shared, false)
            .on(node)
            .inline("tls", &[("backend.autotls.cert.lifetime", "4m")]);
        sandbox.until_ready(&sandbox.create(pod).await).await
    };
    let residents = join_all(["node1", "node2"].map(reside));
    let (residents, quiet) = tokio::join!(residents, Quiet::start(&shared));

    let at_first = restarts(cluster).await;
    let check_restarts = async || {
        for (uid, (pod, count)) in restarts(cluster).await {
            assert_eq!(
                count,
                at_first.get(&uid).map_or(0, |it| it.1),
                "{pod} has restarted, and not by a fault"
            );
        }
    };

    let (is_over, logs) = (Cell::new(false), Logs::default());
    let disturb = async {
        let mut chance = fastrand::Rng::with_seed(seed);
        let mut hits = BTreeMap::<_, usize>::new();
        for number in 1..=count {
            // A Pod's log goes with the Pod.
            logs.check();
            let fault = faults::inflict(cluster, &quiet.vault, &mut chance).await;
            eprintln!("fault {number}: {fault}");
            *hits.entry(fault.part).or_default() += 1;
            check_restarts().await;
            if number % CALM_EVERY == 0 || number == count {
                installation.until_settled().await;
                quiet.live_through_calm().await;
            }
        }
        is_over.set(true);
        hits
    };
    let churners = join_all((0..3).map(|number| {
        churn::run(
            &sandbox,
            &shared,
            &quiet.classes,
            &logs,
            seed + number,
            &is_over,
        )
    }));
    let hurt = hostility::hurt(
        &mut hostile,
        seed,
        setting("KEYRAIL_CHAOS_PERCENT", 10).try_into().unwrap(),
        &is_over,
    );
    let (hits, pods, hurt, (renewals, expired)) =
        tokio::join!(disturb, churners, hurt, quiet.watch(&is_over));
    let mut pods = pods.concat();
    drop(quiet);
    installation.until_settled().await;
    for resident in &residents {
        sandbox.pods().delete(name(resident)).await;
        pods.push(uid(resident).to_owned());
    }
    assert_eq!(
        shared.so_far(),
        [""; 0],
        "these Pods found their files missing, mismatched or untrusted"
    );

    eventually("nothing to be left", async || {
        let is_ours = |volume: &serde_json::Value| {
            text(&volume["spec"]["claimRef"]["namespace"]).starts_with(&sandbox.namespace)
        };
        ensure!(
            !cluster
                .all(PERSISTENT_VOLUME)
                .list()
                .await
                .iter()
                .any(is_ours),
            "a PersistentVolume is left"
        );
        for node in ["node1", "node2"] {
            let mounts =
                fs::read_to_string(format!("/proc/{}/mounts", daemon(node).as_raw_nonzero()))?;
            ensure!(
                !pods.iter().any(|pod| mounts.contains(pod)),
                "a mount is left on {node}"
            );
        }
        let waiting = csi_node.metric("keyrail_mounts_waiting").await;
        ensure!(waiting == [0.0; 2], "{waiting:?} calls are held");
        for ((workload, before), now) in workloads.iter().zip(&tasks_before).zip(tasks().await) {
            // Connections come and go, and each is a task.
            let is_level = now.iter().sum::<f64>() <= before.iter().sum::<f64>() + 8.0;
            // A page that cannot be read counts as zero.
            ensure!(
                is_level && (before.contains(&0.0) || !now.contains(&0.0)),
                "{} has {now:?} tasks, from {before:?}",
                workload.name
            );
        }
        Ok(())
    })
    .await;
    logs.check();
    check_restarts().await;
    let longest = logs
        .longest_hold()
        .expect("no call was seen to end for a deleted Pod");
    eprintln!(
        "seed {seed}: {count} faults, {} Pods, and no promise broken",
        pods.len()
    );
    eprintln!("{hurt}");
    eprintln!("the faults hit {hits:?}");
    let parts = workloads.iter().map(|it| it.name.as_str()).chain(["vault"]);
    let spared: Vec<_> = parts.filter(|part| !hits.contains_key(*part)).collect();
    assert!(
        count < HITS_ALL || spared.is_empty(),
        "no fault hit {spared:?}: take another seed"
    );
    eprintln!(
        "{renewals} quiet certificates were renewed, and these expired while a part was down: {expired:?}"
    );
    eprintln!("the longest that a call outlasted its namespace's deletion: {longest:.1} s");
}
