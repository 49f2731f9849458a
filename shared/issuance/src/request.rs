//! The inputs of [`entitle`](crate::entitle). Never fill them from what a node claims.

use std::{net::IpAddr, sync::Arc};

use keyrail_volume::{
    ObjectName, PodId,
    address::{ClusterDomain, ListenerAddresses},
    options::{Options, Subject},
    scope::Scope,
};

use crate::Neighbours;

/// Who asks, according to the API server. It need not have a volume.
#[derive(Clone, Copy, Debug)]
pub struct Workload<'a> {
    /// The Pod.
    pub pod: &'a PodId,
    /// The name of its ServiceAccount.
    pub service_account: &'a str,
    /// Its `spec.hostname`.
    pub hostname: Option<&'a str>,
    /// Its `spec.subdomain`.
    pub subdomain: Option<&'a str>,
    /// Its IP addresses. It has none until its volumes are mounted.
    pub ips: &'a [IpAddr],
    /// Its `spec.hostNetwork`. Its IP addresses are then its node's.
    pub is_on_host_network: bool,
}

/// Anything that can describe a Pod as a [`Workload`].
pub trait AsWorkload {
    /// The part of it that the rules read.
    fn as_workload(&self) -> Workload<'_>;
}

impl AsWorkload for Workload<'_> {
    fn as_workload(&self) -> Workload<'_> {
        *self
    }
}

impl<T: AsWorkload> AsWorkload for &T {
    fn as_workload(&self) -> Workload<'_> {
        T::as_workload(self)
    }
}

impl<T: AsWorkload> AsWorkload for Box<T> {
    fn as_workload(&self) -> Workload<'_> {
        T::as_workload(self)
    }
}

impl<T: AsWorkload> AsWorkload for Arc<T> {
    fn as_workload(&self) -> Workload<'_> {
        T::as_workload(self)
    }
}

/// The names that a workload asks for. The Pod's author writes all of this, so it is untrusted.
#[derive(Clone, Copy, Debug, Default)]
pub struct NameRequest<'a> {
    /// Whose names: the node's, the Pod's, a Service's or a listener's.
    pub scopes: &'a [Scope],
    /// Further DNS names, which the policy must list.
    pub dns_names: &'a [String],
    /// Whether to add the workload's SPIFFE ID.
    pub spiffe: bool,
    /// Whether to add the Pod's DNS name to the subject.
    pub domain_components: bool,
    /// What the subject says. `None` leaves it to the class.
    pub subject: Option<Subject>,
    /// Whether to add the short forms of Service names. `None` leaves it to the class.
    pub short_names: Option<bool>,
}

impl<'a> From<&'a Options> for NameRequest<'a> {
    fn from(options: &'a Options) -> Self {
        Self {
            scopes: &options.scopes,
            dns_names: &options.dns_names,
            spiffe: options.spiffe,
            domain_components: options.domain_components,
            subject: options.subject,
            short_names: options.short_names,
        }
    }
}

/// What the workload's surroundings are, according to the API server and the listener-resolver.
#[derive(Clone, Copy, Debug)]
pub struct Facts<'a> {
    /// The node that the Pod is on.
    pub node: &'a ObjectName,
    /// That node's addresses. They are needed only for the scopes `node` and `listener-volume`.
    pub node_ips: &'a [IpAddr],
    /// The addresses of the listeners that the scopes name. A tenant may have written them, so they
    /// are checked.
    pub listeners: &'a ListenerAddresses,
    /// What other namespaces have, of all that those addresses could stand for.
    pub neighbours: &'a Neighbours,
    /// The cluster's DNS suffix.
    pub domain: &'a ClusterDomain,
}
