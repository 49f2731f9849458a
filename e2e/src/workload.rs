//! Keyrail's own Pods in the dev cluster, and ways to disturb them.

use std::fs;

use kube::api::ListParams;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::{
    Cluster, Objects, SYSTEM, is_ready,
    kinds::{DAEMON_SET, DEPLOYMENT, POD, STATEFUL_SET},
    name, text, uid, unique, until,
};

pub struct Workload {
    cluster: Cluster,
    pub name: String,
}

impl Workload {
    pub fn new(cluster: &Cluster, name: &str) -> Self {
        Self {
            cluster: cluster.clone(),
            name: name.to_owned(),
        }
    }

    /// All that are installed.
    pub async fn all(cluster: &Cluster) -> Vec<Self> {
        let mut all = Vec::new();
        for kind in [DEPLOYMENT, STATEFUL_SET, DAEMON_SET] {
            all.extend(
                cluster
                    .within(SYSTEM, kind)
                    .list()
                    .await
                    .iter()
                    .map(|it| Self::new(cluster, name(it))),
            );
        }
        all
    }

    pub fn controllers(&self) -> Objects {
        let kind = match self.name.as_str() {
            "csi-node" | "node-authorizer" | "workload-api" => DAEMON_SET,
            "nats" => STATEFUL_SET,
            _ => DEPLOYMENT,
        };
        self.cluster.within(SYSTEM, kind)
    }

    pub async fn pods(&self) -> Vec<Value> {
        self.try_pods().await.unwrap()
    }

    pub async fn try_pods(&self) -> Result<Vec<Value>, keyrail_kube::CallError> {
        let labelled =
            ListParams::default().labels(&format!("app.kubernetes.io/name={}", self.name));
        self.cluster.within(SYSTEM, POD).try_list(&labelled).await
    }

    /// The logs of the Pods that run now.
    pub async fn logs(&self) -> String {
        let mut logs = String::new();
        for pod in self.pods().await {
            logs += &self
                .cluster
                .within(SYSTEM, POD)
                .logs(name(&pod))
                .await
                .unwrap_or_default();
        }
        logs
    }

    /// Waits for a log line that has all of `words`, and returns it.
    pub async fn log_line(&self, words: &[&str]) -> String {
        crate::eventually(&format!("{} to log {words:?}", self.name), async || {
            let logs = self.logs().await;
            let line = logs
                .lines()
                .find(|line| words.iter().all(|word| line.contains(word)));
            line.map(str::to_owned)
                .ok_or_else(|| anyhow::anyhow!("it has not"))
        })
        .await
    }

    pub async fn scale(&self, replicas: usize) {
        self.controllers()
            .patch(&self.name, json!({"spec": {"replicas": replicas}}))
            .await;
        self.until_settled().await;
    }

    /// As `kubectl rollout restart`, to the end.
    pub async fn roll(&self) {
        self.roll_to(json!({})).await;
    }

    /// The same, with `spec` laid over the workload's own.
    pub(crate) async fn roll_to(&self, mut spec: Value) {
        spec["template"]["metadata"] =
            json!({"annotations": {"kubectl.kubernetes.io/restartedAt": unique("test")}});
        self.controllers()
            .patch(&self.name, json!({"spec": spec}))
            .await;
        self.until_settled().await;
    }

    /// Deletes all its Pods at once, which is quicker than a roll, and waits for the new ones.
    pub async fn replace(&self) {
        let pods = self.cluster.within(SYSTEM, POD);
        for pod in self.pods().await {
            pods.delete(name(&pod)).await;
        }
        self.until_settled().await;
    }

    /// The parts of its `spec` that tests change.
    pub(crate) async fn settings(&self) -> Value {
        let spec = self.controllers().get(&self.name).await["spec"].take();
        let containers = &spec["template"]["spec"]["containers"];
        json!({"replicas": spec["replicas"], "template": {"spec": {"containers": containers}}})
    }

