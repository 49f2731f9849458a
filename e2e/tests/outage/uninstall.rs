//! Uninstalling and installing again, and the base without the dev overlay's components.

mod base;

use std::{fs, path::PathBuf, process::Command};

use keyrail_e2e::{
    Cluster, Installation, PodSpec, SYSTEM, Sandbox, Volume, Workload, eventually,
    kinds::{CLASS, CRD, LEASE, NAMESPACE, POD, POLICY_BINDING, SECRET},
    kubectl,
    manifests::{objects, overlay, render, workloads},
    name, output, state_file, uid, unique, until,
};
use serde_json::{Value, json};
use tempfile::TempDir;

const OURS: &str = "-l app.kubernetes.io/part-of=keyrail";

/// While this lives, the API server does not ask node-authorizer, which the base lacks. Dropping it
/// puts that and the dev overlay back.
struct Reinstall {
    authorization: String,
}

impl Reinstall {
    fn begin() -> Self {
        let authorization = fs::read_to_string(state_file("authorization.yaml")).unwrap();
        let mut without: Value = serde_saphyr::from_str(&authorization).unwrap();
        let authorizers = without["authorizers"].as_array_mut().unwrap();
        authorizers.retain(|it| it["type"] != "Webhook");
        // The API server reads the file again when it changes.
        fs::write(state_file("authorization.yaml"), without.to_string()).unwrap();
        Self { authorization }
    }
}

impl Drop for Reinstall {
    fn drop(&mut self) {
        let applied = Installation::apply_overlay();
        let written = fs::write(state_file("authorization.yaml"), &self.authorization);
        assert!(
            std::thread::panicking() || (applied.is_ok() && written.is_ok()),
            "{applied:?}"
        );
    }
}

/// The base alone, as a release's `install.yaml` has it.
fn write_base(folder: &TempDir) -> PathBuf {
    let mut base = overlay("base", &[]);
    let dev = fs::read_to_string("../deploy/kustomize/overlays/dev/kustomization.yaml").unwrap();
    base["images"] = serde_saphyr::from_str::<Value>(&dev).unwrap()["images"].take();
    let file = folder.path().join("install.yaml");
    fs::write(&file, render(base)).unwrap();
    file
}

fn helm(folder: &TempDir, words: &str) {
    let mut helm = Command::new("helm");
    helm.args(words.split_whitespace())
        .args(["-n", SYSTEM])
        .env("HOME", folder.path());
    output(&mut helm).unwrap();
}

/// The namespace, CRDs, classes and CAs, each with its UID and content.
async fn data(cluster: &Cluster, own_class: &str) -> Vec<Value> {
    let mut all = vec![cluster.all(NAMESPACE).get(SYSTEM).await];
    all.extend(cluster.all(CRD).list().await);
    for (class, ca) in [
        ("tls", "secret-provisioner-tls-ca"),
        ("spiffe", "spiffe-ca"),
        (own_class, own_class),
    ] {
        all.push(cluster.all(CLASS).get(class).await);
        all.push(cluster.within(SYSTEM, SECRET).get(ca).await);
    }
    let state = |it: &Value| {
        json!([
            name(it),
            uid(it),
            it["metadata"]["deletionTimestamp"],
            it["spec"]["backend"],
            it["data"]
        ])
    };
    all.iter().map(state).collect()
}

async fn until_uninstalled(cluster: &Cluster) {
    let pods = cluster.within(SYSTEM, POD);
    until("Keyrail's Pods to go", async || {
        pods.list().await.is_empty()
    })
    .await;
}

/// An uninstall takes the right to release a Lease away first, so the next holder waits 15 s. One
/// install shows that it does.
async fn skip_the_wait_for_leases(cluster: &Cluster) {
    cluster.within(SYSTEM, LEASE).delete_all().await;
}

async fn until_installed(installation: &Installation) {
    installation.until_settled().await;
    installation
        .cluster
        .all(POLICY_BINDING)
        .until("keyrail-keep", "to be written", |_| true)
        .await;
}

async fn run_pod(sandbox: &Sandbox, class: &str) -> Value {
    let pod = PodSpec::new(unique("web"))
        .inline("default", &[])
        .inline("own", &[("class", class)]);
    sandbox.until_ready(&sandbox.create(pod).await).await
}

