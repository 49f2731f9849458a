//! Runs csi-node beside a kubelet.

use std::process::ExitCode;

use clap::Parser;
use csi_node::Flags;
use keyrail_bus::{Bus, Identity};
use keyrail_node::plugin;

fn main() -> ExitCode {
    let flags = Flags::parse();
    keyrail_runtime::run(flags.server.clone(), async |server| {
        let client = keyrail_kube::connect().await?;
        let bus = Bus::connect(Identity::CsiNode, flags.bus.clone(), &server).await?;
        let listen = async |driver: &str, services| {
            plugin::serve(&server, &flags.node.kubelet_dir, driver, services).await
        };
        csi_node::serve(&server, &flags, client, bus, listen).await
    })
}
