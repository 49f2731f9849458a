//! The cluster's network, which has no route to the host or beyond.
//!
//! The control plane's namespace is the hub: it has a bridge with a link to each node, and routes
//! between their Pod ranges. The settings written here belong to a network namespace, not the host.

use std::net::Ipv4Addr;
use std::process::Command;

use anyhow::{Context, Result};

use super::node::Node;
use crate::command::Run;
use crate::files;
use crate::state::State;

/// The address of the API server and of DNS, and the nodes' gateway.
pub const HUB: Ipv4Addr = Ipv4Addr::new(10, 200, 0, 1);
pub const POD_RANGE: &str = "10.244.0.0/16";

const FORWARDING: &str = "/proc/sys/net/ipv4/ip_forward";

pub fn create_hub(state: &State) -> Result<()> {
    files::set(FORWARDING, "1")?;
    let steps = [
        "link set lo up",
        // A bridge otherwise changes its MAC address as ports are added.
        "link add hub address 02:00:00:00:00:01 type bridge",
        &format!("address add {HUB}/24 dev hub"),
        "link set hub up",
    ];
    configure(state.tools.command("ip"), &steps)
}

pub fn prepare_node() -> Result<()> {
    files::set(FORWARDING, "1")?;
    // Replies between Pods of one node must pass the rules that translate Service addresses.
    files::set("/proc/sys/net/bridge/bridge-nf-call-iptables", "1")
        .context("Services need bridge filtering; load it with `modprobe br_netfilter`")
}

/// Links the hub to the network namespace of the process `holder`.
pub fn connect(state: &State, node: Node, holder: u32) -> Result<()> {
    let (name, address) = (node.name(), node.address());
    let hub_side: [&str; 3] = [
        &format!("link add {name} type veth peer name eth0 netns {holder}"),
        &format!("link set {name} master hub up"),
        &format!("route add {} via {address}", node.pod_range()),
    ];
    configure(state.tools.command("ip"), &hub_side)?;

    let mut ip = state.tools.command("nsenter");
    ip.args([&format!("--target={holder}"), "--net"])
        .arg(state.tools.path("ip"));
    let node_side = [
        "link set lo up",
        &format!("address add {address}/24 dev eth0"),
        "link set eth0 up",
        &format!("route add default via {HUB}"),
        // The Pods' bridge, made here for the sake of a MAC address that stays.
        &format!(
            "link add cni0 address 02:00:00:00:01:{:02x} type bridge",
            node as u8
        ),
    ];
    configure(ip, &node_side)
}

fn configure(mut ip: Command, steps: &[&str]) -> Result<()> {
    let batch = steps.join("\n") + "\n";
    ip.args(["-batch", "-"])
        .feed(batch.as_bytes())
        .with_context(|| format!("cannot apply:\n{batch}"))?;
    Ok(())
}
