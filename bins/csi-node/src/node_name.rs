//! Which Node this is. Its name need not be the host's.

use anyhow::Context;
use k8s_openapi::api::core::v1::Node;
use keyrail_kube::Mirror;
use keyrail_runtime::Server;
use keyrail_volume::ObjectName;
use kube::{Api, Client, ResourceExt, core::PartialObjectMeta, runtime::watcher};

use crate::flags::Flags;

/// Waits until the name is known, and meanwhile says why it is not.
pub async fn find(server: &Server, client: &Client, flags: &Flags) -> anyhow::Result<ObjectName> {
    if let Some(name) = &flags.node_name {
        return Ok(name.clone());
    }
    let own_host_name = || ObjectName::typed(&rustix::system::uname().nodename().to_string_lossy());
    let host = flags.host_name.clone().map_or_else(own_host_name, Ok);
    let label = format!(
        "kubernetes.io/hostname={}",
        host.context("the host name is no label: set --node-name")?
    );
    let known = server.readiness.check("node name");
    let api = Api::<PartialObjectMeta<Node>>::all(client.clone());
    let nodes = Mirror::start(
        "Nodes",
        api,
        watcher::Config::default().labels(&label),
        |node| node.name_any().parse::<ObjectName>().ok(),
    );
    server.readiness.require(nodes.loaded());
    let mut changes = nodes.changes();
    nodes.until_loaded().await;
    loop {
        match nodes.values().as_slice() {
            [node] => {
                tracing::info!(%node, label, "found this node");
                known.pass();
                return Ok(ObjectName::clone(node));
            }
            [] => known.pend(format_args!(
                "no Node has the label {label}: wait for the kubelet, or set --node-name"
            )),
            many => known.pend(format_args!(
                "{} Nodes have the label {label}: set --node-name",
                many.len()
            )),
        }
        changes.any().await;
    }
}
