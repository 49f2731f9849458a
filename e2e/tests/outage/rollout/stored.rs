//! What was stored before the roll is taken over whole: classes, CAs, volumes and their records.
//!
//! Only under `cargo xtask upgrade` is it an earlier release that stored them.

use std::fs;

use futures::future::join_all;
use jiff::{SignedDuration, Timestamp};
use keyrail_api::secrets_store::{DRIVER, REFRESH_ANNOTATION};
use keyrail_e2e::{
    PodSpec, Sandbox, Volume, Workload,
    kinds::{
        CLAIM, CONFIG_MAP, DAEMON_SET, DEPLOYMENT, OLD_CLASS, PROVIDER_CLASS, SECRET, TRUST_STORE,
    },
    name,
    openssl::Ca,
    provider::{self, SOCKETS},
    replicas::{is_serving, until_serving, workload},
    restart_time, text, uid, unique, until,
};
use serde_json::{Value, json};
use tempfile::TempDir;

const SHORT: (&str, &str) = ("backend.autotls.cert.lifetime", "30s");

/// Returns the check to run after the roll.
pub async fn store() -> impl Future<Output = ()> {
    let sandbox = Sandbox::new().await;
    let (generated, supplied) = create_classes(&sandbox).await;
    let store = TempDir::new().unwrap();
    provide_outside_store(&sandbox, &store).await;
    let trust_store = json!({"spec": {"secretClassName": generated}});
    sandbox
        .objects(TRUST_STORE)
        .create("trust", trust_store)
        .await;
    let outside = json!({"driver": DRIVER, "readOnly": true, "volumeAttributes": {"secretProviderClass": "app"}});
    let pod = PodSpec::new("web")
        .inline("inline", &[("class", &supplied), SHORT])
        .claim("claim", &[("class", &generated), SHORT])
        .inline("lasting", &[("class", &generated)])
        .volume("outside", "csi", outside);
    let pod = sandbox.until_ready(&sandbox.create(pod).await).await;
    let claim = sandbox.objects(CLAIM).get("web-claim").await;
    let short_lived = [
        Volume::of(&pod, "inline"),
        Volume::of(&pod, text(&claim["spec"]["volumeName"])),
    ];
    let lasting = Volume::of(&pod, "lasting");
    let signers = short_lived.each_ref().map(Volume::signer);
    let lasting_leaf = lasting.leaf();
    sandbox
        .objects(CONFIG_MAP)
        .until("trust", "to be written", |_| true)
        .await;
    let objects = stored_objects(&sandbox).await;
    let options = [("class", &*generated), ("scope", "pod")];
    let reads_once = PodSpec::new("")
        .running("cat /inline/tls.key /claim/tls.key >/dev/null; exec sleep infinity");
    workload(
        &sandbox,
        DEPLOYMENT,
        "idle",
        1,
        reads_once
            .inline("inline", &options)
            .claim("claim", &options),
    )
    .await;
    let replica = until_serving(&sandbox, "idle", 1).await.remove(0);

    async move {
        join_all(short_lived.iter().map(Volume::until_renewed)).await;
        for (volume, signer) in short_lived.iter().zip(signers) {
            assert_eq!(volume.signer(), signer, "another CA signed {volume:?}");
            // A check can fall between two renewals, and read the key of one and the leaf of the
            // other.
            keyrail_e2e::eventually("a whole set of files", async || volume.check()).await;
        }
        assert!(
            lasting.leaf() == lasting_leaf,
            "a certificate that was not due was replaced"
        );
        lasting.check().unwrap();
        assert_eq!(stored_objects(&sandbox).await, objects);

        fs::write(store.path().join("password"), "second").unwrap();
        let refresh = json!({"metadata": {"annotations": {REFRESH_ANNOTATION: "now"}}});
        sandbox.pods().patch("web", refresh).await;
        let outside = Volume::of(&pod, "outside");
        until("the outside store's file to follow", async || {
            outside.read("password") == "second"
        })
        .await;
        let second = |secret: &Value| secret["data"]["password"] == "c2Vjb25k";
        sandbox
            .objects(SECRET)
            .until("synced", "to follow", second)
            .await;

        let in_an_hour = Timestamp::now() + SignedDuration::from_hours(1);
        let kept = sandbox.pods().get(name(&replica)).await;
        assert!(
            is_serving(&kept) && restart_time(&kept) > Some(in_an_hour),
            "the roll restarts {kept}"
        );
        let after = sandbox.pods().get("web").await;
        assert_eq!(uid(&after), uid(&pod));
        assert_eq!(after["status"]["containerStatuses"][0]["restartCount"], 0);
        // A volume whose record cannot be read is adopted from its files, which would hide the break.
        let logs = Workload::new(&sandbox.cluster, "csi-node").logs().await;
        let is_lost = |line: &&str| line.contains("dropping a record") || line.contains("adopted");
        assert_eq!(logs.lines().filter(is_lost).collect::<Vec<_>>(), [""; 0]);
    }
}

/// One class with a generated CA, written in the old API version, and one with a supplied CA.
async fn create_classes(sandbox: &Sandbox) -> (String, String) {
    let spec = json!({"spec": sandbox.auto_tls(true)});
    let generated = sandbox
        .create_cluster_wide(OLD_CLASS, &unique("class"), spec)
        .await;
    let ca = Ca::new("supplied", 30);
    sandbox
        .put_secret(
            "own-ca",
            json!({}),
            json!({"0.ca.crt": ca.certificate, "0.ca.key": ca.key}),
        )
        .await;
    let mut spec = sandbox.auto_tls(false);
    spec["backend"]["autoTls"]["ca"]["secret"]["name"] = "own-ca".into();
    (name(&generated).to_owned(), sandbox.class(spec).await)
}

/// Runs `test-provider` on `store`, with a class `app` that syncs its `password` into a Secret.
async fn provide_outside_store(sandbox: &Sandbox, store: &TempDir) {
    fs::write(store.path().join("password"), "first").unwrap();
    let provider = unique("test");
    let container = json!({
        "name": "provider",
        "image": "localhost/test-provider:dev",
        "args": [format!("{SOCKETS}/{provider}.sock")],
        "securityContext": {"runAsUser": 0},
    });
    let set = provider::daemon_set(
        json!({"containers": [container]}),
        &[store.path().to_str().unwrap()],
    );
    sandbox.objects(DAEMON_SET).create("provider", set).await;
    let synced = json!({"secretName": "synced", "type": "Opaque", "data": [{"key": "password", "objectName": "password"}]});
    let spec = json!({"provider": provider, "parameters": {"store": store.path()}, "secretObjects": [synced]});
    sandbox
        .objects(PROVIDER_CLASS)
        .create("app", json!({"spec": spec}))
        .await;
}

/// The identity and data of the two CA Secrets and of the TrustStore's ConfigMap.
async fn stored_objects(sandbox: &Sandbox) -> Vec<(String, Value)> {
    let mut objects = Vec::new();
    for (kind, name) in [(SECRET, "ca"), (SECRET, "own-ca"), (CONFIG_MAP, "trust")] {
        let object = sandbox.objects(kind).get(name).await;
        objects.push((uid(&object).to_owned(), object["data"].clone()));
    }
    objects
}
