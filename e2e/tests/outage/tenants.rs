//! One tenant's input, beside a neighbour on the same node. They burden the installed binaries,
//! under their limits.

use std::fs;

use futures::future::join_all;
use jiff::Timestamp;
use keyrail_e2e::{
    Cluster, PodSpec, SYSTEM, Sandbox, Volume, Workload,
    hostile::{Input, Tenant},
    kinds::{POD, POD_LISTENERS, SECRET},
    name, plugin, uid, until,
};
use serde_json::Value;

struct Scene {
    tenant: Tenant,
    neighbour: Sandbox,
    restarts: Vec<(String, Value)>,
}

async fn restarts(cluster: &Cluster) -> Vec<(String, Value)> {
    let pods = join_all(Workload::all(cluster).await.iter().map(Workload::pods))
        .await
        .concat();
    pods.iter()
        .map(|pod| {
            (
                name(pod).to_owned(),
                pod["status"]["containerStatuses"][0]["restartCount"].clone(),
            )
        })
        .collect()
}

impl Scene {
    async fn beside(input: Input) -> Self {
        Self::beside_part_of(input, 100).await
    }

    async fn beside_part_of(input: Input, percent: usize) -> Self {
        let (mut tenant, neighbour) = tokio::join!(Tenant::new(), Sandbox::new());
        let restarts = restarts(&neighbour.cluster).await;
        tenant.apply(input, percent).await;
        Self {
            tenant,
            neighbour,
            restarts,
        }
    }

    /// Replaces the Pods of these components, so that they have to list what the tenant has made.
    async fn restart(&mut self, components: &[&str]) {
        let cluster = &self.neighbour.cluster;
        join_all(components.iter().map(async |component| {
            let workload = Workload::new(cluster, component);
            for pod in workload.pods().await {
                cluster.within(SYSTEM, POD).delete(name(&pod)).await;
            }
            workload.until_settled().await;
        }))
        .await;
        self.restarts = restarts(cluster).await;
    }

