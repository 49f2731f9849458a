//! Times the plugin beside `kubectl get pods -A -o json`, with many running Pods on simulated nodes.

mod nodes;

use std::{
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::{StreamExt, future::join_all, stream};
use keyrail_e2e::{PodSpec, Sandbox, measure::until_idle, name};
use tokio::process::Command;

use self::nodes::{Nodes, running};
use crate::{
    mounts::SCOPE,
    peers::{heading, row},
};

const PODS_ON_A_NODE: usize = 100;
const NAMESPACES: usize = 20;

#[derive(clap::Args)]
pub struct Flags {
    /// The number of Pods. It is also timed with a tenth of them
    #[arg(default_value_t = 20_000)]
    pods: usize,
}

#[tokio::main]
pub async fn run(Flags { pods }: Flags) -> Result<()> {
    let sandboxes = join_all((0..NAMESPACES).map(|_| Sandbox::new())).await;
    let mut nodes = Nodes::start(&sandboxes[0]).await?;
    heading("kubectl");
    for (first, count) in [(0, pods / 10), (pods / 10, pods)] {
        nodes.grow_to(count.div_ceil(PODS_ON_A_NODE)).await;
        let create = async |number: usize| {
            let (sandbox, node) = (
                &sandboxes[number % NAMESPACES],
                nodes.name(number / PODS_ON_A_NODE),
            );
            let pod = PodSpec::new(format!("web-{number}"))
                .on(&node)
                .inline("tls", &[SCOPE]);
            let pod = sandbox
                .create(pod.with("terminationGracePeriodSeconds", 0))
                .await;
            sandbox.pods().patch_status(name(&pod), running(&pod)).await;
        };
        stream::iter(first..count)
            .for_each_concurrent(16, create)
            .await;
        until_idle().await;
        let (peer, _) = time("get pods -A -o json").await?;
        for command in [
            "explain -A",
            "inspect -A",
            "doctor",
            "whois 0123456789abcdef",
        ] {
            let (time, said) = time(&format!("keyrail {command}")).await?;
            // So that a quick refusal is not taken for a result.
            eprintln!(
                "{command}: {} lines, from {said:.300}",
                said.lines().count()
            );
            row(&format!("`{command}`, {count} Pods"), time, peer);
        }
    }
    Ok(())
}

async fn time(arguments: &str) -> Result<(Duration, String)> {
    let (mut command, start) = (Command::new("kubectl"), Instant::now());
    let output = command
        .args(arguments.split(' '))
        .stderr(Stdio::inherit())
        .output()
        .await?;
    Ok((start.elapsed(), String::from_utf8(output.stdout)?))
}
