//! What `doctor` says of a whole cluster.

use keyrail_e2e::{
    Installation, Sandbox, eventually,
    kinds::{CLASS, CRD, CSI_DRIVER, NODE, POLICY_BINDING, STORAGE_CLASS},
    plugin, unique,
};
use keyrail_volume::DRIVER;
use serde_json::json;

async fn until_doctor_is_content() -> String {
    eventually("doctor to be content", async || {
        match plugin::run("doctor").await {
            (0, table) => Ok(table),
            (_, table) => anyhow::bail!("{table}"),
        }
    })
    .await
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn doctor_is_content_until_the_kubelet_directory_is_wrong() {
    let installation = Installation::borrow().await;
    let table = until_doctor_is_content().await;
    for words in [
        "issuer:dev",
        "lease/issuer",
        "trust/conversion-webhook",
        "reach/cluster-gate",
        "secretclass/tls",
        "are connected",
        "node2   secrets",
    ] {
        assert!(table.contains(words), "{words} is not in {table}");
    }
    let csi_node = installation.workload("csi-node");
    csi_node
        .set_variable("KEYRAIL_KUBELET_DIR", Some("/dev/shm/kubelet"))
        .await;
    plugin::until_doctor_finds("node/", "--kubelet-dir").await;
    csi_node.set_variable("KEYRAIL_KUBELET_DIR", None).await;
    csi_node.until_settled().await;
    until_doctor_is_content().await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn doctor_expects_no_driver_on_nodes_that_csi_node_leaves_out() {
    let sandbox = Sandbox::new().await;
    let mut names = Vec::new();
    for (key, value) in [
        ("eks.amazonaws.com/compute-type", "fargate"),
        ("type", "virtual-kubelet"),
    ] {
        let labels =
            json!({"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64", key: value});
        let name = unique(value);
        sandbox
            .create_cluster_wide(NODE, &name, json!({"metadata": {"labels": labels}}))
            .await;
        names.push(name);
    }
    let table = until_doctor_is_content().await;
    for words in names
        .iter()
        .map(String::as_str)
        .chain(["leaves out 2 more"])
    {
        assert!(table.contains(words), "{words} is not in {table}");
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn doctor_names_each_object_that_the_install_lacks() {
    let mut installation = Installation::borrow().await;
    let cluster = installation.cluster.clone();
    for (kind, name) in [
        (CSI_DRIVER, DRIVER),
        (STORAGE_CLASS, DRIVER),
        (CRD, "truststores.secrets.stackable.tech"),
        (POLICY_BINDING, "keyrail-csi-node-pods"),
    ] {
        installation.keep(kind, name).await;
        cluster.all(kind).destroy(name).await;
        let finding = format!("{} {name} does not exist", kind.1);
        plugin::until_doctor_finds(&kind.1.to_lowercase(), &finding).await;
        installation.restore_objects().await;
    }
    // A running issuer would put it back.
    let frozen = installation.workload("issuer").freeze().await;
    cluster.all(CLASS).delete("tls").await;
    let (status, table) = plugin::run("doctor --request-timeout 1s").await;
    drop(frozen);
    assert!(
        status == 1 && table.contains("SecretClass tls does not exist"),
        "{table}"
    );
    cluster
        .all(CLASS)
        .until("tls", "to be back", |back| {
            back["status"]["conditions"][0]["status"] == "True"
        })
        .await;
}
