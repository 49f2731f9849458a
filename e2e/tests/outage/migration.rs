//! From the state that secret-operator leaves. The state is rebuilt here from its description.

mod policies;

use std::{fs, os::unix::fs::PermissionsExt};

use keyrail_e2e::{
    Installation, PodSpec, Sandbox, Volume,
    kinds::{CSI_DRIVER, DAEMON_SET, DEPLOYMENT, NAMESPACE, OLD_CLASS, PERSISTENT_VOLUME, SECRET},
    migration::{migrate, old_workload, put_back_old_driver, try_migrate},
    openssl::{self, Ca},
    until,
};
use keyrail_volume::DRIVER;
use rustix::mount::{MountFlags, mount};
use serde_json::{Value, json};

const OLD_CA: &str = "-newkey rsa:2048 -days 300 -subj /CN=old";

/// A Pod whose claim is bound to a PersistentVolume as the provisioner sidecar wrote them.
async fn old_pod(sandbox: &Sandbox, class: &str) -> Value {
    let (mut pod, name) = (
        PodSpec::new("web-0").claim("tls", &[("class", class), ("scope", "node")]),
        format!("old-{class}"),
    );
    let template = &mut pod.manifest["spec"]["volumes"][0]["ephemeral"]["volumeClaimTemplate"];
    template["spec"]["volumeName"] = name.clone().into();
    let mut attributes = template["metadata"]["annotations"].clone();
    attributes["secrets.stackable.tech/internal.pvc.name"] = "web-0-tls".into();
    attributes["storage.kubernetes.io/csiProvisionerIdentity"] = format!("1-{DRIVER}").into();
    let volume = json!({
        "metadata": {
            "annotations": {"pv.kubernetes.io/provisioned-by": DRIVER},
            "finalizers": ["external-provisioner.volume.kubernetes.io/finalizer"],
        },
        "spec": {
            "capacity": {"storage": "1"}, "accessModes": ["ReadWriteOnce"], "storageClassName": DRIVER,
            "persistentVolumeReclaimPolicy": "Delete",
            "csi": {"driver": DRIVER, "volumeHandle": name, "volumeAttributes": attributes},
        },
    });
    sandbox
        .create_cluster_wide(PERSISTENT_VOLUME, &name, volume)
        .await;
    sandbox.until_ready(&sandbox.create(pod).await).await
}

/// Its DaemonSet would stop a run for its kubelet directory, if it were believed.
async fn tenant_posing_as_the_old_driver() -> Sandbox {
    let tenant = Sandbox::new().await;
    let baseline =
        json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "baseline"}}});
    tenant
        .cluster
        .all(NAMESPACE)
        .patch(&tenant.namespace, baseline)
        .await;
    let mut set = old_workload("DaemonSet", "secret-operator");
    set["spec"]["template"]["spec"]["volumes"][0]["hostPath"]["path"] =
        format!("/other/plugins/{DRIVER}").into();
    let set = tenant
        .objects(DAEMON_SET)
        .create("secret-operator", set)
        .await;
    tenant.event(&set, "FailedCreate", &["PodSecurity"]).await;
    tenant
}

