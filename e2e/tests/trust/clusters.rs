//! Two classes that follow each other's bundles, as those of two clusters would.

use keyrail_e2e::{
    Handshakes, PodSpec, SYSTEM, Volume, Workload,
    audit::Mark,
    federation::{Site, until_without, while_checking},
    kinds::{CLASS, CONFIG_MAP, SECRET},
    openssl::{Ca, verify},
    plugin,
    socket::Socket,
    until,
};
use kube::api::ListParams;
use serde_json::{Value, json};

fn as_roots(endpoint: &Value) -> Value {
    json!({"additionalTrustRoots": [{"bundleEndpoint": endpoint}]})
}

/// A rotation of each, with an outage of the second's endpoint between.
async fn rotate_both(a: &Site, b: &Site) {
    a.sandbox.rotate_ca(&a.class, "40s").await;
    b.link.cut();
    let said = a.until_bundles("BundleStale").await;
    assert!(said.contains("the last good bundle is in use"), "{said}");
    plugin::until_doctor_finds(&format!("secretclass/{}", a.class), "no answer").await;
    let (issuers, series) = (
        Workload::new(&a.sandbox.cluster, "issuer"),
        format!("keyrail_stale_bundles{{class=\"{}\"}}", a.class),
    );
    until("the metric", async || {
        issuers.metric(&series).await.contains(&1.0)
    })
    .await;
    b.link.mend();
    a.until_bundles("Fetched").await;
    b.sandbox.rotate_ca(&b.class, "40s").await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn volumes_of_two_clusters_talk_through_rotations_and_no_withdrawn_ca_comes_back() {
    let (a, b) = tokio::join!(Site::new("2s"), Site::new("2s"));
    let (old_of_a, old_of_b) = (a.first_ca().await, b.first_ca().await);
    a.follow(as_roots(&a.endpoint_of(&b).await), "Fetched")
        .await;
    b.follow(as_roots(&b.endpoint_of(&a).await), "Fetched")
        .await;
    let of_a = |server: PodSpec| server.inline("tls", &[("class", &a.class)]);
    let handshakes = Handshakes::between(&a.sandbox, of_a, &[("class", &b.class)]).await;
    handshakes.until_more_succeed(Handshakes::RELOADING).await;

    rotate_both(&a, &b).await;
    let client = a.sandbox.pods().get(Handshakes::RELOADING).await;
    let volumes = [&handshakes.server, &client].map(|pod| Volume::of(pod, "tls"));
    for volume in &volumes {
        until_without(&(old_of_a.clone() + &old_of_b), async || {
            volume.read("ca.crt")
        })
        .await;
        assert_eq!(volume.trust().len(), 2);
    }
    handshakes.until_more_succeed(Handshakes::RELOADING).await;
    handshakes.assert_none_failed();
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn sockets_of_two_trust_domains_accept_each_other_through_rotations() {
    let (a, b) = tokio::join!(Site::new("2s"), Site::new("2s"));
    let join = async |own: &Site, other: &Site| {
        let domain = json!({"trustDomain": other.sandbox.trust_domain(), "bundleEndpoint": own.endpoint_of(other).await});
        own.follow(json!({"spiffe": {"federatedDomains": [domain]}}), "Fetched")
            .await;
        let pod = own
            .sandbox
            .run_as_itself(PodSpec::new("web").socket(Some(&own.class)))
            .await;
        (Socket::in_pod(&pod), other.first_ca().await)
    };
    let ((of_a, old_of_b), (of_b, old_of_a)) = tokio::join!(join(&a, &b), join(&b, &a));
    let seen_by_a = async || of_a.svid_and_cas_of(&b.sandbox.trust_domain()).await;
    let seen_by_b = async || of_b.svid_and_cas_of(&a.sandbox.trust_domain()).await;
    let check = async || {
        let ((svid_of_a, cas_of_b), (svid_of_b, cas_of_a)) = tokio::join!(seen_by_a(), seen_by_b());
        verify(&svid_of_a, &cas_of_a)
            .and(verify(&svid_of_b, &cas_of_b))
            .unwrap();
    };
    while_checking(rotate_both(&a, &b), check).await;
    until_without(&old_of_b, async || seen_by_a().await.1).await;
    until_without(&old_of_a, async || seen_by_b().await.1).await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_wrong_endpoint_says_what_to_change_and_the_class_serves_meanwhile() {
    let (a, b) = tokio::join!(Site::new("2s"), Site::new("2s"));
    let (classes, good) = (a.sandbox.cluster.all(CLASS), a.endpoint_of(&b).await);
    let until_it_says = async |change: Value, words: &str| {
        let mut endpoint = good.clone();
        keyrail_e2e::lay_over(&mut endpoint, change);
        a.follow(as_roots(&endpoint), "BundleStale").await;
        let says = |it: &Value| it["status"].to_string().contains(words);
        classes.until(&a.class, words, says).await;
    };
    until_it_says(
        json!({"spiffeId": "spiffe://other.example/server"}),
        &format!("has {}, where", b.id()),
    )
    .await;
    until_it_says(
        json!({"spiffeId": null, "serverCa": null}),
        "not from a public CA",
    )
    .await;
    until_it_says(
        json!({"url": format!("https://{}/keys", b.link.address)}),
        "404",
    )
    .await;
    a.sandbox.until_class(&a.class, "Serving").await;

    // By its name, as a web server is known.
    let mut by_name = good.clone();
    by_name["spiffeId"] = Value::Null;
    a.follow(as_roots(&by_name), "Fetched").await;
    a.follow(as_roots(&good), "Fetched").await;

    // A partner that has copied our CA by hand must not hand it back once we have withdrawn it.
    let old = a.first_ca().await;
    b.server_ca(&old).await;
    let marker = Ca::new("marker", 30).certificate;
    b.sandbox
        .objects(CONFIG_MAP)
        .patch("partner", json!({"data": {"marker.crt": marker}}))
        .await;
    let copied = json!([{"configMap": {"namespace": b.sandbox.namespace, "name": "partner"}}]);
    classes
        .patch(
            &b.class,
            json!({"spec": {"backend": {"autoTls": {"additionalTrustRoots": copied}}}}),
        )
        .await;
    a.sandbox.rotate_ca(&a.class, "8s").await;
    let pod = a
        .sandbox
        .create(PodSpec::new("web").inline("tls", &[("class", &a.class)]))
        .await;
    let volume = Volume::of(&a.sandbox.until_ready(&pod).await, "tls");
    until("the partner's roots", async || {
        volume.read("ca.crt").contains(&marker)
    })
    .await;
    assert!(!volume.read("ca.crt").contains(&old));

    let (secrets, mark) = (a.sandbox.cluster.within(SYSTEM, SECRET), Mark::now());
    let stored = async || {
        let mut all = secrets
            .try_list(&ListParams::default().labels("keyrail.dev/fetched-bundle"))
            .await
            .unwrap();
        all.retain(|it| it["metadata"]["annotations"]["keyrail.dev/class"] == a.class);
        all
    };
    until("the bundles of earlier endpoints to go", async || {
        stored().await.len() == 1
    })
    .await;
    let (name, fetches) = (
        stored().await.remove(0)["metadata"]["name"].take(),
        b.link.connections(),
    );
    until("three more fetches", async || {
        b.link.connections() >= fetches + 3
    })
    .await;
    assert!(
        !mark
            .writes_by("issuer")
            .iter()
            .any(|it| it["objectRef"]["name"] == name)
    );
}
