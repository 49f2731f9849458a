//! The Workload API, beside SPIRE's.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use keyrail_e2e::{
    FakeNode, PodSpec, Sandbox, eventually,
    measure::until_idle,
    socket::{RawClient, Socket, VOLUME, call, token},
    spire::Spire,
    unique,
};
use keyrail_spiffe_grpc::workload::X509svidRequest;
use serde_json::json;

use super::{heading, median, memory_row, row};

const PODS: usize = 50;
const ROUNDS: usize = 6;
/// Keeps the tokens under both sides' rate limits, which are not what is measured.
const PAUSE: Duration = Duration::from_millis(20);

async fn connect(socket: &Socket) -> Result<RawClient> {
    let mut client = RawClient::new(socket.try_channel().await?);
    let mut svids = client
        .fetch_x509svid(call(X509svidRequest {}))
        .await?
        .into_inner();
    svids.message().await?.context("no SVID came")?;
    Ok(client)
}

pub async fn compare(server: &str, agent: &str) -> Result<()> {
    let (sandbox, spire) = (Sandbox::new().await, Spire::start(server, "").await);
    let (class, (agent, directory)) = (sandbox.spiffe_class(json!({})).await, spire.agent(agent));
    let theirs = Socket::in_directory(directory);
    eventually("the agent's SVID", async || connect(&theirs).await).await;
    let mut node = FakeNode::for_binary("workload-api", &sandbox.cluster).await;
    node.start_driver_with(&["--log-level=info"]).await;
    heading("SPIRE");
    memory_row(node.driver().id(), agent.id());
    let mut ours = Vec::new();
    for _ in 0..PODS {
        let pod = PodSpec::new(unique("web"))
            .on(&node.name)
            .socket(Some(&class));
        ours.push(Socket::in_directory(
            node.mount(&sandbox.create(pod).await, VOLUME)
                .publish()
                .await
                .0,
        ));
    }
    until_idle().await;

    let mut times: [[Vec<_>; 3]; 2] = Default::default();
    for socket in ours.iter().cycle().take(PODS * ROUNDS) {
        for (socket, [svids, new, repeated]) in [socket, &theirs].into_iter().zip(&mut times) {
            tokio::time::sleep(PAUSE).await;
            let (audience, start) = (unique("db"), Instant::now());
            let mut client = connect(socket).await?;
            svids.push(start.elapsed());
            for times in [new, repeated] {
                let start = Instant::now();
                token(&mut client, &audience).await?;
                times.push(start.elapsed());
            }
        }
    }
    for (index, what) in [
        "Connect, and get an X.509-SVID",
        "A new JWT-SVID",
        "The same one again",
    ]
    .into_iter()
    .enumerate()
    {
        row(what, median(&times[0][index]), median(&times[1][index]));
    }
    Ok(())
}