fn assert_trust_each_other(old: &Value, new: &Value) {
    for (one, other) in [(old, new), (new, old)] {
        for volume in ["default", "own"] {
            let leaf = Volume::of(other, volume).0.join("tls.crt");
            let verify = format!("verify -CAfile ca.crt {}", leaf.display());
            Volume::of(one, volume).openssl(&verify).unwrap();
        }
    }
}

/// The second time, the policies among the manifests have gone.
fn delete_twice(what: &str) {
    for _ in 0..2 {
        let refusal = kubectl(&format!("delete --ignore-not-found {what}"))
            .unwrap_err()
            .to_string();
        assert!(
            refusal.contains("namespaces keyrail-system keyrail.dev/keep=false"),
            "{refusal}"
        );
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn every_way_to_uninstall_keeps_the_classes_and_cas() {
    let installation = Installation::borrow().await;
    let (sandbox, folder) = (Sandbox::new().await, tempfile::tempdir().unwrap());
    let (cluster, class, mut spec) = (&sandbox.cluster, unique("class"), sandbox.auto_tls(true));
    spec["backend"]["autoTls"]["ca"]["secret"] = json!({"namespace": SYSTEM, "name": class});
    sandbox
        .create_cluster_wide(CLASS, &class, json!({"spec": spec}))
        .await;
    let first = run_pod(&sandbox, &class).await;
    let before = data(cluster, &class).await;
    let assert_as_it_was = async || {
        until_installed(&installation).await;
        assert_trust_each_other(&first, &run_pod(&sandbox, &class).await);
        assert_eq!(data(cluster, &class).await, before);
    };
    let (reinstall, base) = (Reinstall::begin(), write_base(&folder));

    delete_twice(&format!("-k {}", state_file("kustomize").display()));
    until_uninstalled(cluster).await;
    Installation::apply(&format!("-f {}", base.display())).unwrap();
    assert_as_it_was().await;
    let installed = workloads(&objects(&fs::read_to_string(&base).unwrap())).count();
    assert_eq!(Workload::all(cluster).await.len(), installed);
    base::keeps_its_claims(&sandbox).await;

    delete_twice(&format!("-f {}", base.display()));
    until_uninstalled(cluster).await;
    skip_the_wait_for_leases(cluster).await;
    // The CRDs are kubectl's, and Helm adopts only what has its marks.
    for crd in objects(&fs::read_to_string(&base).unwrap())
        .iter()
        .filter(|it| it["kind"] == CRD.1)
    {
        let release = json!({"meta.helm.sh/release-name": "keyrail", "meta.helm.sh/release-namespace": SYSTEM});
        let marks =
            json!({"labels": {"app.kubernetes.io/managed-by": "Helm"}, "annotations": release});
        cluster
            .all(CRD)
            .patch(name(crd), json!({"metadata": marks}))
            .await;
    }
    let install = "install keyrail ../deploy/helm/keyrail \
                   --set image.registry=localhost,image.tag=dev,nats.image.repository=localhost/nats,nats.image.tag=dev";
    helm(&folder, install);
    assert_as_it_was().await;

    helm(&folder, "uninstall keyrail");
    until_uninstalled(cluster).await;
    skip_the_wait_for_leases(cluster).await;
    kubectl(&format!("delete namespace {SYSTEM} --dry-run=server")).unwrap_err();
    helm(&folder, install);
    assert_as_it_was().await;

    // Destroying them takes a step of its own.
    let destroy = format!("delete crd {OURS} --dry-run=server");
    kubectl(&destroy).unwrap_err();
    kubectl(&format!(
        "annotate --overwrite crd {OURS} keyrail.dev/keep=false"
    ))
    .unwrap();
    eventually("the CRDs to be deletable", async || kubectl(&destroy)).await;

    helm(&folder, "uninstall keyrail");
    until_uninstalled(cluster).await;
    skip_the_wait_for_leases(cluster).await;
    drop(reinstall);
    assert_as_it_was().await;
    cluster.within(SYSTEM, SECRET).delete(&class).await;
}