/// With the old driver's workloads and CSIDriver in csi-node's place.
async fn migrate_twice(sandbox: &Sandbox, ca: &Value) {
    let (drivers, folder) = (
        sandbox.cluster.all(CSI_DRIVER),
        tempfile::tempdir().unwrap(),
    );
    put_back_old_driver(&sandbox.cluster).await;
    for kind in [DEPLOYMENT, DAEMON_SET] {
        sandbox
            .objects(kind)
            .create("secret-operator", old_workload(kind.1, "secret-operator"))
            .await;
    }
    until("the old Pods", async || {
        sandbox.pods().list().await.len() == 4
    })
    .await;
    let tenant = tenant_posing_as_the_old_driver().await;

    let backup = folder.path().join("cas.json");
    let plan = migrate(&backup, "").await.to_string();
    assert!(
        plan.contains(&format!(
            "delete DaemonSet {}/secret-operator",
            sandbox.namespace
        )),
        "{plan}"
    );
    assert!(!backup.exists() && sandbox.objects(DAEMON_SET).exists("secret-operator").await);
    let (status, stopped) =
        try_migrate(&folder.path().join("first.json"), "--yes --timeout 1ms").await;
    assert!(
        status == 2 && stopped.contains("stopped at `rehearse`"),
        "{stopped}"
    );
    assert!(sandbox.objects(DAEMON_SET).exists("secret-operator").await);
    let done = migrate(&backup, "--yes").await;
    assert!(
        done["remaining"]
            .to_string()
            .contains(&format!("{}/secret-operator has no Pod", tenant.namespace))
    );
    assert!(tenant.objects(DAEMON_SET).exists("secret-operator").await);
    assert!(
        done["steps"]
            .as_array()
            .unwrap()
            .iter()
            .all(|step| step["state"] == "ok"),
        "{done}"
    );
    assert!(
        sandbox.objects(DAEMON_SET).list().await.is_empty()
            && sandbox.objects(DEPLOYMENT).list().await.is_empty()
    );

    let saved: Value = serde_json::from_slice(&fs::read(&backup).unwrap()).unwrap();
    assert!(
        saved["items"]
            .as_array()
            .unwrap()
            .iter()
            .any(|secret| secret["data"] == ca["data"])
    );
    assert_eq!(
        fs::metadata(&backup).unwrap().permissions().mode() & 0o777,
        0o600
    );
    let driver = drivers.get(DRIVER).await;
    migrate(&folder.path().join("again.json"), "--yes").await;
    assert_eq!(drivers.get(DRIVER).await, driver);
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn keyrail_takes_over_secret_operators_driver_ca_and_volumes() {
    let mut installation = Installation::borrow().await;
    installation.keep(CSI_DRIVER, DRIVER).await;
    let sandbox = Sandbox::new().await;
    let (cluster, class) = (&sandbox.cluster, keyrail_e2e::unique("class"));
    // Its CA has an authority key identifier with nothing in it.
    let ca = Ca::with(
        &format!(
            "{OLD_CA} -addext subjectKeyIdentifier=hash -addext authorityKeyIdentifier=DER:30:00"
        ),
        None,
    );
    sandbox
        .put_secret(
            "ca",
            Value::Null,
            json!({"0.ca.crt": ca.certificate, "0.ca.key": ca.key}),
        )
        .await;
    let stored = sandbox.objects(SECRET).get("ca").await;
    sandbox
        .create_cluster_wide(OLD_CLASS, &class, json!({"spec": sandbox.auto_tls(true)}))
        .await;
    let (pod, old_name) = (old_pod(&sandbox, &class).await, format!("old-{class}"));
    let old = Volume::of(&pod, &old_name);
    old.check().unwrap();

    // Over it, a second mount with plain files and no record, as a repeated publish of
    // secret-operator's leaves.
    mount("stacked", &old.0, "tmpfs", MountFlags::empty(), None).unwrap();
    [("ca.crt", &ca.certificate), ("ca.key", &ca.key)]
        .iter()
        .for_each(|(file, text)| fs::write(old.0.join(file), text).unwrap());
    let leaf = "req -x509 -config /dev/null -newkey rsa:2048 -nodes -days 1 -subj /CN=old -addext basicConstraints=CA:FALSE";
    openssl::run(
        &old.0,
        &format!("{leaf} -CA ca.crt -CAkey ca.key -keyout tls.key -out tls.crt"),
    )
    .unwrap();
    for record in fs::read_dir(format!("/var/lib/kubelet/plugins/{DRIVER}/volumes"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        if record.to_string_lossy().contains(keyrail_e2e::uid(&pod)) {
            fs::remove_file(record).unwrap();
        }
    }
    migrate_twice(&sandbox, &stored).await;

    let new = sandbox
        .until_ready(
            &sandbox
                .create(PodSpec::new("new").inline("tls", &[("class", &class)]))
                .await,
        )
        .await;
    let (new, old_leaf) = (Volume::of(&new, "tls"), old.leaf());
    for (one, other) in [(&old, &new), (&new, &old)] {
        one.openssl(&format!(
            "verify -CAfile ca.crt {}",
            other.0.join("tls.crt").display()
        ))
        .unwrap();
    }
    let socket = format!("/var/lib/kubelet/plugins/{DRIVER}/csi.sock");
    let mut repeat =
        keyrail_e2e::Mount::new("/var/lib/kubelet".as_ref(), socket.as_ref(), &pod, "tls");
    fs::remove_dir(repeat.volume.0.parent().unwrap()).unwrap();
    repeat.request.target_path = old.0.display().to_string();
    repeat.publish().await;
    assert_eq!((old.leaf(), old.mounts().len()), (old_leaf, 2));

    sandbox.pods().delete("web-0").await;
    cluster.all(PERSISTENT_VOLUME).until_gone(&old_name).await;
    until("both mounts to go", async || {
        old.mounts().is_empty() && !old.0.exists()
    })
    .await;

    // The way back: even after a rotation, the Secret has only numbered pairs with PKCS#8 keys.
    assert!(sandbox.objects(SECRET).get("ca").await["data"] == stored["data"]);
    assert_eq!(
        keyrail_e2e::plugin::run(&format!("rotate-ca {class} --no-wait"))
            .await
            .0,
        0
    );
    let rotated = sandbox.objects(SECRET).get("ca").await;
    assert_eq!(
        Vec::from_iter(rotated["data"].as_object().unwrap().keys()),
        ["0.ca.crt", "0.ca.key", "1.ca.crt", "1.ca.key"]
    );
    assert!(
        cluster
            .secret_value(&sandbox.namespace, "ca", "1.ca.key")
            .await
            .starts_with(b"-----BEGIN PRIVATE KEY-----")
    );
}
