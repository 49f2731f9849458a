//! The little that Keyrail reads of a Service.

use k8s_openapi::api::core::v1::{Service, ServiceStatus};
use keyrail_volume::address::Address;
use kube::{Resource, api::ObjectMeta};
use serde::Deserialize;

/// A Service with only its metadata and addresses.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = Service)]
pub struct ServiceView {
    /// The Service's metadata.
    pub metadata: ObjectMeta,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: ServiceStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct Spec {
    #[serde(default, rename = "clusterIPs")]
    cluster_ips: Vec<String>,
}

/// The addresses that the cluster and its load balancer have given a Service.
#[derive(Clone, Debug)]
pub struct ServiceAddresses {
    /// The Service's namespace.
    pub namespace: String,
    /// They are folded.
    pub addresses: Vec<Address>,
}

impl ServiceView {
    /// `None` if it has no address, as when it is headless.
    pub fn addresses(self) -> Option<ServiceAddresses> {
        let balancers = self
            .status
            .load_balancer
            .and_then(|it| it.ingress)
            .unwrap_or_default();
        let ips = balancers
            .iter()
            .flat_map(|it| &it.ip)
            .chain(&self.spec.cluster_ips);
        let names = balancers.iter().flat_map(|it| &it.hostname);
        let addresses: Vec<_> = ips
            .filter_map(|ip| ip.parse().ok().map(Address::Ip))
            .chain(names.filter_map(|name| Some(Address::host_name(name)?.folded())))
            .collect();
        let namespace = self.metadata.namespace.filter(|_| !addresses.is_empty())?;
        Some(ServiceAddresses {
            namespace,
            addresses,
        })
    }
}
