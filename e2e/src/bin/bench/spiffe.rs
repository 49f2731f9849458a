//! Measures the Workload API through real sockets, the bus and the issuer.

use std::time::Duration;

use anyhow::{Context, Result};
use keyrail_e2e::{
    FakeNode, PodSpec, Sandbox,
    measure::{heading, memory_mib, percentile, row, timed},
    socket::{Socket, VOLUME, call, token},
};
use keyrail_spiffe_grpc::workload::{JwtBundlesRequest, X509svidRequest};
use serde_json::json;
use tokio::time::{Instant, sleep};

const PODS: usize = 250;
/// Keeps the tokens under their namespace's rate limit, which is not what is measured.
const BETWEEN_TOKENS: Duration = Duration::from_millis(20);

#[tokio::main(flavor = "current_thread")]
pub async fn run() -> Result<()> {
    let sandbox = Sandbox::new().await;
    let class = sandbox.spiffe_class(json!({})).await;
    let mut node = FakeNode::for_binary("workload-api", &sandbox.cluster).await;
    node.start_driver_with(&["--log-level=info"]).await;
    let memory =
        |node: &FakeNode| ["VmRSS", "RssAnon"].map(|it| memory_mib(node.driver().id(), it));
    let idle = memory(&node);

    let mut mounts = Vec::new();
    for number in 0..PODS {
        let pod = PodSpec::new(format!("web-{number}"))
            .on(&node.name)
            .socket(Some(&class));
        mounts.push(node.mount(&sandbox.create(pod).await, VOLUME));
    }
    let (mut published, mut identities, mut pods) = (Vec::new(), Vec::new(), Vec::new());
    for mount in &mounts {
        published.push(timed(mount.publish()).await);
        let (socket, start) = (Socket::in_directory(&mount.volume.0), Instant::now());
        let mut client = socket.raw().await;
        let mut svids = client
            .fetch_x509svid(call(X509svidRequest {}))
            .await?
            .into_inner();
        svids.message().await?.context("no SVID came")?;
        identities.push(start.elapsed());
        let mut keys = client
            .fetch_jwt_bundles(call(JwtBundlesRequest {}))
            .await?
            .into_inner();
        keys.message().await?.context("no bundle came")?;
        pods.push((client, svids, keys));
    }
    let (mut signed, mut repeated) = (Vec::new(), Vec::new());
    for (client, ..) in &mut pods {
        for times in [&mut signed, &mut repeated] {
            let start = Instant::now();
            token(client, "db").await?;
            times.push(start.elapsed());
        }
        sleep(BETWEEN_TOKENS).await;
    }
    let loaded = memory(&node);

    heading("The Workload API");
    for (what, times, target) in [
        ("NodePublishVolume, which gets the SVID", published, ""),
        ("From connecting to the first identity", identities, "10 ms"),
        ("A token that the issuer signs", signed, "10 ms"),
        ("The same token again", repeated, ""),
    ] {
        let [median, slow] = [50, 99].map(|percent| percentile(times.clone(), percent));
        let what = format_args!("{what}: median / 99th percentile of {PODS}");
        row(what, format_args!("{median:.2?} / {slow:.2?}"), "", target);
    }
    for (what, [resident, own], target) in [
        ("idle".to_owned(), idle, ""),
        (
            format!("{PODS} Pods with a connection and two streams each"),
            loaded,
            "40 MiB",
        ),
    ] {
        let measured = format_args!("{resident:.1} MiB, {own:.1} of it data");
        row(
            format_args!("Resident memory, {what}"),
            measured,
            "",
            target,
        );
    }
    Ok(())
}
