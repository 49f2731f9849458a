//! Which Node this is. Its name need not be the host's.

use k8s_openapi::api::core::v1::Node;
use keyrail_kube::Mirror;
use keyrail_runtime::Server;
use keyrail_volume::{BadName, ObjectName};
use kube::{Api, Client, ResourceExt, core::PartialObjectMeta, runtime::watcher};

/// The flags that say which Node this is.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct NodeNameFlags {
    /// This node's name [default: that of the Node labelled with the host name]
    #[arg(long, env = "KEYRAIL_NODE_NAME", value_parser = ObjectName::typed)]
    node_name: Option<ObjectName>,

    /// The `kubernetes.io/hostname` to look for when there is no --node-name [default: the system's
    /// host name]
    #[arg(long, env = "KEYRAIL_HOST_NAME", value_parser = ObjectName::typed)]
    host_name: Option<ObjectName>,
}

/// No node name was given, and the host name is not valid as a label's value.
#[derive(Debug, thiserror::Error)]
#[error("the host name is no label: set --node-name")]
pub struct BadHostName(#[from] BadName);

/// Finds this Node's name. While it waits for one, the readiness check says why.
pub async fn find(
    server: &Server,
    client: &Client,
    flags: &NodeNameFlags,
) -> Result<ObjectName, BadHostName> {
    if let Some(name) = &flags.node_name {
        return Ok(name.clone());
    }
    let own_host_name = || ObjectName::typed(&rustix::system::uname().nodename().to_string_lossy());
    let host = flags.host_name.clone().map_or_else(own_host_name, Ok);
    let label = format!("kubernetes.io/hostname={}", host?);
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
