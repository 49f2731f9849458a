//! What all of a node's sockets share.

use std::sync::Arc;

use keyrail_node::issuer::IssuerClient;
use prometheus_client::metrics::{counter::Counter, family::Family};

use crate::{limits::Limits, svid::SharedBundles};

pub struct Context {
    pub node: Arc<keyrail_node::context::Context>,
    pub issuer: IssuerClient,
    /// On what Pods do with their sockets.
    pub limits: Limits,
    pub bundles: SharedBundles,
    pub metrics: Metrics,
}

type Label = [(&'static str, &'static str); 1];

pub struct Metrics {
    pub x509_svids: Family<Label, Counter>,
    pub jwt_svids: Family<Label, Counter>,
    pub refusals: Family<Label, Counter>,
}

impl Metrics {
    pub fn new(metrics: &keyrail_runtime::Metrics) -> Self {
        let counters = |name, help| metrics.add(name, help, Family::default());
        Self {
            x509_svids: counters("x509_svids", "Attempts to get an X.509-SVID, by outcome"),
            jwt_svids: counters("jwt_svids", "JWT-SVIDs given to Pods, by source"),
            refusals: counters(
                "socket_refusals",
                "Calls and connections that were refused, by kind",
            ),
        }
    }
}
