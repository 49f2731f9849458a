//! Looks up what a Pod's names are made from, beside the Pod itself: its listeners' addresses and
//! its node's. Then it asks `entitle`.

use std::{net::IpAddr, sync::Arc, time::Duration};

use keyrail_api::{node::NodeView, pod::PodFacts};
use keyrail_bus::Bus;
use keyrail_issuance::{
    AsWorkload, ClassRules, Denial, Facts, Grant, NameRequest, entitle, screen,
};
use keyrail_kube::{Key, Mirror};
use keyrail_messages::listeners::{ListenerVolumes, WhichAddresses};
use keyrail_runtime::Server;
use keyrail_volume::{
    Notice, ObjectName, Reason,
    address::{ClusterDomain, ListenerAddresses},
    options::Options,
    scope::Scope,
};
use kube::{Api, Client, runtime::watcher};

use crate::{backend::NotServed, rate_limit::Meter};

/// Shorter than the node's own timeout, so that the node learns which server did not answer.
const RESOLVER_TIMEOUT: Duration = Duration::from_secs(1);

pub struct NameFacts {
    pub domain: ClusterDomain,
    node_ips: Mirror<Vec<IpAddr>>,
    bus: Bus,
}

impl NameFacts {
    pub fn start(server: &Server, client: &Client, bus: Bus, domain: ClusterDomain) -> Self {
        let nodes = Api::<NodeView>::all(client.clone());
        let node_ips = Mirror::start("Nodes", nodes, watcher::Config::default(), |node| {
            Some(node.ips())
        });
        server.readiness.require(node_ips.loaded());
        Self {
            domain,
            node_ips,
            bus,
        }
    }

    pub fn node_count(&self) -> usize {
        self.node_ips.count(usize::MAX, |_| true)
    }

    /// The names that `pod` may have, whichever way it asks.
    pub async fn grant(
        &self,
        pod: &PodFacts,
        node: &ObjectName,
        options: &Options,
        rules: &ClassRules<'_>,
        meter: &Meter<'_>,
    ) -> Result<Grant, NotServed> {
        let workload = pod.as_workload();
        let request = NameRequest::from(options);
        screen(&workload, &request, rules).map_err(denied)?;
        let listeners = self
            .listeners(pod, options, meter)
            .await
            .map_err(NotServed::Waiting)?;
        let node_ips = self.node_ips(node, options).map_err(NotServed::Waiting)?;
        let facts = Facts {
            node,
            node_ips: &node_ips,
            listeners: &listeners,
            domain: &self.domain,
        };
        entitle(&workload, &request, rules, &facts).map_err(denied)
    }

    pub async fn listeners(
        &self,
        pod: &PodFacts,
        options: &Options,
        meter: &Meter<'_>,
    ) -> Result<ListenerAddresses, Notice> {
        let volumes: Vec<_> = options.listener_volumes().cloned().collect();
        if volumes.is_empty() {
            return Ok(ListenerAddresses::new());
        }
        meter.charge(0)?;
        let claim = |volume: &ObjectName| Some((volume.clone(), pod.claims.get(volume)?.clone()));
        let question = WhichAddresses(ListenerVolumes {
            pod: pod.id.clone(),
            claims: volumes.iter().filter_map(claim).collect(),
            volumes,
        });
        Ok(self
            .bus
            .ask(&question, RESOLVER_TIMEOUT)
            .await?
            .into_result()?
            .addresses)
    }

    pub fn node_ips(
        &self,
        node: &ObjectName,
        options: &Options,
    ) -> Result<Arc<Vec<IpAddr>>, Notice> {
        if !options.scopes.contains(&Scope::Node) {
            return Ok(Arc::default());
        }
        if let Some(cause) = self.node_ips.loaded().cause() {
            return Err(Notice::of(
                Reason::Unavailable,
                format_args!("the issuer has not listed Nodes yet ({cause})"),
            ));
        }
        let waiting = || {
            Notice::new(
                "WaitingForNode",
                format_args!("waiting for Node {node} to list an IP address in its status"),
            )
        };
        self.node_ips
            .get(&Key::global(node))
            .filter(|ips| !ips.is_empty())
            .ok_or_else(waiting)
    }
}

pub fn denied(denial: Denial) -> NotServed {
    match denial {
        Denial::Namespace(cause) => NotServed::Waiting(cause),
        Denial::Names(cause) => NotServed::Refused(cause),
    }
}
