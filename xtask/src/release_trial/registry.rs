//! A registry on loopback. Each node has a loopback of its own, so each gets a server too, on the
//! same port and over the same directory.

use std::net::{Ipv4Addr, SocketAddrV4, TcpStream};

use anyhow::Result;
use serde_json::json;

use crate::cluster::Cluster;
use crate::cluster::node::Node;
use crate::command::Run;
use crate::daemon::Daemon;
use crate::processes::group::Group;
use crate::processes::loopback::free_ports;
use crate::state::State;

const NAME: &str = "docker-registry";
const CONFIG: &str = "registry.json";

pub struct LoopbackRegistry {
    state: State,
    address: SocketAddrV4,
    _server: Group,
}

impl LoopbackRegistry {
    pub fn start(state: &State) -> Result<Self> {
        let [port] = free_ports()?;
        let address = SocketAddrV4::new(Ipv4Addr::LOCALHOST, port);
        let config = json!({
            "version": "0.1",
            "storage": { "filesystem": { "rootdirectory": state.text("registry") } },
            "http": { "addr": address },
        });
        state.write(CONFIG, config)?;
        let mut server = Group::new(state);
        server.start(daemon(state))?;
        server.wait_for(NAME, "to listen", || Ok(TcpStream::connect(address)?))?;
        Ok(Self {
            state: state.clone(),
            address,
            _server: server,
        })
    }

    pub fn address(&self) -> SocketAddrV4 {
        self.address
    }

    /// They end when the result is dropped.
    pub fn serve_nodes(&self, cluster: &Cluster) -> Result<Group> {
        let url = format!("http://{}/v2/", self.address);
        let mut servers = Group::new(&self.state);
        for node in Node::ALL {
            let daemon = cluster.on_network_of(node, daemon(&self.state))?;
            let name = daemon.name.clone();
            servers.start(daemon)?;
            servers.wait_for(&name, "to answer", || {
                let mut busybox = cluster.command(node, &self.state.dir, "busybox")?;
                busybox.args(["wget", "-qO-", &url]).read()
            })?;
        }
        Ok(servers)
    }
}

fn daemon(state: &State) -> Daemon {
    Daemon::tool(state, NAME).args(["serve", &state.text(CONFIG)])
}
