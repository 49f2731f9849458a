//! The memory of the installed Pods, before any work.

use keyrail_e2e::{
    Cluster, Workload,
    measure::{memory_mib, row, until_idle},
};

const BASE_SERVERS: [&str; 7] = [
    "cluster-gate",
    "conversion-webhook",
    "issuer",
    "listener-resolver",
    "nats",
    "provisioner",
    "restarter",
];

#[derive(Clone, Copy, Default)]
struct Memory {
    pods: usize,
    resident: f64,
    /// What is not mapped from a file.
    data: f64,
}

pub async fn when_idle(cluster: &Cluster) {
    super::pods::until_keys_are_ready(cluster).await;
    until_idle().await;
    let Memory {
        pods,
        resident,
        data,
    } = of(cluster, &["csi-node"]).await;
    let [resident, data] = [resident, data].map(|sum| sum / pods as f64);
    row(
        "Idle memory: an installed csi-node",
        format!("{resident:.1} MiB, {data:.1} of it data"),
        "",
        "12 MiB",
    );

    let Memory {
        pods,
        resident,
        data,
    } = of(cluster, &BASE_SERVERS).await;
    let measured = format!("{resident:.0} MiB in {pods} Pods, {data:.0} of it data");
    row("Idle memory: the base's servers", measured, "", "130 MiB");
    let mut shares = Vec::new();
    for name in BASE_SERVERS {
        shares.push(format!("{name} {:.1}", of(cluster, &[name]).await.resident));
    }
    row("Of that, in MiB", shares.join(", "), "", "");
}

async fn of(cluster: &Cluster, workloads: &[&str]) -> Memory {
    let mut sum = Memory::default();
    for name in workloads {
        for pod in Workload::new(cluster, name).pods().await {
            let process = Workload::process_of(&pod).as_raw_pid();
            sum.pods += 1;
            sum.resident += memory_mib(process, "VmRSS");
            sum.data += memory_mib(process, "RssAnon");
        }
    }
    sum
}
