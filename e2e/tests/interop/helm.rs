//! `kubectl keyrail migrate` from Helm releases that own what the old drivers' charts own.

use std::{fs, path::Path, process::Command};

use keyrail_api::secrets_store;
use keyrail_e2e::{
    PodSpec, SYSTEM, Sandbox,
    kinds::{CLASS, CSI_DRIVER, DAEMON_SET, STORAGE_CLASS},
    kubectl,
    migration::{migrate, old_driver, old_workload},
    output,
    outside::given,
    text, until,
};
use keyrail_volume::DRIVER;
use serde_json::{Value, json};

fn helm(sandbox: &Sandbox, arguments: &str) {
    output(
        Command::new(given("helm"))
            .args(["-n", &sandbox.namespace])
            .args(arguments.split(' ')),
    )
    .unwrap();
}

fn write_chart(folder: &Path, name: &str, objects: &[Value]) -> String {
    let chart = folder.join(name);
    fs::create_dir_all(chart.join("templates")).unwrap();
    fs::write(
        chart.join("Chart.yaml"),
        json!({"apiVersion": "v2", "name": name, "version": "1.0.0"}).to_string(),
    )
    .unwrap();
    let documents: Vec<_> = objects
        .iter()
        .map(|object| serde_saphyr::to_string(object).unwrap())
        .collect();
    fs::write(chart.join("templates/all.yaml"), documents.join("---\n")).unwrap();
    chart.display().to_string()
}

#[tokio::test]
#[ignore = "needs `cargo xtask interop`"]
async fn helm_takes_nothing_along_afterwards() {
    let (sandbox, folder) = (Sandbox::new().await, tempfile::tempdir().unwrap());
    let (cluster, class) = (&sandbox.cluster, sandbox.namespace.as_str());
    kubectl(&format!(
        "-n {SYSTEM} delete deployment,daemonset,statefulset --all --cascade=foreground"
    ))
    .unwrap();
    kubectl(&format!(
        "delete csidriver/{DRIVER} csidriver/{} storageclass/{DRIVER}",
        secrets_store::DRIVER
    ))
    .unwrap();
    let storage = json!({"apiVersion": STORAGE_CLASS.0, "kind": STORAGE_CLASS.1, "metadata": {"name": DRIVER}, "provisioner": DRIVER});
    let own = json!({"apiVersion": CLASS.0, "kind": CLASS.1, "metadata": {"name": class}, "spec": sandbox.auto_tls(true)});
    let [controller, driver] =
        ["Deployment", "DaemonSet"].map(|kind| old_workload(kind, "secret-operator"));
    let operator = [
        old_driver(DRIVER, "Persistent"),
        storage,
        own,
        controller,
        driver,
    ];
    let mut bundled = [
        old_driver(secrets_store::DRIVER, "Ephemeral"),
        old_workload("DaemonSet", "secrets-store-csi-driver"),
    ];
    bundled[0]["spec"]["tokenRequests"] = json!([{"audience": "vault"}]);
    helm(
        &sandbox,
        &format!(
            "install secrets {}",
            write_chart(folder.path(), "secret-operator", &operator)
        ),
    );
    helm(
        &sandbox,
        &format!(
            "install aws {}",
            write_chart(folder.path(), "provider", &bundled)
        ),
    );
    until("the old Pods", async || {
        sandbox.pods().list().await.len() == 5
    })
    .await;

    let done = migrate(&folder.path().join("cas.json"), "--yes").await;
    done["steps"]
        .as_array()
        .unwrap()
        .iter()
        .for_each(|step| println!("{}: {}", step["subject"], step["detail"]));
    let left = done["remaining"].to_string();
    for words in [
        "uninstall secrets",
        "secrets-store-csi-driver.install=false",
        "--exclude secret",
        "vault",
    ] {
        assert!(left.contains(words), "{left}");
    }
    assert!(sandbox.objects(DAEMON_SET).list().await.is_empty());

    let again = migrate(&folder.path().join("again.json"), "").await["remaining"].to_string();
    assert!(again.contains("uninstall secrets"), "{again}");

    helm(&sandbox, "uninstall secrets");
    let nothing =
        [json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "provider"}})];
    helm(
        &sandbox,
        &format!(
            "upgrade aws {}",
            write_chart(folder.path(), "provider", &nothing)
        ),
    );
    let audiences =
        cluster.all(CSI_DRIVER).get(secrets_store::DRIVER).await["spec"]["tokenRequests"].take();
    assert!(
        audiences
            .as_array()
            .unwrap()
            .iter()
            .any(|it| text(&it["audience"]) == "vault")
    );
    let pod = PodSpec::new("web")
        .inline("inline", &[("class", class)])
        .claim("claim", &[("class", class)]);
    sandbox.until_ready(&sandbox.create(pod).await).await;
    sandbox.pods().delete("web").await;
    cluster.all(CLASS).delete(class).await;
}