    /// Sets or removes a variable, which rolls the Pods. It does not wait for them.
    pub async fn set_variable(&self, variable: &str, value: Option<&str>) {
        self.edit_container(|container| {
            let variables = container["env"].as_array_mut().unwrap();
            variables.retain(|entry| entry["name"] != variable);
            variables.extend(value.map(|value| json!({"name": variable, "value": value})));
        })
        .await;
    }

    /// The same for the image's tag.
    pub async fn set_tag(&self, tag: &str) {
        self.edit_container(|it| {
            it["image"] = format!("{}:{tag}", text(&it["image"]).rsplit_once(':').unwrap().0).into()
        })
        .await;
    }

    async fn edit_container(&self, edit: impl FnOnce(&mut Value)) {
        let mut containers =
            self.controllers().get(&self.name).await["spec"]["template"]["spec"]["containers"]
                .take();
        edit(&mut containers[0]);
        self.controllers()
            .patch(
                &self.name,
                json!({"spec": {"template": {"spec": {"containers": containers}}}}),
            )
            .await;
    }

    /// Waits until exactly the wanted Pods exist, and all are current and ready.
    pub async fn until_settled(&self) {
        until(&format!("{} to settle", self.name), async || {
            let (controller, pods) = (self.controllers().get(&self.name).await, self.pods().await);
            let status = &controller["status"];
            let count = |one: &Value, other: &Value| one.as_u64().or(other.as_u64()).unwrap_or(0);
            let wanted = count(
                &controller["spec"]["replicas"],
                &status["desiredNumberScheduled"],
            );
            status["observedGeneration"] == controller["metadata"]["generation"]
                && count(
                    &status["updatedReplicas"],
                    &status["updatedNumberScheduled"],
                ) == wanted
                && pods.len() as u64 == wanted
                && pods
                    .iter()
                    .all(|pod| is_ready(pod) && pod["metadata"]["deletionTimestamp"].is_null())
        })
        .await;
    }

    pub async fn freeze(&self) -> Frozen {
        Frozen::new(self.pods().await.iter().map(Self::process_of).collect())
    }

    /// The value of one series in each Pod's metrics.
    pub async fn metric(&self, series: &str) -> Vec<f64> {
        let mut values = Vec::new();
        for pod in self.pods().await {
            let page = crate::http_get(&Self::admin_address(&pod), "/metrics").await;
            values.push(crate::measure::series(&page.unwrap_or_default(), series));
        }
        values
    }

    pub fn admin_address(pod: &Value) -> String {
        let mut ports = pod["spec"]["containers"][0]["ports"]
            .as_array()
            .into_iter()
            .flatten();
        let admin = ports.find(|port| port["name"] == "admin");
        let port = admin
            .and_then(|it| it["containerPort"].as_u64())
            .unwrap_or(8080);
        format!("{}:{port}", text(&pod["status"]["podIP"]))
    }

    /// The main process of one of the dev cluster's Pods. The cluster has a PID namespace of its
    /// own.
    pub fn process_of(pod: &Value) -> Pid {
        Self::running_process_of(pod).unwrap_or_else(|| panic!("Pod {} has no process", uid(pod)))
    }

    pub fn running_process_of(pod: &Value) -> Option<Pid> {
        let container = pod["status"]["containerStatuses"][0]["containerID"]
            .as_str()?
            .trim_start_matches("containerd://");
        let pids = fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let is_inside = |pid: &i32| {
            fs::read_to_string(format!("/proc/{pid}/cgroup")).is_ok_and(|it| it.contains(container))
        };
        Pid::from_raw(pids.filter(is_inside).min()?)
    }
}

/// Stopped processes, which go on when this is dropped.
pub struct Frozen(Vec<Pid>);

impl Frozen {
    pub fn new(processes: Vec<Pid>) -> Self {
        processes
            .iter()
            .for_each(|pid| kill_process(*pid, Signal::STOP).unwrap());
        Self(processes)
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        for pid in &self.0 {
            let _ = kill_process(*pid, Signal::CONT);
        }
    }
}
