//! Pods and namespaces churn while every part is killed, frozen or cut off. `cargo xtask chaos` makes the run long.

mod churn;
mod faults;
mod logs;

use std::{cell::Cell, fs};

use anyhow::ensure;
use futures::future::join_all;
use keyrail_e2e::{Sandbox, Starts, Workload, eventually, kinds::PERSISTENT_VOLUME, name, text};

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_promises_hold_through_faults() {
    let (seed, count) = (
        setting("KEYRAIL_CHAOS_SEED", 1),
        setting("KEYRAIL_CHAOS_FAULTS", 10),
    );
    let (sandbox, shared) = (Sandbox::new().await, Starts::new());
    let (cluster, csi_node) = (
        &sandbox.cluster,
        Workload::new(&sandbox.cluster, "csi-node"),
    );
    let workloads = Workload::all(cluster).await;
    let tasks = async || {
        join_all(
            workloads
                .iter()
                .map(|workload| workload.metric("keyrail_tasks")),
        )
        .await
    };
    let tasks_before = tasks().await;
    let mut residents = Vec::new();
    for node in ["node1", "node2"] {
        let pod = churn::checking(node, &shared, false)
            .on(node)
            .inline("tls", &[("backend.autotls.cert.lifetime", "4m")]);
        residents.push(sandbox.until_ready(&sandbox.create(pod).await).await);
    }

    let (is_over, logs) = (Cell::new(false), logs::Logs::default());
    let disturb = async {
        let mut chance = fastrand::Rng::with_seed(seed);
        for number in 1..=count {
            // A Pod's log goes with the Pod.
            logs.check();
            eprintln!(
                "fault {number}: {}",
                faults::inflict(cluster, &mut chance).await
            );
        }
        is_over.set(true);
    };
    let churners = join_all(
        (0..3).map(|number| churn::run(&sandbox, &shared, &logs, seed + number, &is_over)),
    );
    let mut pods = tokio::join!(disturb, churners).1.concat();
    join_all(workloads.iter().map(Workload::until_settled)).await;
    for resident in &residents {
        sandbox.pods().delete(name(resident)).await;
        pods.push(keyrail_e2e::uid(resident).to_owned());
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
            let mounts = fs::read_to_string(format!(
                "/proc/{}/mounts",
                faults::daemon(node).as_raw_nonzero()
            ))?;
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
    let longest = logs
        .longest_hold()
        .expect("no call was seen to end for a deleted Pod");
    eprintln!(
        "seed {seed}: {count} faults, {} Pods, and no promise broken",
        pods.len()
    );
    eprintln!("the longest that a call outlasted its namespace's deletion: {longest:.1} s");
}
