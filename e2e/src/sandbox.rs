use std::{process::Command, sync::Mutex};

use anyhow::Context;
use kube::api::ListParams;
use serde_json::{Value, json};

use crate::{
    Cluster, Objects, PodSpec, SYSTEM,
    cluster::tidy_up,
    condition, eventually, is_ready,
    kinds::{
        CLAIM, CLASS, CONFIG_MAP, EVENT, Kind, NAMESPACE, PERSISTENT_VOLUME, POD, POD_LISTENERS,
        SECRET, SERVICE_ACCOUNT,
    },
    name, process, text, uid, unique,
};

/// One test's namespace, and the cluster-wide objects that it made. All go when this is dropped.
pub struct Sandbox {
    pub cluster: Cluster,
    pub namespace: String,
    cluster_wide: Mutex<Vec<(Kind, String)>>,
}

impl Sandbox {
    pub async fn new() -> Self {
        let sandbox = Self {
            cluster: Cluster::as_admin().await,
            namespace: unique("test"),
            cluster_wide: Mutex::default(),
        };
        sandbox
            .create_cluster_wide(NAMESPACE, &sandbox.namespace, json!({}))
            .await;
        sandbox
            .objects(SERVICE_ACCOUNT)
            .until("default", "to be made", |_| true)
            .await;
        sandbox
    }

    pub fn objects(&self, kind: Kind) -> Objects {
        self.cluster.within(&self.namespace, kind)
    }

    pub fn pods(&self) -> Objects {
        self.objects(POD)
    }

    pub async fn create_cluster_wide(&self, kind: Kind, name: &str, object: Value) -> Value {
        self.cluster_wide
            .lock()
            .unwrap()
            .push((kind, name.to_owned()));
        self.cluster.all(kind).create(name, object).await
    }

    /// Creates a SecretClass, and returns its name.
    pub async fn class(&self, spec: Value) -> String {
        name(
            &self
                .create_cluster_wide(CLASS, &unique("class"), json!({"spec": spec}))
                .await,
        )
        .to_owned()
    }

    /// The `spec` of an autoTls class whose CA is the Secret `ca` here.
    pub fn auto_tls(&self, generate: bool) -> Value {
        let secret = json!({"name": "ca", "namespace": self.namespace});
        json!({"backend": {"autoTls": {"ca": {"secret": secret, "autoGenerate": generate}}}})
    }

    /// Creates a class with a generated P-256 CA, with `more` laid over its `autoTls`, and returns
    /// its name.
    pub async fn quick_class(&self, more: Value) -> String {
        let mut spec = self.auto_tls(true);
        spec["backend"]["autoTls"]["ca"]["keyGeneration"] = json!({"ecdsa": {"curve": "P-256"}});
        lay_over(&mut spec["backend"]["autoTls"], more);
        self.class(spec).await
    }

    /// Waits until the class's condition, for its present spec, has this reason. Returns the
    /// condition.
    pub async fn until_class(&self, class: &str, reason: &str) -> Value {
        let has_reason = |it: &Value| {
            let ready = &it["status"]["conditions"][0];
            ready["reason"] == reason && ready["observedGeneration"] == it["metadata"]["generation"]
        };
        let classes = self.cluster.all(CLASS);
        let mut class = classes
            .until(class, &format!("to be {reason}"), has_reason)
            .await;
        class["status"]["conditions"][0].take()
    }

    /// The same for a condition of another type.
    pub async fn until_condition(&self, class: &str, kind: &str, reason: &str) -> Value {
        let holds = |it: &Value| {
            let found = condition(it, kind);
            found["reason"] == reason && found["observedGeneration"] == it["metadata"]["generation"]
        };
        let (classes, what) = (self.cluster.all(CLASS), format!("to have {kind} {reason}"));
        condition(&classes.until(class, &what, holds).await, kind).clone()
    }

    /// Creates a k8sSearch class and its one Secret, which `put_source` changes.
    pub async fn copying_class(&self, keys: Value) -> String {
        let class = self
            .class(json!({"backend": {"k8sSearch": {"searchNamespace": {"pod": {}}}}}))
            .await;
        self.put_source(&class, keys).await;
        class
    }

    pub async fn put_source(&self, class: &str, keys: Value) {
        self.put_secret(class, json!({"secrets.stackable.tech/class": class}), keys)
            .await;
    }

    /// Waits until the Pod's log is `lines`.
    pub async fn until_logged(&self, pod: &Value, container: &str, lines: &[&str]) {
        eventually(
            &format!("container {container} to log {lines:?}"),
            async || {
                let log = process::kubectl(&format!(
                    "logs -n {} {} -c {container}",
                    self.namespace,
                    name(pod)
                ))?;
                anyhow::ensure!(log.lines().eq(lines.iter().copied()), "its log is {log:?}");
                Ok(())
            },
        )
        .await;
    }

    /// Creates a Secret, or replaces its keys.
    pub async fn put_secret(&self, name: &str, labels: Value, text: Value) {
        let secret = json!({"metadata": {"labels": labels}, "data": null, "stringData": text});
        if self
            .objects(SECRET)
            .try_create(name, secret.clone())
            .await
            .is_err()
        {
            self.objects(SECRET).patch(name, secret).await;
        }
    }

    pub async fn create(&self, pod: PodSpec) -> Value {
        self.pods().create(&pod.name, pod.manifest).await
    }

    pub async fn until_ready(&self, pod: &Value) -> Value {
        eventually(&format!("Pod {} to be ready", name(pod)), async || {
            let current = self.pods().try_get(name(pod)).await?;
            anyhow::ensure!(
                is_ready(&current),
                "its Events are {:#?}",
                self.events(pod).await
            );
            Ok(current)
        })
        .await
    }

