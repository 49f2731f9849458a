//! The objects of Stackable's listener-operator, which exposes Pods and reports their addresses.
//!
//! Keyrail reads PodListeners and Listeners for the addresses of the scope `listener-volume`. For
//! k8sSearch, the issuer also reads ListenerClasses, to learn whether a listener is a NodePort. The
//! CRDs made from these types are for clusters that test without that operator.

use std::collections::BTreeMap;

use keyrail_volume::address::Address;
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
#[kube(doc = "The addresses at which one Pod is reached through its listener volumes.")]
pub struct PodListenersSpec {
    /// The Pod's listeners, by the name of their volume.
    pub listeners: BTreeMap<String, PodListener>,
}

/// The annotation on a listener volume's claim that names its Listener. Without it, the Listener has
/// the claim's name.
pub const NAME_ANNOTATION: &str = "listeners.stackable.tech/listener-name";
/// The annotation on a listener volume's claim that names its ListenerClass.
pub const CLASS_ANNOTATION: &str = "listeners.stackable.tech/listener-class";

/// What comes before the Pod's UID in the name of its PodListeners.
pub const POD_LISTENERS_PREFIX: &str = "pod-";

/// How a Pod is reached through one listener volume.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PodListener {
    /// Whether the addresses belong to the Pod's `Node`, or are the same across the `Cluster`.
    pub scope: ListenerScope,
    /// Where the Pod is reached. Unset until the addresses are known.
    pub ingress_addresses: Option<Vec<Ingress>>,
}

/// Whether a listener's addresses depend on the Pod's node.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[expect(missing_docs, reason = "the variants are listener-operator's own")]
pub enum ListenerScope {
    Node,
    Cluster,
}

/// One address of a listener.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Ingress {
    /// A host name or an IP address.
    pub address: String,
    /// Which of the two `address` is.
    pub address_type: AddressType,
    /// The port numbers at this address, by name.
    pub ports: BTreeMap<String, i32>,
}

impl Ingress {
    /// The address, if a certificate can hold it.
    pub fn parse(&self) -> Option<Address> {
        match self.address_type {
            AddressType::Hostname => Address::host_name(&self.address),
            AddressType::Ip => self.address.trim().parse().ok().map(Address::Ip),
        }
    }
}

/// Whether an address is a host name or an IP address.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[expect(missing_docs, reason = "the variants are listener-operator's own")]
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
#[kube(doc = "Exposes a set of Pods, and reports their addresses.")]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct ListenerSpec {
    /// The ListenerClass that says how the Pods are exposed.
    pub class_name: Option<String>,
}

/// What listener-operator reports of a Listener.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct ListenerStatus {
    /// Where the Listener is reached. Unset until the addresses are known.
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
#[kube(doc = "A way to expose Pods, which Listeners ask for by name.")]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct ListenerClassSpec {
    /// The type of Service that exposes the Pods.
    pub service_type: ServiceType,
}

/// The `spec.type` of a Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[expect(missing_docs, reason = "the variants are Kubernetes' own")]
pub enum ServiceType {
    NodePort,
    LoadBalancer,
    #[serde(rename = "ClusterIP")]
    ClusterIp,
}
