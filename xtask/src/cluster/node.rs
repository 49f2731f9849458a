//! A node: network, mount and UTS namespaces, held open by a process that does nothing else.

use std::net::Ipv4Addr;
use std::thread;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use super::{mounts, network};
use crate::daemon::Daemon;
use crate::state::State;
use crate::wait;

#[derive(Clone, Copy, ValueEnum)]
pub enum Node {
    Node1 = 1,
    Node2 = 2,
}

impl Node {
    pub const ALL: [Self; 2] = [Self::Node1, Self::Node2];

    pub fn name(self) -> &'static str {
        match self {
            Self::Node1 => "node1",
            Self::Node2 => "node2",
        }
    }

    pub fn address(self) -> Ipv4Addr {
        Ipv4Addr::new(10, 200, 0, 10 + self as u8)
    }

    /// This node's part of [`network::POD_RANGE`].
    pub fn pod_range(self) -> String {
        format!("10.244.{}.0/20", 16 * self as u8)
    }

    /// Makes the node's namespaces and plugs it into the cluster's network.
    pub(super) fn create(self, state: &State) -> Result<RunningNode<'_>> {
        let mut holder = Daemon::new(self.name(), state.path("xtask"))
            .args([
                "cluster-node".as_ref(),
                state.dir.as_os_str(),
                state.tools.dir.as_os_str(),
            ])
            .args([self.name()])
            .through(state.tools.path("unshare"), &["--net", "--mount", "--uts"])
            .spawn(state)?;
        let prepared = wait::until(self.name(), || {
            let prepared = state.path(&self.prepared_mark()).exists();
            ensure!(
                prepared || holder.try_wait()?.is_some(),
                "it is still mounting"
            );
            Ok(prepared)
        })?;
        ensure!(
            prepared,
            "cannot prepare {}; {}",
            self.name(),
            state.log_tail(self.name())
        );
        network::connect(state, self, holder.id())?;
        Ok(RunningNode {
            state,
            node: self,
            holder: holder.id(),
        })
    }

    /// The holder's life: prepares the namespaces that it was started in, and stays.
    pub fn hold(self, state: &State) -> Result<()> {
        ensure!(
            rustix::system::uname().nodename() == c"control-plane",
            "only `cargo xtask up` can start this, in new namespaces"
        );
        rustix::system::sethostname(self.name().as_bytes())?;
        mounts::prepare_node()?;
        network::prepare_node()?;
        state.write(&self.prepared_mark(), "")?;
        loop {
            thread::park();
        }
    }

    fn prepared_mark(self) -> String {
        format!("{}/prepared", self.name())
    }
}

pub(super) struct RunningNode<'a> {
    state: &'a State,
    node: Node,
    holder: u32,
}

impl RunningNode<'_> {
    /// Makes `daemon` run on this node, and names it for the node.
    pub fn host(&self, mut daemon: Daemon) -> Daemon {
        daemon.name = format!("{}-{}", daemon.name, self.node.name());
        let target = format!("--target={}", self.holder);
        daemon.through(
            self.state.tools.path("nsenter"),
            &[&target, "--net", "--mount", "--uts"],
        )
    }
}
