//! One simulated cluster, and the two ways in which its time passes.
//!
//! A step lets every timer fire, and then checks the promises. A skip moves only the time of day.
//! It is too short to make anything late, unless it stands for an outage.

use std::{rc::Rc, time::Duration};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use keyrail_pki::Certificate;
use keyrail_runtime::clock::{self, Simulated};
use keyrail_volume::options::RenewalMode;
use serde_json::json;
use tokio::{
    task::spawn_local,
    time::{Instant, sleep},
};

use crate::{
    api::Name,
    backend::Backend,
    cluster::{Cluster, SYSTEM},
    kubelet::{Phase, Pod},
    machine::{Machine, Role},
    promises::{self, Excuses},
    workload::{Program, Workload},
};

pub const START: Timestamp = Timestamp::constant(1_900_000_000, 0);
/// Just over half of the controllers' second, so that each has looked after two steps.
const STEP: Duration = Duration::from_millis(520);
/// With every part up: for a Lease to expire, a watch to resume, and a back-off to end.
const SETTLES_WITHIN: Duration = Duration::from_secs(120);
/// For new trust to be announced, and restart times to be brought forward.
const NEWS_TAKES: Duration = Duration::from_secs(4);

pub struct World {
    pub cluster: Rc<Cluster>,
    pub machines: Vec<Rc<Machine>>,
    pub pods: Vec<Rc<Pod>>,
    pub excuses: Excuses,
    /// Without the API server, no Pod is created.
    pub is_api_up: bool,
    sets: Vec<ReplicaSet>,
    began: Instant,
    began_at: Timestamp,
}

struct ReplicaSet {
    workload: Rc<Workload>,
    /// How many Pods may be missing through no fault of the restarter's.
    excused: usize,
}

impl World {
    /// Starts two issuers, a restarter and the nodes.
    pub fn start(nodes: usize, longest_certificate: Duration, check_every: Duration) -> Self {
        let cluster = Rc::new(Cluster::new(longest_certificate, check_every));
        let shared = cluster.clone();
        spawn_local(async move { shared.project_credentials().await });
        let mut machines = Vec::new();
        for (role, count) in [(Role::Issuer, 2), (Role::Restarter, 1), (Role::Node, nodes)] {
            for number in 1..=count {
                let name = format!("{role:?}-{number}").to_lowercase();
                if role == Role::Node {
                    cluster.create("nodes", "", &name, json!({}));
                }
                machines.push(Machine::new(&cluster, role, name));
            }
        }
        machines.iter().for_each(|machine| machine.start());
        Self {
            cluster,
            machines,
            pods: Vec::new(),
            excuses: Excuses::default(),
            is_api_up: true,
            sets: Vec::new(),
            began: Instant::now(),
            began_at: clock::now(),
        }
    }

    pub fn all(&self, role: Role) -> Vec<Rc<Machine>> {
        let wanted = self.machines.iter().filter(|it| it.role == role);
        wanted.cloned().collect()
    }

    pub fn deploy(&mut self, workload: Workload) {
        let Workload {
            namespace, name, ..
        } = &workload;
        let deployment = self
            .cluster
            .create("deployments", namespace, name, workload.deployment());
        self.cluster.create(
            "replicasets",
            namespace,
            name,
            workload.replica_set(&deployment),
        );
        self.sets.push(ReplicaSet {
            excused: workload.replicas,
            workload: Rc::new(workload),
        });
    }

    /// Deletes a Pod, as its owner might.
    pub fn delete(&mut self, pod: &Pod) {
        tracing::info!("deleting {pod}");
        pod.delete();
        let own = self.sets.iter_mut().filter(|it| pod.is_of(&it.workload));
        own.for_each(|set| set.excused += 1);
    }

    pub async fn step(&mut self) -> Result<()> {
        self.replace_pods();
        self.report_issuers();
        sleep(STEP).await;
        self.pods.retain(|pod| pod.phase.get() != Phase::Gone);
        for ReplicaSet { workload, excused } in &mut self.sets {
            let serving = self
                .pods
                .iter()
                .filter(|pod| pod.is_serving() && pod.is_of(workload));
            let missing = workload.replicas.saturating_sub(serving.count());
            // A Deployment's only Pod gets its successor first.
            ensure!(
                missing <= *excused + usize::from(workload.replicas > 1),
                "{missing} Pods of {} are evicted at once",
                workload.name
            );
            *excused = missing.min(*excused);
        }
        promises::check(&self.cluster, &self.pods, self.excuses)
    }

    fn replace_pods(&mut self) {
        let nodes = self.all(Role::Node);
        for ReplicaSet { workload, .. } in self.sets.iter().filter(|_| self.is_api_up) {
            let is_live = |pod: &&Rc<Pod>| pod.is_of(workload) && pod.is_replica();
            for _ in self.pods.iter().filter(is_live).count()..workload.replicas {
                let node = &nodes[fastrand::usize(..nodes.len())];
                self.pods.push(Pod::create(&self.cluster, workload, node));
            }
        }
    }

