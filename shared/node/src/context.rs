//! What all the drivers of one process share.

use std::{path::PathBuf, sync::Arc};

use keyrail_bus::Bus;
use keyrail_kube::event::Recorder;
use keyrail_runtime::{CancellationToken, Server};
use keyrail_volume::ObjectName;
use kube::Client;

use crate::{
    driver::MountMetrics,
    events::Events,
    kubelet::KubeletDir,
    limits::Limits,
    node_name::{self, NodeNameFlags},
    pods::{Keep, Pods},
    token::TokenFile,
};

/// The flags of every binary that serves a kubelet.
#[derive(clap::Args)]
pub struct NodeFlags {
    #[command(flatten)]
    node_name: NodeNameFlags,

    /// The kubelet's root directory, which must have the same path here as on the host
    #[arg(long, env = "KEYRAIL_KUBELET_DIR", default_value = "/var/lib/kubelet")]
    pub kubelet_dir: KubeletDir,

    /// The ServiceAccount token that proves this node's name to the issuer
    #[arg(
        long,
        env = "KEYRAIL_TOKEN_FILE",
        default_value = "/var/run/keyrail/token/token"
    )]
    token_file: PathBuf,
}

/// What differs between those binaries.
pub struct Program {
    /// Its name in Events.
    pub component: &'static str,
    /// Starts the names of its metrics of mounts.
    pub metric_prefix: &'static str,
    /// Picks the Pods that it serves.
    pub keep: Keep,
}

/// One node, as a binary on it sees it.
pub struct Context {
    /// The node's name.
    pub node: ObjectName,
    /// The kubelet's root directory.
    pub kubelet: KubeletDir,
    /// The client of the API server.
    pub client: Client,
    /// The way to Keyrail's servers.
    pub bus: Bus,
    /// Proves the node's name to those servers.
    pub token: TokenFile,
    /// Each namespace's share of the node.
    pub limits: Arc<Limits>,
    /// The Pods that this binary serves.
    pub pods: Pods,
    /// Writes Events on those Pods.
    pub events: Events,
    /// Times the kubelet's calls.
    pub metrics: MountMetrics,
    /// Cancelled when the process is told to stop.
    pub stop: CancellationToken,
}

impl Context {
    /// Finds the node's name, and starts to watch its Pods. `None` if the process stops first.
    ///
    /// Readiness leaves the bus out: without it, a node still unmounts, and answers deleting Pods.
    pub async fn start(
        server: &Server,
        program: Program,
        flags: &NodeFlags,
        client: Client,
        bus: Bus,
    ) -> Result<Option<Arc<Self>>, node_name::BadHostName> {
        let naming = node_name::find(server, &client, &flags.node_name);
        let Some(node) = server.stop.run_until_cancelled(naming).await.transpose()? else {
            return Ok(None);
        };
        let recorder = Recorder::on_node(&client, program.component, &node);
        keyrail_kube::report_omissions(&server.metrics, recorder.clone());
        Ok(Some(Arc::new(Self {
            pods: Pods::start(program.keep, server, client.clone(), &node),
            node,
            kubelet: flags.kubelet_dir.clone(),
            client,
            bus,
            token: TokenFile(flags.token_file.clone()),
            limits: Arc::default(),
            events: Events(recorder),
            metrics: MountMetrics::new(&server.metrics, program.metric_prefix),
            stop: server.stop.clone(),
        })))
    }
}
