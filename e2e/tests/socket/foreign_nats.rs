use std::fs;

use crate::Scene;

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_connection_can_use_certificates_of_the_users_own() {
    let mut scene = Scene::new().await;
    let (bus, own) = (
        scene.node.root.path().join("bus"),
        tempfile::tempdir().unwrap(),
    );
    for (from, to) in [
        ("ca.crt", "ca.crt"),
        ("identity.pem", "tls.crt"),
        ("identity.pem", "tls.key"),
    ] {
        fs::copy(bus.join(from), own.path().join(to)).unwrap();
    }
    ["ca.crt", "identity.pem"]
        .iter()
        .for_each(|file| fs::remove_file(bus.join(file)).unwrap());
    scene
        .node
        .start_driver_with(&["--bus-tls", own.path().to_str().unwrap()])
        .await;
    scene.inline(&[]).await.1.publish().await.check().unwrap();
}
