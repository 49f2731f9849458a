//! Nodes with no kubelet, whose drivers' admin pages this process serves.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use axum::{Json, Router, extract::Path, routing::get};
use jiff::{SignedDuration, Timestamp};
use keyrail_api::summary::{CertificateSummary, Sighting, VolumeReport, VolumeSummary};
use keyrail_e2e::{
    NODE1_IP, PodSpec, SYSTEM, Sandbox,
    kinds::{LEASE, NODE, POD},
    uid,
};
use keyrail_volume::options::Renewal;
use serde_json::{Value, json};
use tokio::{net::TcpListener, task::JoinSet};

const ADMIN_PORT: u16 = 8080;
/// Well within the time after which Kubernetes gives a node up.
const HEARTBEAT: Duration = Duration::from_secs(20);

pub struct Nodes<'a> {
    sandbox: &'a Sandbox,
    count: usize,
    tasks: JoinSet<()>,
}

/// The status of a Pod that runs.
pub fn running(pod: &Value) -> Value {
    let (now, container) = (
        format!("{:.0}", Timestamp::now()),
        &pod["spec"]["containers"][0],
    );
    let kinds = [
        "PodReadyToStartContainers",
        "Initialized",
        "Ready",
        "ContainersReady",
        "PodScheduled",
    ];
    let conditions =
        kinds.map(|it| json!({"type": it, "status": "True", "lastTransitionTime": now}));
    let container = json!({
        "name": container["name"], "image": container["image"], "imageID": "", "ready": true, "restartCount": 0,
        "state": {"running": {"startedAt": now}},
    });
    json!({"phase": "Running", "podIP": NODE1_IP, "podIPs": [{"ip": NODE1_IP}], "conditions": conditions, "containerStatuses": [container]})
}

fn reports() -> [VolumeReport; 1] {
    let certificate = CertificateSummary {
        names: vec!["web.shop.svc.cluster.local".to_owned()],
        issuer: "CN=Keyrail".to_owned(),
        expires_at: Timestamp::now() + SignedDuration::from_hours(24),
        serial: Some("ab".repeat(16)),
        sha256: Some("cd".repeat(32)),
        subject: Some("CN=web".to_owned()),
        rsa_bits: Some(2048),
    };
    let summary = VolumeSummary {
        volume: "tls".to_owned(),
        class: Some("tls".to_owned()),
        renewal: Renewal::InPlace,
        certificate: Some(certificate),
        program: None,
        renew_at: None,
        restart_at: None,
    };
    [VolumeReport {
        summary,
        trouble: None,
    }]
}

impl<'a> Nodes<'a> {
    pub async fn start(sandbox: &'a Sandbox) -> Result<Self> {
        let of_each = async |Path(uids): Path<String>| {
            Json(BTreeMap::from_iter(
                uids.split(',').map(|it| (it.to_owned(), reports())),
            ))
        };
        let pages = Router::new()
            .route("/volumes/{uid}", get(async || Json(reports())))
            .route("/pods/{uids}", get(of_each))
            .route(
                "/certificates/{serial}",
                get(async || Json(Sighting::default())),
            )
            .fallback(async || "");
        let (listener, mut tasks) = (
            TcpListener::bind((NODE1_IP, ADMIN_PORT)).await?,
            JoinSet::new(),
        );
        tasks.spawn(async { drop(axum::serve(listener, pages).await) });
        Ok(Self {
            sandbox,
            count: 0,
            tasks,
        })
    }

    pub fn name(&self, number: usize) -> String {
        format!("{}-{number}", self.sandbox.namespace)
    }

    pub async fn grow_to(&mut self, count: usize) {
        let (cluster, heartbeat) = (
            &self.sandbox.cluster,
            || json!({"spec": {"renewTime": format!("{:.6}", Timestamp::now())}}),
        );
        for name in Vec::from_iter((self.count..count).map(|it| self.name(it))) {
            let room = json!({"cpu": "64", "memory": "256Gi", "pods": "110"});
            let status = json!({"conditions": [{"type": "Ready", "status": "True"}], "capacity": room, "allocatable": room});
            let node = json!({"metadata": {"labels": {"kubernetes.io/os": "linux"}}, "spec": {"unschedulable": true}, "status": status});
            let node = self.sandbox.create_cluster_wide(NODE, &name, node).await;
            // With another controller, the DaemonSet leaves it alone.
            let owner = json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid(&node), "controller": true});
            let mut driver = PodSpec::new(&name)
                .on(&name)
                .with("terminationGracePeriodSeconds", 0)
                .manifest;
            driver["metadata"] = json!({"labels": {"app.kubernetes.io/name": "csi-node"}, "ownerReferences": [owner]});
            let pods = cluster.within(SYSTEM, POD);
            pods.patch_status(&name, running(&pods.create(&name, driver).await))
                .await;
            let leases = cluster.within("kube-node-lease", LEASE);
            leases.create(&name, heartbeat()).await;
            self.tasks.spawn(async move {
                loop {
                    tokio::time::sleep(HEARTBEAT).await;
                    let _ = leases.try_patch(&name, heartbeat()).await;
                }
            });
        }
        self.count = count;
    }
}
