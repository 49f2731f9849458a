//! One tenant's input, beside a neighbour on the same node.

use std::fs;

use futures::future::join_all;
use jiff::Timestamp;
use keyrail_e2e::{
    Process, Workload,
    hostile::{Input, Tenant},
    kinds::POD_LISTENERS,
    measure::{limit_mib, memory_mib},
    name, uid, until,
};

use crate::{LIFETIME, Scene};

struct Neighbours {
    tenant: Tenant,
    issuer: Process,
    resolver: Process,
    /// Its sandbox is the neighbour's.
    scene: Scene,
}

impl Neighbours {
    /// `flags` are the issuer's.
    async fn new(input: Input, flags: &[&str]) -> Self {
        let scene = Scene::new(&[]).await;
        let (mut tenant, issuer, resolver) = tokio::join!(
            Tenant::on(&scene.node),
            scene.servers.start("issuer", flags),
            scene.servers.start("listener-resolver", &[])
        );
        tenant.apply(input, 100).await;
        Self {
            tenant,
            issuer,
            resolver,
            scene,
        }
    }

    /// Fails if a process has ended, or would have been killed at the memory limit of its Pods.
    async fn assert_within_limits(&self) {
        // The kernel charges volumes' pages to csi-node.
        let mounts = self.tenant.mounts.iter();
        let mounted = mounts.filter(|it| !it.volume.mounts().is_empty());
        let usage = mounted.filter_map(|it| rustix::fs::statvfs(&it.volume.0).ok());
        let pages: u64 = usage
            .map(|it| (it.f_blocks - it.f_bfree) * it.f_bsize)
            .sum();
        for (binary, process, more) in [
            ("csi-node", self.scene.node.driver(), pages >> 20),
            ("issuer", &self.issuer, 0),
            ("listener-resolver", &self.resolver, 0),
        ] {
            process.until_it_says("/healthz", "ok").await;
            let installed = Workload::new(&self.scene.sandbox.cluster, binary);
            let limit = limit_mib(&installed.pods().await[0]);
            let used = memory_mib(process.id(), "VmHWM") + more as f64;
            assert!(used < limit as f64, "{binary} used {used} of {limit} MiB");
        }
    }

    async fn finish(mut self) {
        self.scene.publish("last", &[("scope", "node")]).await;
        self.assert_within_limits().await;
        self.tenant.withdraw().await;
        self.assert_within_limits().await;
    }

    async fn until_told(&self, reason: &str, words: &[&str]) {
        until(&format!("an Event {reason}"), async || {
            let events = join_all(
                self.tenant
                    .pods
                    .iter()
                    .map(|pod| self.tenant.sandbox.events(pod)),
            )
            .await
            .concat();
            events.iter().any(|(told, message)| {
                told == reason && words.iter().all(|word| message.contains(word))
            })
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn volumes_of_many_files_stop_at_their_namespaces_budget() {
    let both = Neighbours::new(Input::ManyKeys, &[]).await;
    let words = [&both.tenant.sandbox.namespace, "--volume-budget"];
    both.until_told("OverBudget", &words).await;
    until("those that fit", async || {
        (1..16).contains(&both.tenant.mounted())
    })
    .await;
    both.finish().await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_deep_tree_and_fifos_in_a_volume_hold_nothing_up() {
    let mut both = Neighbours::new(Input::DeepTree, &[]).await;
    both.tenant.apply(Input::Fifos, 500).await;
    assert!(both.scene.node.driver_mut().stop().await);
    both.scene.node.start_driver().await;
    let deep = &both.tenant.mounts[0].volume;
    until("the tree to go", async || !deep.0.join("..set-x").exists()).await;
    deep.until_renewed().await;
    join_all(both.tenant.mounts[1..].iter().map(async |mount| {
        let set = || fs::read_link(mount.volume.0.join("..data")).unwrap();
        let before = set();
        until("a renewal", async || set() != before).await;
    }))
    .await;
    both.finish().await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_neighbours_certificate_outlives_volumes_that_are_always_due() {
    let both = Neighbours::new(Input::ShortLifetimes, &[]).await;
    let volume = both
        .scene
        .publish("quiet", &[(LIFETIME, "20s")])
        .await
        .volume;
    let stays_valid = async {
        loop {
            let expiry = volume.leaf().not_after();
            volume.until_renewed().await;
            assert!(Timestamp::now() < expiry);
        }
    };
    let words = ["more of this node than its share", "longer lifetimes"];
    tokio::select! {
        never = stays_valid => never,
        () = both.until_told("Throttled", &words) => {}
    }
    both.until_told("CertificateExpired", &[]).await;
    both.finish().await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn an_object_that_is_too_much_to_read_is_named_and_large_copies_wait_their_turn() {
    // A copy every three seconds. At the default rate, the machine's speed would decide what the
    // copies wait for: this limit, the node's queue, or an issuer that answers late.
    let mut both = Neighbours::new(Input::ManyAddresses, &["--namespace-rate", "10"]).await;
    let (sandbox, resolver) = (&both.tenant.sandbox, &both.resolver);
    let listeners = sandbox
        .objects(POD_LISTENERS)
        .get(&format!("pod-{}", uid(&both.tenant.pods[0])))
        .await;
    sandbox
        .event(&listeners, "UnreadableObject", &["make it smaller"])
        .await;
    let is_about_it = |line: &str| line.contains(name(&listeners)) && line.contains("is left out");
    until("its log line", async || {
        resolver.log().lines().any(is_about_it)
    })
    .await;
    let series = format!(
        r#"keyrail_objects_left_out_total{{kind="PodListeners",namespace="{}",reason="UnreadableObject"}} 1"#,
        sandbox.namespace
    );
    resolver
        .until_it_says("/metrics", &format!("{series}\n"))
        .await;
    both.until_told("WaitingForListener", &["make it smaller"])
        .await;

    both.tenant.apply(Input::LargeCopies, 100).await;
    both.until_told("Throttled", &["--namespace-rate"]).await;
    both.finish().await;
}
