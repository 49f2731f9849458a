//! A store, its class, and a node with a provider.

use std::{fs, os::unix::net::UnixStream, path::PathBuf, process::Command};

use base64::prelude::{BASE64_STANDARD, Engine};
use keyrail_api::secrets_store::{DRIVER, REFRESH_ANNOTATION};
use keyrail_e2e::{
    FakeNode, Mount, Objects, PodSpec, Process, Sandbox,
    kinds::{Kind, SECRET},
    text, unique, until,
};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const CLASS: Kind = keyrail_e2e::kinds::PROVIDER_CLASS;
pub const STATUS: Kind = Kind(
    "secrets-store.csi.x-k8s.io/v1",
    "SecretProviderClassPodStatus",
    "secretproviderclasspodstatuses",
);
pub const STYLES: [&str; 2] = ["answer", "itself"];

/// What `test-provider` reads. At first it has one object, `password`, which is `first`.
pub struct Store(pub TempDir);

impl Store {
    pub fn new() -> Self {
        let store = Self(TempDir::new().unwrap());
        store.put("password", "first");
        store
    }

    pub fn put(&self, name: &str, content: impl AsRef<[u8]>) {
        keyrail_e2e::syncs::put(self.0.path(), name, content);
    }

    pub fn remove(&self, name: &str) {
        fs::remove_file(self.0.path().join(name)).unwrap();
    }

    pub fn requests(&self) -> Vec<Value> {
        let lines = fs::read_to_string(self.0.path().join(".requests")).unwrap_or_default();
        lines
            .lines()
            .filter_map(|line| serde_json::from_str(line).ok())
            .collect()
    }

    pub async fn until_asked(&self, times: usize) {
        let wanted = self.requests().len() + times;
        until("the provider to be asked", async || {
            self.requests().len() >= wanted
        })
        .await;
    }

    pub fn class(&self, provider: &str, secret_objects: Value) -> Value {
        json!({"spec": {"provider": provider, "parameters": {"store": self.0.path()}, "secretObjects": secret_objects}})
    }
}

/// An entry of `secretObjects`, from pairs of key and file.
pub fn synced(name: &str, type_: &str, keys: &[(&str, &str)]) -> Value {
    let data: Vec<_> = keys
        .iter()
        .map(|(key, file)| json!({"key": key, "objectName": file}))
        .collect();
    json!({"secretName": name, "type": type_, "labels": {"team": "a"}, "data": data})
}

pub fn value(secret: &Value, key: &str) -> String {
    String::from_utf8(BASE64_STANDARD.decode(text(&secret["data"][key])).unwrap()).unwrap()
}

/// A Pod with the volume `store`.
pub fn consumer(name: &str, attributes: Value) -> PodSpec {
    PodSpec::new(name).volume(
        "store",
        "csi",
        json!({"driver": DRIVER, "readOnly": true, "volumeAttributes": attributes}),
    )
}

pub async fn ask_for_refresh(objects: &Objects, name: &str) {
    objects
        .patch(
            name,
            json!({"metadata": {"annotations": {REFRESH_ANNOTATION: unique("now")}}}),
        )
        .await;
}

pub struct Scene {
    pub provider: Option<Process>,
    pub node: FakeNode,
    pub sandbox: Sandbox,
    pub store: Store,
}

impl Scene {
    /// With the class `app`.
    pub async fn new(secret_objects: Value) -> Self {
        let (sandbox, store) = (Sandbox::new().await, Store::new());
        sandbox
            .objects(CLASS)
            .create("app", store.class("test", secret_objects))
            .await;
        let mut scene = Self {
            provider: None,
            node: FakeNode::without_driver(&sandbox.cluster).await,
            sandbox,
            store,
        };
        scene.start_provider("second").await;
        scene.start_driver().await;
        scene
    }

    fn directory(&self, name: &str) -> PathBuf {
        self.node.root.path().join(name)
    }

    fn socket(&self) -> PathBuf {
        self.directory("plugins").join(DRIVER).join("csi.sock")
    }

    pub async fn start_driver(&mut self) {
        self.start_driver_with(&[]).await;
    }

    pub async fn start_driver_with(&mut self, more: &[&str]) {
        let directories = format!(
            "{}, {}",
            self.directory("first").display(),
            self.directory("second").display()
        );
        let usual = [
            "--secrets-store",
            "--provider-dirs",
            &directories,
            "--check-every",
            "1s",
        ];
        self.node.start_driver_with(&[&usual, more].concat()).await;
        let is_up = || {
            UnixStream::connect(self.socket()).is_ok()
                && self
                    .node
                    .driver()
                    .log()
                    .contains("SecretProviderClasses: ready")
        };
        until("the driver to listen", async || is_up()).await;
    }

    pub async fn start_provider(&mut self, directory: &str) {
        let (directory, mut command) = (self.directory(directory), Command::new("test-provider"));
        fs::create_dir_all(&directory).unwrap();
        command.arg(directory.join("test.sock"));
        self.provider = Some(Process::start(command, &directory.join("log")));
        until("the provider to listen", async || {
            UnixStream::connect(directory.join("test.sock")).is_ok()
        })
        .await;
    }

    pub async fn place(&self, pod: PodSpec) -> (Value, Mount) {
        let pod = self.sandbox.create(pod.on(&self.node.name)).await;
        let mut mount = Mount::new(self.node.root.path(), &self.socket(), &pod, "store");
        mount.request.readonly = true;
        (pod, mount)
    }

    /// A Pod of the class `app`, whose files the provider writes in `style`.
    pub async fn pod(&self, name: &str, style: &str) -> (Value, Mount) {
        self.place(consumer(
            name,
            json!({"secretProviderClass": "app", "style": style}),
        ))
        .await
    }

    pub async fn rotate(&self, interval: &str) {
        let annotations = json!({"keyrail.dev/rotation-interval": interval});
        self.classes()
            .patch("app", json!({"metadata": {"annotations": annotations}}))
            .await;
    }

    pub fn classes(&self) -> Objects {
        self.sandbox.objects(CLASS)
    }

    pub fn secrets(&self) -> Objects {
        self.sandbox.objects(SECRET)
    }

    pub fn records(&self) -> usize {
        fs::read_dir(self.socket().with_file_name("volumes"))
            .unwrap()
            .count()
    }

    pub fn assert_nothing_is_left(&self, mount: &Mount) {
        assert!(mount.volume.mounts().is_empty() && !mount.volume.0.exists());
        assert_eq!(self.records(), 0);
    }
}