    /// As the issuers' kubelets do.
    fn report_issuers(&self) {
        for issuer in self.all(Role::Issuer).iter().filter(|_| self.is_api_up) {
            let (store, name) = (&self.cluster.store, Name::new("pods", SYSTEM, &issuer.name));
            let ready = json!({"type": "Ready", "status": if issuer.is_ready() { "True" } else { "False" }});
            let status = json!({"conditions": [ready]});
            let pod = store.get(&name).unwrap_or_else(|| {
                let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "issuer", "uid": "1", "controller": true});
                let metadata = json!({"labels": {"app.kubernetes.io/name": "issuer"}, "ownerReferences": [owner]});
                let pod = json!({"metadata": metadata, "spec": {"restartPolicy": "Always"}});
                store.create(&name, pod).unwrap()
            });
            if pod["status"] != status {
                store.patch(&name, json!({"status": status})).unwrap();
            }
        }
    }

    pub async fn run_for(&mut self, time: Duration) -> Result<()> {
        let end = Instant::now() + time;
        while Instant::now() < end {
            self.step().await?;
        }
        Ok(())
    }

    /// Steps until `check` passes, and fails with its last error if that takes over `limit`.
    pub async fn run_until(
        &mut self,
        limit: Duration,
        check: impl Fn(&Self) -> Result<()>,
    ) -> Result<()> {
        let end = Instant::now() + limit;
        while let Err(lack) = check(self) {
            if Instant::now() > end {
                return Err(lack.context(format!("waited for {limit:?}")));
            }
            self.step().await?;
        }
        Ok(())
    }

    /// Steps until nothing is left to do. Every part must be up.
    pub async fn settle(&mut self) -> Result<()> {
        let before = self.cluster.trust_store();
        self.run_for(STEP * 2).await?;
        if self.cluster.trust_store() != before {
            self.run_for(NEWS_TAKES).await?;
        }
        self.run_until(SETTLES_WITHIN, Self::check_settled).await
    }

    /// Steps until each Lease has a holder, and its controllers have looked.
    pub async fn until_led(&mut self) -> Result<()> {
        let is_led = |world: &Self| {
            for role in [Role::Issuer, Role::Restarter] {
                ensure!(
                    world.all(role).iter().any(|it| it.leads()),
                    "no {role:?} leads"
                );
            }
            Ok(())
        };
        self.run_until(SETTLES_WITHIN, is_led).await?;
        self.run_for(STEP * 2).await
    }

    fn check_settled(&self) -> Result<()> {
        let (trusted, now) = (self.cluster.trusted(), clock::now());
        ensure!(!trusted.is_empty(), "the class publishes no CA");
        let wanted: usize = self.sets.iter().map(|it| it.workload.replicas).sum();
        ensure!(
            self.pods.len() == wanted,
            "{} of {wanted} Pods exist",
            self.pods.len()
        );
        for pod in &self.pods {
            let files = pod.files.borrow().clone().filter(|_| pod.is_serving());
            let files = files.with_context(|| format!("{pod} is {:?}", pod.phase.get()))?;
            let (workload, restart) = (&pod.workload, pod.restart_time());
            ensure!(
                restart.is_none_or(|it| it > now),
                "{pod} has outlived its restart time"
            );
            if workload.backend != Backend::AutoTls {
                continue;
            }
            let restarts = workload.renewal == Some(RenewalMode::Restart);
            ensure!(restart.is_some() || !restarts, "{pod} has no restart time");
            if restarts || workload.program != Program::Rereads {
                continue;
            }
            // It is due with a third left.
            let lifetime = files.expires_at.duration_since(files.first_seen);
            ensure!(
                files.expires_at.duration_since(now) > lifetime / 4,
                "{pod} is not renewed"
            );
            let is_current = files.trust.as_ref().is_none_or(|it| it.bundle == trusted);
            ensure!(is_current, "{pod} lacks its class's trust");
        }
        Ok(())
    }

    pub fn check_withdrawn(&self, stolen: &[Certificate]) -> Result<()> {
        for pod in self
            .pods
            .iter()
            .filter(|it| it.workload.may_be_restarted() || !it.is_reported())
        {
            let files = pod.files.borrow();
            let bundle = files
                .iter()
                .flat_map(|it| &it.trust)
                .flat_map(|it| &it.bundle);
            for ca in bundle {
                ensure!(!stolen.contains(ca), "{pod} still trusts a stolen CA");
            }
        }
        Ok(())
    }

    /// Skips at most `most`. It stops at a restart time, and halfway to the first expiry.
    pub fn skip_quiet_time(&self, most: Duration) {
        let now = clock::now();
        let until =
            |time: Timestamp| Duration::try_from(time.duration_since(now)).unwrap_or_default();
        let restarts = self
            .pods
            .iter()
            .filter_map(|pod| pod.restart_time())
            .map(until);
        let expiries = self
            .pods
            .iter()
            .filter(|pod| pod.workload.may_be_restarted() || !pod.is_reported())
            .filter_map(|pod| Some(until(pod.files.borrow().as_ref()?.expires_at) / 2));
        Simulated::skip(restarts.chain(expiries).fold(most, Duration::min));
    }

    /// Ages the CA of a cluster with no Pod. That time does not count as simulated.
    pub fn begin_later(&mut self, time: Duration) {
        Simulated::skip(time);
        self.began_at += time;
    }

    /// All the time that has passed.
    pub fn age(&self) -> Duration {
        clock::now().duration_since(self.began_at).unsigned_abs()
    }

    /// The part of it that was not skipped.
    pub fn stepped(&self) -> Duration {
        self.began.elapsed()
    }
}
