//! Classes whose root key is in a real Vault.
#![cfg(test)]

mod access;
mod faults;
mod moves;
mod records;

use keyrail_e2e::{PodSpec, Sandbox, Volume, kinds::CLASS, unique, vault::Vault};
use serde_json::{Value, json};

/// A Vault, and a class under it.
struct Scene {
    sandbox: Sandbox,
    vault: Vault,
    class: String,
}

impl Scene {
    /// The class's `ca.vault` has `settings` beside what it must have.
    async fn new(settings: Value) -> Self {
        let sandbox = Sandbox::new().await;
        let vault = Vault::start(&sandbox).await;
        let mut spec = vault.spec();
        spec.as_object_mut()
            .unwrap()
            .extend(settings.as_object().unwrap().clone());
        let ca = json!({"ca": {"autoGenerate": false, "vault": spec}});
        let class = sandbox.quick_class(ca).await;
        sandbox.until_class(&class, "Serving").await;
        Self {
            sandbox,
            vault,
            class,
        }
    }

    /// Merges `settings` into the class's `ca.vault`.
    async fn change(&self, settings: Value) {
        let patch = json!({"spec": {"backend": {"autoTls": {"ca": {"vault": settings}}}}});
        self.sandbox
            .cluster
            .all(CLASS)
            .patch(&self.class, patch)
            .await;
    }

    /// Runs a new Pod, whose certificate must verify.
    async fn mount(&self) -> (Value, Volume) {
        let options = [("class", &*self.class), ("scope", "service=web")];
        let pod = PodSpec::new(unique("web")).inline("tls", &options);
        let pod = self
            .sandbox
            .until_ready(&self.sandbox.create(pod).await)
            .await;
        let volume = Volume::of(&pod, "tls");
        volume.check().unwrap();
        (pod, volume)
    }
}
