//! A tenant's inputs that reach every installed binary, or need the API server frozen. The others
//! are among the `faults` tests.

use futures::future::join_all;
use keyrail_e2e::{
    Cluster, Installation, PodSpec, Sandbox, Workload,
    hostile::{Input, Tenant},
    kinds::{DEPLOYMENT, PROVIDER_CLASS, SECRET, SECRET_SYNC},
    name, plugin, soon,
    syncs::{self, following, only, secret_sync, until_recorded, until_sync},
    until,
};
use serde_json::{Value, json};

struct Scene {
    tenant: Tenant,
    neighbour: Sandbox,
    restarts: Vec<(String, Value)>,
    installation: Installation,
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
    async fn beside(input: Input, percent: usize) -> Self {
        let installation = Installation::borrow().await;
        let (mut tenant, neighbour) = tokio::join!(Tenant::new(), Sandbox::new());
        let restarts = restarts(&neighbour.cluster).await;
        tenant.apply(input, percent).await;
        Self {
            tenant,
            neighbour,
            restarts,
            installation,
        }
    }

    /// Replaces the Pods of these components, so that they have to list what the tenant has made.
    async fn restart(&mut self, components: &[&str]) {
        let replace = async |name: &&str| self.installation.workload(name).replace().await;
        join_all(components.iter().map(replace)).await;
        self.restarts = restarts(&self.neighbour.cluster).await;
    }

    async fn finish(mut self) {
        let pod = PodSpec::new("last").claim("tls", &[("scope", "node")]);
        self.neighbour
            .until_ready(&self.neighbour.create(pod).await)
            .await;
        self.tenant.withdraw().await;
        assert_eq!(restarts(&self.neighbour.cluster).await, self.restarts);
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn neither_odd_fields_nor_unused_classes_stop_a_list() {
    let mut scene = Scene::beside(Input::OddFields, 100).await;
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
async fn large_syncs_queue_on_the_node_while_the_api_server_is_slow() {
    // Twice as many as may be under way. A debug build takes about a second for each.
    let scene = Scene::beside(Input::LargeSyncs, 20).await;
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

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_neighbour_syncs_and_rolls_beside_costly_templates_hanging_syncs_and_restless_rolls() {
    let mut scene = Scene::beside(Input::CostlyTemplates, 20).await;
    for input in [Input::HangingSyncs, Input::RestlessRolls] {
        scene.tenant.apply(input, 20).await;
    }
    let (neighbour, store) = (&scene.neighbour, tempfile::tempdir().unwrap());
    syncs::put(store.path(), "key", "1");
    let spec = syncs::install_provider(neighbour, store.path()).await;
    neighbour
        .objects(PROVIDER_CLASS)
        .create("app", json!({"spec": spec}))
        .await;
    syncs::allow(neighbour).await;
    let mut web = following("web", "db", "key");
    web["spec"]["replicas"] = 0.into();
    let web = neighbour.objects(DEPLOYMENT).create("web", web).await;
    let secret_syncs = neighbour.objects(SECRET_SYNC);
    secret_syncs
        .create("db", secret_sync("app", only("key")))
        .await;
    soon(
        "the neighbour's Secret",
        until_sync(neighbour, "db", "Written"),
    )
    .await;
    until_recorded(neighbour, DEPLOYMENT, "web").await;
    syncs::put(store.path(), "key", "2");
    secret_syncs
        .patch("db", json!({"spec": {"forceSynchronization": "1"}}))
        .await;
    soon(
        "the neighbour's roll",
        neighbour.event(&web, "Rolled", &["key key"]),
    )
    .await;
    scene.finish().await;
}
