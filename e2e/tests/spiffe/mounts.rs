//! What a Pod waits for, what a deleting one does not, and what outlives a process.

use std::fs;

use keyrail_e2e::{
    FakeNode, PodSpec, Sandbox, eventually,
    kinds::CLASS,
    name, plugin, promptly,
    socket::{Socket, VOLUME, call, token},
    soon, unique,
};
use keyrail_spiffe_grpc::workload::X509svidRequest;
use rustix::mount::{UnmountFlags, mount_bind, unmount};
use serde_json::json;
use tonic::Code;

use crate::assert_refused;

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_pod_waits_for_its_class_and_hears_of_an_svid_that_runs_out() {
    let (sandbox, class) = (Sandbox::new().await, unique("class"));
    let here = &sandbox.namespace;
    let writable =
        PodSpec::new("writable").volume(VOLUME, "csi", json!({"driver": "csi.spiffe.io"}));
    let writable = sandbox.create(writable).await;
    let plain = sandbox
        .create(PodSpec::new("plain").socket(Some("tls")))
        .await;
    let leaving = sandbox
        .create(PodSpec::new("leaving").socket(Some(&class)))
        .await;
    let pod = sandbox
        .create(PodSpec::new("web").socket(Some(&class)))
        .await;

    sandbox
        .event(&writable, "InvalidOption", &["readOnly: true"])
        .await;
    plugin::until_it_explains(here, "writable", "options", "readOnly: true", "kubectl").await;
    sandbox
        .event(&plain, "InvalidClass", &["autoTls.spiffe"])
        .await;
    plugin::until_it_explains(
        here,
        "plain",
        "class",
        "does not serve the Workload API",
        "kubectl",
    )
    .await;
    sandbox.event(&leaving, "WaitingForClass", &[&class]).await;
    plugin::until_it_explains(here, "web", "class", "does not exist", "kubectl").await;
    sandbox.pods().delete(name(&leaving)).await;
    soon("a deleting Pod", sandbox.pods().until_gone(name(&leaving))).await;

    let spec = json!({"spec": sandbox.spiffe_spec(json!({"x509Lifetime": "30s"}))});
    sandbox
        .create_cluster_wide(CLASS, &class, spec.clone())
        .await;
    let socket = Socket::in_pod(&sandbox.until_ready(&pod).await);
    let mut client = socket.raw().await;
    let mut svids = client
        .fetch_x509svid(call(X509svidRequest {}))
        .await
        .unwrap()
        .into_inner();

    sandbox.cluster.all(CLASS).delete(&class).await;
    sandbox
        .event(&pod, "RenewalFailed", &["expires at", &class])
        .await;
    sandbox.event(&pod, "CertificateExpired", &[&class]).await;
    let end = soon("the stream to end", async {
        while svids.message().await?.is_some() {}
        Ok(())
    });
    assert_refused(end.await, Code::Unavailable, &class);
    let (status, said) = plugin::run(&format!("inspect web -n {here}")).await;
    assert!(status == 1 && said.contains("CertificateExpired"), "{said}");
    let tenant = plugin::as_user_with(&sandbox, "view").await;
    plugin::until_first_line_has(&format!("web {tenant}"), "its SVID expired").await;

    sandbox.cluster.all(CLASS).create(&class, spec).await;
    sandbox.event(&pod, "VolumeRecovered", &[]).await;
    client
        .fetch_x509svid(call(X509svidRequest {}))
        .await
        .unwrap();
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_killed_process_serves_its_own_sockets_again_and_needs_no_bus_to_let_a_pod_go() {
    let sandbox = Sandbox::new().await;
    let class = sandbox.spiffe_class(json!({})).await;
    let mut node = FakeNode::for_binary("workload-api", &sandbox.cluster).await;
    node.start_driver().await;
    let create = async |name| {
        let pod = PodSpec::new(name).on(&node.name).socket(Some(&class));
        let pod = sandbox.create(pod).await;
        let mount = node.mount(&pod, VOLUME);
        (pod, mount)
    };
    let ((_, running), (of_spire, foreign), (late_pod, late)) = (
        create("running").await,
        create("foreign").await,
        create("late").await,
    );
    let socket = Socket::in_directory(running.publish().await.0);
    let shared = node.root.path().join("spire");
    for directory in [&shared, &foreign.volume.0] {
        fs::create_dir(directory).unwrap();
    }
    mount_bind(&shared, &foreign.volume.0).unwrap();

    // A Pod that drains keeps its identity.
    sandbox.pods().delete("running").await;
    node.start_driver().await;
    sandbox
        .event(&of_spire, "NotAdopted", &["another driver has mounted"])
        .await;
    assert_eq!(fs::read_dir(&shared).unwrap().count(), 0);
    unmount(&foreign.volume.0, UnmountFlags::DETACH).unwrap();
    let token = eventually("the socket", async || {
        let client = spiffe::WorkloadApiClient::connect_to(socket.address()).await?;
        client.fetch_x509_svid().await?;
        Ok(token(&mut socket.raw().await, "db").await?)
    })
    .await;
    running.publish().await;
    assert!(!node.driver().log().contains(&token));

    let flags = [
        "--node-name",
        &node.name.clone(),
        "--bus-url=tls://localhost:1",
    ];
    node.launch(&flags);
    node.driver()
        .until_it_says("/metrics", "keyrail_sockets 2")
        .await;
    let held = late.begin();
    sandbox
        .event(&late_pod, "KeyrailUnavailable", &["bus"])
        .await;
    sandbox.pods().delete("late").await;
    assert_refused(
        promptly("a deleting Pod", held).await.unwrap(),
        Code::NotFound,
        "being deleted",
    );
    assert_refused(
        promptly("its next call", late.try_publish()).await,
        Code::NotFound,
        "being deleted",
    );
    running.unpublish().await;
    assert!(!late.volume.0.exists() && !running.volume.0.exists());
}