    async fn finish(mut self) {
        let pod = PodSpec::new("last").claim("tls", &[("scope", "node")]);
        self.neighbour
            .until_ready(&self.neighbour.create(pod).await)
            .await;
        self.tenant.withdraw().await;
        assert_eq!(restarts(&self.neighbour.cluster).await, self.restarts);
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
async fn neither_odd_fields_nor_unused_classes_stop_a_list() {
    let mut scene = Scene::beside(Input::OddFields).await;
    scene.tenant.apply(Input::UnusedClasses, 100).await;
    assert_eq!(restarts(&scene.neighbour.cluster).await, scene.restarts);
    scene
        .restart(&["csi-node", "issuer", "provisioner", "store-sync"])
        .await;
    let (_, diagnosis) = plugin::json("doctor").await;
    assert!(
        diagnosis["checks"]
            .as_array()
            .unwrap()
            .iter()
            .all(|it| it["state"] != "unknown"),
        "{diagnosis:#}"
    );
    let odd = scene.tenant.sandbox.pods().list().await.remove(0);
    assert_eq!(
        plugin::run(&format!(
            "explain {} -n {}",
            name(&odd),
            scene.tenant.sandbox.namespace
        ))
        .await
        .0,
        0
    );
    scene.finish().await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn volumes_of_many_files_stop_at_their_namespaces_budget() {
    let scene = Scene::beside(Input::ManyKeys).await;
    scene
        .until_told(
            "OverBudget",
            &[&scene.tenant.sandbox.namespace, "--volume-budget"],
        )
        .await;
    until("those that fit", async || {
        (1..16).contains(&scene.tenant.mounted())
    })
    .await;
    scene.finish().await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_deep_tree_and_fifos_in_a_volume_hold_nothing_up() {
    let mut scene = Scene::beside(Input::DeepTree).await;
    scene.tenant.apply(Input::Fifos, 500).await;
    scene.restart(&["csi-node"]).await;
    let deep = &scene.tenant.mounts[0].volume;
    until("the tree to go", async || !deep.0.join("..set-x").exists()).await;
    deep.until_renewed().await;
    for mount in &scene.tenant.mounts[1..] {
        let set = || fs::read_link(mount.volume.0.join("..data")).unwrap();
        let before = set();
        until("a renewal", async || set() != before).await;
    }
    scene.finish().await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_neighbours_certificate_outlives_volumes_that_are_always_due() {
    let scene = Scene::beside(Input::ShortLifetimes).await;
    let pod = PodSpec::new("quiet").inline("tls", &[("backend.autotls.cert.lifetime", "20s")]);
    let volume = Volume::of(
        &scene
            .neighbour
            .until_ready(&scene.neighbour.create(pod).await)
            .await,
        "tls",
    );
    let stays_valid = async {
        loop {
            let expiry = volume.leaf().not_after();
            volume.until_renewed().await;
            assert!(Timestamp::now() < expiry);
        }
    };
    tokio::select! {
        never = stays_valid => never,
        () = scene.until_told("Throttled", &["more of this node than its share", "longer lifetimes"]) => {}
    }
    scene.until_told("CertificateExpired", &[]).await;
    scene.finish().await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn an_object_that_is_too_much_to_read_is_named_and_large_copies_wait_their_turn() {
    let mut scene = Scene::beside(Input::ManyAddresses).await;
    let (sandbox, resolver) = (
        &scene.tenant.sandbox,
        Workload::new(&scene.neighbour.cluster, "listener-resolver"),
    );
    let listeners = sandbox
        .objects(POD_LISTENERS)
        .get(&format!("pod-{}", uid(&scene.tenant.pods[0])))
        .await;
    sandbox
        .event(&listeners, "UnreadableObject", &["make it smaller"])
        .await;
    resolver.log_line(&[name(&listeners), "is left out"]).await;
    let labels = format!(
        r#"kind="PodListeners",namespace="{}",reason="UnreadableObject""#,
        sandbox.namespace
    );
    assert!(
        resolver
            .metric(&format!("keyrail_objects_left_out_total{{{labels}}}"))
            .await
            .contains(&1.0)
    );
    scene
        .until_told("WaitingForListener", &["make it smaller"])
        .await;

    // A copy every three seconds. At the default rate, the machine's speed would decide what the
    // copies wait for: this limit, the node's queue, or an issuer that answers late.
    assert_eq!(restarts(&scene.neighbour.cluster).await, scene.restarts);
    let issuer = Workload::new(&scene.neighbour.cluster, "issuer");
    let set_rate = async |rate| {
        issuer.set_variable("KEYRAIL_NAMESPACE_RATE", rate).await;
        issuer.until_settled().await;
    };
    set_rate(Some("10")).await;
    scene.restarts = restarts(&scene.neighbour.cluster).await;
    scene.tenant.apply(Input::LargeCopies, 100).await;
    scene.until_told("Throttled", &["--namespace-rate"]).await;
    scene.finish().await;
    set_rate(None).await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn large_syncs_queue_on_the_node_while_the_api_server_is_slow() {
    // Twice as many as may be under way. A debug build takes about a second for each.
    let scene = Scene::beside_part_of(Input::LargeSyncs, 20).await;
    until("the first sync", async || scene.tenant.mounted() > 0).await;
    let frozen = keyrail_e2e::Frozen::new(vec![keyrail_e2e::daemon("kube-apiserver")]);
    // How long the fault lasts, not a wait for anything.
    tokio::time::sleep(std::time::Duration::from_secs(6)).await;
    drop(frozen);
    until("every sync", async || {
        scene.tenant.mounted() == scene.tenant.mounts.len()
    })
    .await;
    assert_eq!(scene.tenant.sandbox.objects(SECRET).list().await.len(), 1);
    scene.finish().await;
}
