//! What all of a node's sockets share.

use std::sync::Arc;

use keyrail_bus::Bus;
use keyrail_node::{events::Events, issuer::IssuerClient, pods::Pods, rounds::Rounds};
use keyrail_runtime::{CancellationToken, seconds_histogram};
use keyrail_volume::ObjectName;
use prometheus_client::metrics::{counter::Counter, family::Family, histogram::Histogram};

use crate::{limits::Limits, svid::SharedBundles};

pub struct Context {
    pub node: ObjectName,
    pub pods: Pods,
    pub bus: Bus,
    pub issuer: IssuerClient,
    pub rounds: Rounds,
    /// On the kubelet's calls, and on questions for the issuer.
    pub node_limits: Arc<keyrail_node::limits::Limits>,
    /// On what Pods do with their sockets.
    pub limits: Limits,
    pub bundles: SharedBundles,
    pub events: Events,
    pub metrics: Metrics,
    pub stop: CancellationToken,
}

type Label = [(&'static str, &'static str); 1];

pub struct Metrics {
    pub mounts: Family<Label, Histogram, fn() -> Histogram>,
    pub x509_svids: Family<Label, Counter>,
    pub jwt_svids: Family<Label, Counter>,
    pub refusals: Family<Label, Counter>,
}

impl Metrics {
    pub fn new(metrics: &keyrail_runtime::Metrics) -> Self {
        let histograms = Family::new_with_constructor(seconds_histogram as fn() -> Histogram);
        let counters = |name, help| metrics.add(name, help, Family::default());
        Self {
            mounts: metrics.add(
                "socket_mount_seconds",
                "NodePublishVolume calls, by outcome",
                histograms,
            ),
            x509_svids: counters("x509_svids", "Attempts to get an X.509-SVID, by outcome"),
            jwt_svids: counters("jwt_svids", "JWT-SVIDs given to Pods, by source"),
            refusals: counters(
                "socket_refusals",
                "Calls and connections that were refused, by kind",
            ),
        }
    }
}
