//! Looks up what a Pod's names are made from, beside the Pod itself: its listeners' addresses, its
//! node's, and those of other namespaces' Services. Then it asks `entitle`.

use std::{net::IpAddr, sync::Arc, time::Duration};

use keyrail_api::{
    node::NodeView,
    pod::PodFacts,
    service::{ServiceAddresses, ServiceView},
};
use keyrail_bus::Bus;
use keyrail_fair::weight;
use keyrail_issuance::{
    AsWorkload, ClassRules, Denial, Facts, Grant, NameRequest, Neighbours, Requested, entitle,
    entitle_request, screen,
};
use keyrail_kube::{Key, Mirror, Quota};
use keyrail_messages::listeners::{ListenerVolumes, WhichAddresses};
use keyrail_runtime::Server;
use keyrail_volume::{
    Notice, ObjectName, Reason,
    address::{Address, ClusterDomain, ListenerAddresses},
    options::Options,
    scope::Scope,
};
use kube::{Api, runtime::watcher};

use crate::{
    backend::NotServed, context::Context, listed::check_listed, namespaces::Namespaces,
    rate_limit::Meter,
};

/// Shorter than the node's own timeout, so that the node learns which server did not answer.
const RESOLVER_TIMEOUT: Duration = Duration::from_secs(1);
/// Room for about 10,000.
const SERVICES: Quota<ServiceAddresses> = Quota {
    mib_per_namespace: 4,
    weigh: |it| weight::of_strings(it.addresses.iter().map(Address::to_string)),
};

pub struct NameFacts {
    pub domain: ClusterDomain,
    node_ips: Mirror<Vec<IpAddr>>,
    services: Mirror<ServiceAddresses>,
    namespaces: Arc<Namespaces>,
    bus: Bus,
}

impl NameFacts {
    pub fn start(server: &Server, context: &Context, bus: Bus, domain: ClusterDomain) -> Self {
        let client = &context.client;
        let nodes = Api::<NodeView>::all(client.clone());
        let node_ips = Mirror::start("Nodes", nodes, watcher::Config::default(), |node| {
            Some(node.ips())
        });
        server.readiness.require(node_ips.loaded());
        let services = Mirror::with_quota(
            "Services",
            Api::all(client.clone()),
            watcher::Config::default(),
            SERVICES,
            ServiceView::addresses,
        );
        server.readiness.require(services.loaded());
        Self {
            domain,
            node_ips,
            services,
            namespaces: context.namespaces.clone(),
            bus,
        }
    }

    pub fn is_starting(&self) -> bool {
        self.node_ips.loaded().is_starting() || self.services.loaded().is_starting()
    }

    /// Changes with what all Pods on `node` have their names made from.
    pub fn version(&self, node: &ObjectName) -> String {
        format!(
            "{} {:?}",
            self.domain,
            self.node_ips.get(&Key::global(node))
        )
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
        let addresses = Vec::from_iter(listeners.values().flatten());
        let neighbours = self
            .neighbours(&pod.id.namespace, &addresses)
            .map_err(NotServed::Waiting)?;
        let facts = Facts {
            node,
            node_ips: &node_ips,
            listeners: &listeners,
            neighbours: &neighbours,
            domain: &self.domain,
        };
        entitle(&workload, &request, rules, &facts).map_err(denied)
    }

    /// The names that a CertificateRequest may have.
    pub fn grant_requested(
        &self,
        request: &Requested<'_>,
        rules: &ClassRules<'_>,
    ) -> Result<Grant, NotServed> {
        let (namespace, addresses) = (request.namespace, request.addresses());
        let others = addresses
            .iter()
            .filter(|it| !it.is_service_within(namespace, &self.domain));
        let neighbours = self.neighbours(namespace, &Vec::from_iter(others));
        let neighbours = neighbours.map_err(NotServed::Waiting)?;
        entitle_request(request, rules, &self.domain, &neighbours).map_err(denied)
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

    fn neighbours(&self, own: &ObjectName, addresses: &[&Address]) -> Result<Neighbours, Notice> {
        if addresses.is_empty() {
            return Ok(Neighbours::default());
        }
        self.namespaces.check_loaded()?;
        check_listed(self.services.loaded(), "Services")?;
        let services = self.services.values();
        Ok(Neighbours::of(
            own,
            addresses.iter().copied(),
            |name| self.namespaces.labels(name).is_some(),
            services
                .iter()
                .map(|it| (it.namespace.as_str(), &it.addresses[..])),
        ))
    }

    pub fn node_ips(
        &self,
        node: &ObjectName,
        options: &Options,
    ) -> Result<Arc<Vec<IpAddr>>, Notice> {
        if !options.scopes.contains(&Scope::Node) {
            // They only show that a listener's address is the node's own.
            return Ok(self.node_ips.get(&Key::global(node)).unwrap_or_default());
        }
        check_listed(self.node_ips.loaded(), "Nodes")?;
        let waiting = || {
            Notice::new(
                Reason::WaitingForNode,
                format_args!("waiting for Node {node} to list an IP address in its status"),
            )
        };
        self.node_ips
            .get(&Key::global(node))
            .filter(|ips| !ips.is_empty())
            .ok_or_else(waiting)
    }
}

fn denied(denial: Denial) -> NotServed {
    match denial {
        Denial::Unlisted(cause) => NotServed::Waiting(cause),
        Denial::Names(cause) => NotServed::Refused(cause),
    }
}
