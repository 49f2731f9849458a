//! From the state that secret-operator leaves. The state is rebuilt here from its description.

use std::fs;

use keyrail_e2e::{
    PodSpec, Sandbox, Volume, Workload,
    kinds::{Kind, OLD_CLASS, PERSISTENT_VOLUME, SECRET},
    kubectl,
    openssl::{self, Ca},
    state_file, until,
};
use keyrail_volume::DRIVER;
use rustix::mount::{MountFlags, mount};
use serde_json::{Value, json};

const CSI_DRIVER: Kind = Kind("storage.k8s.io/v1", "CSIDriver", "csidrivers");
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

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn keyrail_takes_over_secret_operators_driver_ca_and_volumes() {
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

    // Over it, a second mount with plain files and no record, as a repeated publish of secret-operator's leaves.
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
    cluster.all(CSI_DRIVER).delete(DRIVER).await;
    let spec = json!({"attachRequired": false, "podInfoOnMount": true, "fsGroupPolicy": "File", "volumeLifecycleModes": ["Persistent"]});
    cluster
        .all(CSI_DRIVER)
        .create(DRIVER, json!({"spec": spec}))
        .await;

    // The steps of docs/migration.md.
    let apply = format!(
        "apply --server-side --force-conflicts --field-manager=xtask -k {}",
        state_file("kustomize").display()
    );
    assert!(
        kubectl(&apply)
            .unwrap_err()
            .to_string()
            .contains("volumeLifecycleModes")
    );
    kubectl(&format!("delete csidriver {DRIVER}"))
        .and(kubectl(&apply))
        .unwrap();
    Workload::new(cluster, "csi-node").roll().await;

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
    assert!(sandbox.objects(SECRET).get("ca").await == stored);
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
