//! Losses and outages that touch the whole cluster.

use std::{
    fs,
    time::{Duration, Instant},
};

use futures::future::join_all;
use jiff::Timestamp;
use keyrail_e2e::{
    Cluster, FakeNode, Frozen, PodSpec, Sandbox, Volume, Workload,
    kinds::{CLAIM, CLASS, CRD, Kind},
    name,
    openssl::Ca,
    plugin, text, uid, until,
};
use serde_json::{Value, json};

const LIFETIME: &str = "backend.autotls.cert.lifetime";

fn as_new(mut object: Value) -> Value {
    object["metadata"] = json!({"labels": object["metadata"]["labels"], "annotations": object["metadata"]["annotations"]});
    object
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_default_class_comes_back_as_it_was() {
    let sandbox = Sandbox::new().await;
    let (classes, planted) = (sandbox.cluster.all(CLASS), Ca::new("planted", 30));
    let usual = classes.get("tls").await;
    sandbox
        .put_secret(
            "secret-provisioner-tls-ca",
            json!({}),
            json!({"0.ca.crt": planted.certificate, "0.ca.key": planted.key}),
        )
        .await;
    let elsewhere =
        json!({"autoTls": {"ca": {"secret": {"name": "ca", "namespace": sandbox.namespace}}}});
    let edited = classes
        .patch("tls", json!({"spec": {"backend": elsewhere}}))
        .await;
    let copies = sandbox
        .cluster
        .within(keyrail_e2e::SYSTEM, keyrail_e2e::kinds::CONFIG_MAP);
    let place = format!("{}/ca", sandbox.namespace);
    copies
        .until("default-class", "to follow", |copy| {
            copy["data"].to_string().contains(&place)
        })
        .await;

    classes.delete("tls").await;
    let back = classes
        .until("tls", "to be back", |class| uid(class) != uid(&edited))
        .await;
    classes.patch("tls", json!({"spec": usual["spec"]})).await;
    assert_eq!(back["spec"], edited["spec"]);
    classes
        .until("tls", "to serve", |class| {
            class["status"]["caSecret"] == usual["status"]["caSecret"]
        })
        .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn running_volumes_whose_records_are_truncated_are_adopted_and_renewed() {
    let sandbox = Sandbox::new().await;
    let short = [(LIFETIME, "20s"), ("keyrail.dev/renewal", "in-place")];
    let pod = sandbox
        .until_ready(
            &sandbox
                .create(PodSpec::new("web").inline("a", &short).claim("b", &short))
                .await,
        )
        .await;
    let claim = sandbox.objects(CLAIM).get("web-b").await;
    let volumes =
        ["a", text(&claim["spec"]["volumeName"])].map(|directory| Volume::of(&pod, directory));
    let csi_node = Workload::new(&sandbox.cluster, "csi-node");
    let frozen = csi_node.freeze().await;
    let records = fs::read_dir("/var/lib/kubelet/plugins/secrets.stackable.tech/volumes")
        .unwrap()
        .flatten();
    let ours = records.filter(|record| record.file_name().to_string_lossy().starts_with(uid(&pod)));
    assert_eq!(
        ours.map(|record| fs::write(record.path(), "").unwrap())
            .count(),
        2
    );
    for driver in csi_node.pods().await {
        rustix::process::kill_process(Workload::process_of(&driver), rustix::process::Signal::KILL)
            .unwrap();
    }
    drop(frozen);
    csi_node
        .log_line(&[
            &format!("pod={}/web ", sandbox.namespace),
            "volume=b",
            "adopted",
        ])
        .await;
    join_all(volumes.iter().map(Volume::until_renewed)).await;
    sandbox.exec(&pod, "cat /a/tls.key /b/tls.key").unwrap();
    csi_node.until_settled().await;
    until("explain to be content", async || {
        plugin::run(&format!("explain web -n {}", sandbox.namespace))
            .await
            .0
            == 0
    })
    .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn known_pods_are_renewed_through_three_minutes_without_the_api_server() {
    let sandbox = Sandbox::new().await;
    sandbox
        .put_secret("password", json!({}), json!({"password": "secret"}))
        .await;
    let store = [
        (LIFETIME, "90s"),
        ("format", "tls-pkcs12"),
        ("keyrail.dev/pkcs12-password-secret", "password"),
    ];
    let stores = ["store1", "store2", "store3", "store4"];
    let pod = PodSpec::new("web").inline("tls", &[(LIFETIME, "60s")]);
    let pod = stores
        .iter()
        .fold(pod, |pod, name| pod.inline(name, &store));
    let issuer = Workload::new(&sandbox.cluster, "issuer");
    issuer.scale(1).await;
    let pod = sandbox.until_ready(&sandbox.create(pod).await).await;
    let (volume, stores) = (
        Volume::of(&pod, "tls"),
        stores.map(|name| Volume::of(&pod, name)),
    );
    // A node whose token no issuer has seen.
    let mut stranger = FakeNode::without_driver(&sandbox.cluster).await;
    let waiting = sandbox
        .create(PodSpec::new("new").on(&stranger.name).inline("tls", &[]))
        .await;
    stranger.start_driver().await;
    let mut mount = stranger.mount(&waiting, "tls");
    mount.timeout = Duration::from_secs(40);
    // This replica has seen neither the node's token nor the password, and is the quicker to answer.
    issuer.scale(2).await;

    let (frozen, began) = (
        Frozen::new(vec![keyrail_e2e::daemon("kube-apiserver")]),
        Instant::now(),
    );
    let call = mount.begin();
    let mut glances = tokio::time::interval(Duration::from_secs(1));
    while began.elapsed() < Duration::from_secs(180) {
        glances.tick().await;
        let now = Timestamp::now();
        let in_stores = stores.iter().map(|it| (it, it.leaf_in_keystore("secret")));
        for (volume, leaf) in in_stores.chain([(&volume, volume.leaf())]) {
            assert!(
                now < leaf.not_after(),
                "{volume:?} expired after {:?}",
                began.elapsed()
            );
        }
    }
    drop(frozen);
    let refusal = call.await.unwrap().unwrap_err();
    assert!(
        refusal
            .message()
            .contains("the API server cannot be reached"),
        "{refusal}"
    );
    mount.publish().await;
    assert!(
        sandbox
            .events(&waiting)
            .await
            .iter()
            .all(|(reason, _)| reason != "NodeNotAuthenticated")
    );
    join_all(
        Workload::all(&sandbox.cluster)
            .await
            .iter()
            .map(Workload::until_settled),
    )
    .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn an_issuer_that_starts_draws_no_crowd_and_no_false_event() {
    const VOLUMES: usize = 40;
    let sandbox = Sandbox::new().await;
    let mut node = FakeNode::without_driver(&sandbox.cluster).await;
    // The node's regular round comes at a random time, and would pass for a crowd.
    node.start_driver_with(&["--check-every", "1d"]).await;
    let class = sandbox.quick_class(json!({})).await;
    let issuer = Workload::new(&sandbox.cluster, "issuer");
    let checks = async || {
        issuer
            .metric(r#"keyrail_issuer_verdicts_total{verdict="checked"}"#)
            .await
            .iter()
            .sum::<f64>()
    };
    let pod = PodSpec::new("web")
        .on(&node.name)
        .inline("short", &[("class", &class), (LIFETIME, "4s")]);
    let pod = (0..VOLUMES).fold(pod, |pod, number| {
        pod.inline(&format!("v{number}"), &[("class", &class)])
    });
    let (pod, before) = (sandbox.create(pod).await, checks().await);
    let short = node.mount(&pod, "short").publish().await;
    join_all(
        (0..VOLUMES).map(async |number| node.mount(&pod, &format!("v{number}")).publish().await),
    )
    .await;
    until("each volume's first look", async || {
        checks().await >= before + VOLUMES as f64
    })
    .await;
    short.until_renewed().await;

    issuer.roll().await;
    short.until_renewed().await;
    short.until_renewed().await;
    let crowd = checks().await;
    assert!(crowd < VOLUMES as f64 / 2.0, "{crowd} checks");
    assert!(
        sandbox
            .events(&pod)
            .await
            .iter()
            .all(|(reason, _)| reason != "RenewalFailed")
    );
    // News still travels.
    sandbox
        .cluster
        .all(CLASS)
        .patch(&class, json!({"spec": {"policy": {}}}))
        .await;
    until("the checks", async || checks().await >= VOLUMES as f64).await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn an_expired_certificate_shows_everywhere_even_if_it_is_not_the_one_that_we_wrote() {
    let sandbox = Sandbox::new().await;
    let pod = PodSpec::new("web")
        .inline("tls", &[])
        .inline("short", &[(LIFETIME, "2s")]);
    let pod = sandbox.until_ready(&sandbox.create(pod).await).await;
    let old = Volume::of(&pod, "short").read("tls.crt");
    // Its first looks are over once it has the Pod's IP, and it is not due for hours.
    Volume::of(&pod, "short").until_renewed().await;
    Volume::of(&pod, "short").until_renewed().await;
    fs::write(Volume::of(&pod, "tls").0.join("tls.crt"), old).unwrap();

    sandbox
        .event(&pod, "CertificateExpired", &["volume tls", "expired at"])
        .await;
    let csi_node = Workload::new(&sandbox.cluster, "csi-node");
    assert!(
        csi_node
            .metric(r#"keyrail_volumes_in_trouble{state="expired"}"#)
            .await
            .iter()
            .sum::<f64>()
            >= 1.0
    );
    let expiries = csi_node
        .metric("keyrail_certificate_expiry_timestamp_seconds")
        .await;
    assert!(
        expiries
            .iter()
            .any(|expiry| (1.0..=Timestamp::now().as_second() as f64).contains(expiry))
    );
    plugin::until_it_explains(
        &sandbox.namespace,
        "web",
        "files",
        "expired at",
        "describe pod web",
    )
    .await;
    let (status, table) = plugin::run(&format!("inspect web -n {}", sandbox.namespace)).await;
    assert!(
        status == 1 && table.contains("CertificateExpired: volume tls"),
        "{table}"
    );
    plugin::until_doctor_finds(
        &format!("pod/{}/web", sandbox.namespace),
        "volume tls: its certificate expired",
    )
    .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn doctor_names_each_object_that_the_install_lacks() {
    let cluster = Cluster::as_admin().await;
    for (kind, name) in [
        (
            Kind("storage.k8s.io/v1", "CSIDriver", "csidrivers"),
            "secrets.stackable.tech",
        ),
        (
            Kind("storage.k8s.io/v1", "StorageClass", "storageclasses"),
            "secrets.stackable.tech",
        ),
        (CRD, "truststores.secrets.stackable.tech"),
        (keyrail_e2e::kinds::POLICY_BINDING, "keyrail-csi-node-pods"),
    ] {
        let objects = cluster.all(kind);
        let object = objects.get(name).await;
        objects.destroy(name).await;
        plugin::until_doctor_finds(
            &kind.1.to_lowercase(),
            &format!("{} {name} does not exist", kind.1),
        )
        .await;
        objects.create(name, as_new(object)).await;
    }
    // A running issuer would put it back.
    let (frozen, class) = (
        Workload::new(&cluster, "issuer").freeze().await,
        cluster.all(CLASS).get("tls").await,
    );
    cluster.all(CLASS).delete(name(&class)).await;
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
