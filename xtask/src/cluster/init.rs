//! The cluster's first process. It sets up the control plane's namespaces and the nodes, starts
//! every daemon, and then keeps them running.

use std::net::SocketAddrV4;

use anyhow::{Result, ensure};

use super::node::Node;
use super::process_id::ProcessId;
use super::supervisor::Supervisor;
use super::{EMPTY, INIT_ID, STARTED, cgroups, mounts, network, node_daemons};
use crate::control_plane::ControlPlane;
use crate::daemon::Daemon;
use crate::state::State;
use crate::wait;

pub fn run(state: &State) -> Result<()> {
    ensure!(
        std::process::id() == 1,
        "only `cargo xtask up` can start this, in new namespaces"
    );
    // While /proc is still the host's, so that the pid means something to `down`.
    ProcessId::own()?.save(&state.path(INIT_ID))?;
    rustix::system::sethostname(b"control-plane")?;
    mounts::prepare_cluster(state)?;
    cgroups::confine(state)?;
    network::create_hub(state)?;

    let control_plane = ControlPlane {
        state,
        api: SocketAddrV4::new(network::HUB, 6443),
        etcd_client_port: 2379,
        etcd_peer_port: 2380,
        // In memory, so that no request waits for a disk.
        etcd_data: "/run/etcd".to_owned(),
        asks_node_authorizer: !state.path(EMPTY).exists(),
    };
    let mut supervisor = Supervisor::new(state);
    supervisor.start(control_plane.etcd())?;
    control_plane.create_credentials()?;
    supervisor.start(control_plane.api_server()?)?;

    let credentials = control_plane.credentials();
    credentials.add_user("kube-proxy", "/CN=system:kube-proxy", None)?;
    credentials.add_user("coredns", "/O=system:masters/CN=system:coredns", None)?;
    let mut api_clients = vec![
        control_plane.controller_manager(),
        control_plane.scheduler(),
        dns(state)?,
    ];
    for node in Node::ALL {
        let subject = format!("/O=system:nodes/CN=system:node:{}", node.name());
        credentials.add_user(
            node.name(),
            &subject,
            Some(&format!("IP:{}", node.address())),
        )?;
        let running = node.create(state)?;
        supervisor.start(running.host(node_daemons::containerd(state, node)?))?;
        api_clients.push(running.host(node_daemons::kubelet(state, node)?));
        api_clients.push(running.host(node_daemons::kube_proxy(state, node)));
    }

    // Started earlier, they would back off and be ready later.
    wait::until("the API server", || state.kubectl().check_ready())?;
    for daemon in api_clients {
        supervisor.start(daemon)?;
    }
    state.write(STARTED, "")?;
    supervisor.run()
}

fn dns(state: &State) -> Result<Daemon> {
    let corefile = format!(
        r#".:53 {{
    bind {address}
    errors
    kubernetes cluster.local in-addr.arpa {{
        kubeconfig "{kubeconfig}" dev
        pods insecure
    }}
}}
"#,
        address = network::HUB,
        kubeconfig = state.kubeconfig("coredns").display(),
    );
    Ok(Daemon::tool(state, "coredns").args(["-conf", &state.write("Corefile", corefile)?]))
}