    /// Runs a script in the Pod, as its user, and returns the output.
    pub fn exec(&self, pod: &Value, script: &str) -> anyhow::Result<String> {
        process::output(Command::new("kubectl").args([
            "exec",
            "-n",
            &self.namespace,
            name(pod),
            "--",
            "sh",
            "-ec",
            script,
        ]))
    }

    /// The reason and message of each Event about `object`.
    pub async fn events(&self, object: &Value) -> Vec<(String, String)> {
        let about = ListParams::default().fields(&format!("involvedObject.uid={}", uid(object)));
        let events = self.objects(EVENT).try_list(&about).await.unwrap();
        events
            .iter()
            .map(|event| {
                (
                    text(&event["reason"]).to_owned(),
                    text(&event["message"]).to_owned(),
                )
            })
            .collect()
    }

    /// The kubelet's complaints about the Pod's volumes.
    ///
    /// The API server may refuse a node the claim or token of a Pod that it has only just been
    /// given. The kubelet then tries again, and no driver has a part in it.
    pub async fn mount_failures(&self, pod: &Value) -> Vec<String> {
        let failures = self
            .events(pod)
            .await
            .into_iter()
            .filter(|(reason, _)| reason == "FailedMount");
        failures
            .map(|(_, message)| message)
            .filter(|it| !it.contains("no relationship found between node"))
            .collect()
    }

    /// Waits for an Event with this reason whose message has all of `words`, and returns the
    /// message.
    pub async fn event(&self, object: &Value, reason: &str, words: &[&str]) -> String {
        eventually(
            &format!("an Event {reason} with {words:?} on {}", name(object)),
            async || {
                let events = self.events(object).await;
                let fits = |event: &&(String, String)| {
                    event.0 == reason && words.iter().all(|word| event.1.contains(word))
                };
                events
                    .iter()
                    .find(fits)
                    .map(|event| event.1.clone())
                    .with_context(|| format!("there are only {events:#?}"))
            },
        )
        .await
    }

    /// Waits until the object is told that its class does not allow something, and runs the command
    /// that the Event gives.
    pub async fn allow_as_told(&self, object: &Value, words: &[&str]) {
        let words = [words, &["can run: kubectl patch"]].concat();
        process::run_advice(&self.event(object, "NotAllowed", &words).await);
    }

    /// Stands in for listener-operator's volumes: a bound claim `listener` that the kubelet can
    /// mount.
    pub async fn provide_listener_claim(&self) {
        let volume = json!({
            "capacity": {"storage": "1"},
            "accessModes": ["ReadWriteMany"],
            "hostPath": {"path": "/run/keyrail-listener", "type": "DirectoryOrCreate"},
            "claimRef": {"namespace": self.namespace, "name": "listener"},
        });
        self.create_cluster_wide(PERSISTENT_VOLUME, &self.namespace, json!({"spec": volume}))
            .await;
        self.cluster
            .all(PERSISTENT_VOLUME)
            .until(&self.namespace, "to be seen", |it| {
                it["status"]["phase"] == "Available"
            })
            .await;
        let claim = json!({
            "storageClassName": "",
            "accessModes": ["ReadWriteMany"],
            "resources": {"requests": {"storage": "1"}},
        });
        self.objects(CLAIM)
            .create("listener", json!({"spec": claim}))
            .await;
        self.objects(CLAIM)
            .until("listener", "to be bound", |claim| {
                claim["status"]["phase"] == "Bound"
            })
            .await;
    }

    /// Writes or changes the Pod's PodListeners, as listener-operator does for the volume
    /// `listener`.
    pub async fn give_addresses(&self, pod: &Value, addresses: &[&str]) {
        let ingress = |address: &&str| {
            let kind = if address.parse::<std::net::IpAddr>().is_ok() {
                "IP"
            } else {
                "Hostname"
            };
            json!({"address": address, "addressType": kind, "ports": {"https": 443}})
        };
        let listener = json!({"scope": "Cluster", "ingressAddresses": addresses.iter().map(ingress).collect::<Vec<_>>()});
        let (name, object) = (
            format!("pod-{}", uid(pod)),
            json!({"spec": {"listeners": {"listener": listener}}}),
        );
        if self
            .objects(POD_LISTENERS)
            .try_create(&name, object.clone())
            .await
            .is_err()
        {
            self.objects(POD_LISTENERS).patch(&name, object).await;
        }
    }

    /// `<name>.<namespace>.svc.cluster.local`, as OpenSSL lists it among a certificate's names.
    pub fn service_name(&self, name: &str) -> String {
        format!("DNS:{name}.{}.svc.cluster.local", self.namespace)
    }
}

pub fn lay_over(base: &mut Value, more: Value) {
    match more {
        Value::Object(fields) => fields
            .into_iter()
            .for_each(|(key, value)| lay_over(&mut base[key], value)),
        other => *base = other,
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        let made = std::mem::take(self.cluster_wide.get_mut().unwrap());
        let principals =
            ListParams::default().labels(&format!("keyrail.dev/principal-of={}", self.namespace));
        tidy_up(async move |cluster| {
            for (kind, name) in made.iter().rev() {
                cluster.all(*kind).destroy(name).await;
            }
            // Their realm ends with the test, and the next may have the same name.
            cluster
                .within(SYSTEM, CONFIG_MAP)
                .delete_listed(&principals)
                .await;
        });
    }
}
