//! The objects of Stackable's listener-operator.
//!
//! Keyrail reads only PodListeners. The other kinds are here for clusters that test without that operator.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The addresses of one Pod's listener volumes. Its name is `pod-` and the Pod's UID.
#[derive(Clone, Debug, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "listeners.stackable.tech",
    version = "v1alpha1",
    kind = "PodListeners",
    plural = "podlisteners",
    namespaced
)]
pub struct PodListenersSpec {
    /// By volume name.
    pub listeners: BTreeMap<String, PodListener>,
}

pub const POD_LISTENERS_PREFIX: &str = "pod-";

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PodListener {
    pub scope: ListenerScope,
    /// Unset until the addresses are known.
    pub ingress_addresses: Option<Vec<Ingress>>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub enum ListenerScope {
    Node,
    Cluster,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Ingress {
    pub address: String,
    pub address_type: AddressType,
    pub ports: BTreeMap<String, i32>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub enum AddressType {
    Hostname,
    #[serde(rename = "IP")]
    Ip,
}

/// A set of Pods that is exposed in the way of a ListenerClass.
#[derive(Clone, Debug, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "listeners.stackable.tech",
    version = "v1alpha1",
    kind = "Listener",
    status = "ListenerStatus",
    namespaced
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct ListenerSpec {
    pub class_name: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct ListenerStatus {
    pub ingress_addresses: Option<Vec<Ingress>>,
}

/// A way to expose Pods.
#[derive(Clone, Debug, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "listeners.stackable.tech",
    version = "v1alpha1",
    kind = "ListenerClass",
    plural = "listenerclasses"
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct ListenerClassSpec {
    pub service_type: ServiceType,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ServiceType {
    NodePort,
    LoadBalancer,
    #[serde(rename = "ClusterIP")]
    ClusterIp,
}
