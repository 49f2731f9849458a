//! What both drivers share.

use std::sync::Arc;

use keyrail_bus::Bus;
use keyrail_node::{events::Events, limits::Limits, pods::Pods, token::TokenFile};
use keyrail_runtime::CancellationToken;
use keyrail_volume::ObjectName;
use kube::Client;

use crate::metrics::MountMetrics;

pub struct Context {
    pub node: ObjectName,
    pub client: Client,
    pub bus: Bus,
    pub token: TokenFile,
    pub limits: Arc<Limits>,
    pub pods: Pods,
    pub events: Events,
    pub metrics: MountMetrics,
    /// Whether the component `reload` is installed.
    pub sends_signals: bool,
    pub stop: CancellationToken,
}
