//! The backends that ask someone else: a real MIT KDC, a real Samba domain controller, and a
//! stand-in for cert-manager.
#![cfg(test)]

mod active_directory;
mod cert_manager;
mod issuing;
mod mit;
mod realm;
mod requester;
mod signer;

use keyrail_e2e::{FakeNode, Mount, Options, PodSpec, Sandbox, kinds::CLASS};
use serde_json::{Value, json};

/// A node, a namespace for its Pods, and a class for their volumes.
struct Scene {
    node: FakeNode,
    sandbox: Sandbox,
    class: String,
}

impl Scene {
    async fn new(sandbox: Sandbox, backend: Value) -> Self {
        let class = sandbox.class(json!({"backend": backend})).await;
        Self {
            node: FakeNode::start(&sandbox.cluster).await,
            sandbox,
            class,
        }
    }

    fn options<'a>(&'a self, options: Options<'a>) -> Vec<(&'a str, &'a str)> {
        [&[("class", self.class.as_str())], options].concat()
    }

    /// Puts the Pod on the node, and returns it with its volume `data`.
    async fn place(&self, pod: PodSpec) -> (Value, Mount) {
        let pod = self.sandbox.create(pod.on(&self.node.name)).await;
        let mount = self.node.mount(&pod, "data");
        (pod, mount)
    }

    async fn inline(&self, name: &str, options: Options<'_>) -> (Value, Mount) {
        self.place(PodSpec::new(name).inline("data", &self.options(options)))
            .await
    }

    async fn change_class(&self, backend: Value) {
        let classes = self.sandbox.cluster.all(CLASS);
        classes
            .patch(&self.class, json!({"spec": {"backend": backend}}))
            .await;
        let is_seen = |it: &Value| {
            it["status"]["conditions"][0]["observedGeneration"] == it["metadata"]["generation"]
        };
        classes.until(&self.class, "to be seen", is_seen).await;
    }

    fn service(&self, name: &str) -> String {
        format!("{name}.{}.svc.cluster.local", self.sandbox.namespace)
    }
}
