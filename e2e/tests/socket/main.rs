//! csi-node processes of the tests' own, called on their sockets, against the real API server, bus
//! and issuer.
#![cfg(test)]

mod annotations;
mod authorities;
mod classes;
mod copies;
mod defaults;
mod deletion;
mod election;
mod foreign_nats;
mod identity;
mod isolation;
mod lifecycle;
mod limits;
mod losses;
mod mistakes;
mod node_name;
mod options;
mod pkcs12;
mod policy;
mod renewal;
mod restores;
mod rotation;
mod search;
mod supplied_cas;
mod tenants;
mod trust;
mod verifiers;

use keyrail_e2e::{FakeNode, Mount, Options, PodSpec, Sandbox};
use serde_json::Value;

const LIFETIME: &str = "backend.autotls.cert.lifetime";
const NO_JITTER: (&str, &str) = ("backend.autotls.cert.jitter-factor", "0");

/// A node, and a namespace for its Pods.
struct Scene {
    node: FakeNode,
    sandbox: Sandbox,
}

impl Scene {
    async fn new() -> Self {
        let sandbox = Sandbox::new().await;
        Self {
            node: FakeNode::start(&sandbox.cluster).await,
            sandbox,
        }
    }

    /// Puts the Pod on the node, and returns it with its volume `tls`.
    async fn place(&self, pod: PodSpec) -> (Value, Mount) {
        let pod = self.sandbox.create(pod.on(&self.node.name)).await;
        let mount = self.node.mount(&pod, "tls");
        (pod, mount)
    }

    async fn inline(&self, options: Options<'_>) -> (Value, Mount) {
        self.place(PodSpec::new(keyrail_e2e::unique("pod")).inline("tls", options))
            .await
    }

    async fn claim(&self, options: Options<'_>) -> (Value, Mount) {
        self.place(PodSpec::new(keyrail_e2e::unique("pod")).claim("tls", options))
            .await
    }

    /// Like [`Self::inline`], in another namespace.
    async fn inline_in(&self, other: &Sandbox, options: Options<'_>) -> (Value, Mount) {
        let pod = PodSpec::new(keyrail_e2e::unique("pod")).inline("tls", options);
        let pod = other.create(pod.on(&self.node.name)).await;
        let mount = self.node.mount(&pod, "tls");
        (pod, mount)
    }

    /// A class whose CA is a Secret with these keys.
    async fn supplied(&self, keys: Value) -> String {
        let (secret, mut spec) = (keyrail_e2e::unique("ca"), self.sandbox.auto_tls(false));
        self.sandbox.put_secret(&secret, Value::Null, keys).await;
        spec["backend"]["autoTls"]["ca"]["secret"]["name"] = secret.into();
        spec["backend"]["autoTls"]["ca"]["keyGeneration"] =
            serde_json::json!({"ecdsa": {"curve": "P-384"}});
        self.sandbox.class(spec).await
    }

    /// A Pod whose volume needs the addresses of a listener.
    async fn listening(&self, name: &str, class: &str) -> (Value, Mount) {
        let options = [
            ("class", class),
            ("scope", "service=web,listener-volume=listener"),
        ];
        self.place(PodSpec::new(name).with_listener().claim("tls", &options))
            .await
    }
}
