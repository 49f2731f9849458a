use keyrail_e2e::{
    Installation, SYSTEM, Sandbox,
    kinds::{CLASS, CONFIG_MAP},
    openssl::Ca,
    uid,
};
use serde_json::json;

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_default_class_comes_back_as_it_was() {
    let sandbox = Sandbox::new().await;
    let mut installation = Installation::borrow().await;
    installation.keep(CLASS, "tls").await;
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
    let copies = sandbox.cluster.within(SYSTEM, CONFIG_MAP);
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
    installation.restore_objects().await;
    assert_eq!(back["spec"], edited["spec"]);
    classes
        .until("tls", "to serve", |class| {
            class["status"]["caSecret"] == usual["status"]["caSecret"]
        })
        .await;
}
