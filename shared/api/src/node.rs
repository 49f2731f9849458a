//! The little that Keyrail reads of a Node.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::{Node, NodeAddress, Taint};
use kube::{Resource, api::ObjectMeta};
use serde::Deserialize;

/// A Node with only its metadata, taints and addresses, which is cheaper to parse and keep.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = Node)]
pub struct NodeView {
    /// The Node's metadata.
    pub metadata: ObjectMeta,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct Spec {
    #[serde(default)]
    taints: Vec<Taint>,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct Status {
    #[serde(default)]
    addresses: Vec<NodeAddress>,
}

impl NodeView {
    /// Its `spec.taints`.
    pub fn taints(&self) -> &[Taint] {
        &self.spec.taints
    }

    /// Its internal and external IP addresses.
    pub fn ips(&self) -> Vec<IpAddr> {
        let addresses = self.status.addresses.iter();
        let ips = addresses
            .filter(|address| matches!(address.type_.as_str(), "InternalIP" | "ExternalIP"));
        ips.filter_map(|address| address.address.parse().ok())
            .collect()
    }
}
