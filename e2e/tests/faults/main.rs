//! Outages, overload and odd settings that disturb no other test. Most have a NATS, issuers and a
//! node of their own.
#![cfg(test)]

mod api_server;
mod deletion;
mod discretion;
mod expiry;
mod issuer_start;
mod longevity;
mod overload;
mod records;
mod tenants;
mod traces;

use keyrail_e2e::{FakeNode, Mount, Options, OwnServers, PodSpec, Sandbox};
use serde_json::Value;

const LIFETIME: &str = "backend.autotls.cert.lifetime";
const LISTENER: (&str, &str) = ("scope", "listener-volume=listener");

/// A namespace, a bus, and a node on it. The test starts the issuers and resolvers.
struct Scene {
    node: FakeNode,
    servers: OwnServers,
    sandbox: Sandbox,
}

impl Scene {
    /// `flags` are csi-node's.
    async fn new(flags: &[&str]) -> Self {
        let sandbox = Sandbox::new().await;
        let servers = OwnServers::new(&sandbox).await;
        let mut node = servers.node().await;
        node.start_driver_with(flags).await;
        Self {
            node,
            servers,
            sandbox,
        }
    }

    async fn place(&self, pod: PodSpec) -> Value {
        self.sandbox.create(pod.on(&self.node.name)).await
    }

    /// Places a Pod with a listener, and returns it with its volume `tls`.
    async fn with_listener(&self, name: &str) -> (Value, Mount) {
        let pod = PodSpec::new(name).with_listener().claim("tls", &[LISTENER]);
        let pod = self.place(pod).await;
        let mount = self.node.mount(&pod, "tls");
        (pod, mount)
    }

    /// Places a Pod, and returns its volume `tls` once that is published.
    async fn publish(&self, name: &str, options: Options<'_>) -> Mount {
        let pod = self.place(PodSpec::new(name).inline("tls", options)).await;
        let mount = self.node.mount(&pod, "tls");
        mount.publish().await;
        mount
    }
}
