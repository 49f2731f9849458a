//! Far more questions at once than the issuers can answer before their callers give up.

use futures::future::join_all;
use keyrail_e2e::{FakeNode, PodSpec, Sandbox, bus};
use keyrail_pki::{KeyType, PrivateKey};
use serde_json::json;

const QUESTIONS: usize = 1500;

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_issuers_work_through_a_crowd_that_keeps_asking() {
    let sandbox = Sandbox::new().await;
    let node = FakeNode::without_driver(&sandbox.cluster).await;
    // Slow signatures, so that the issuers run out of CPU long before this test does.
    let mut class = sandbox.auto_tls(true);
    class["backend"]["autoTls"]["ca"]["keyGeneration"] = json!({"rsa": {"length": 4096}});
    let class = sandbox.class(class).await;
    let pod = sandbox
        .create(
            PodSpec::new("web")
                .on(&node.name)
                .inline("tls", &[("class", &class)]),
        )
        .await;
    let key = PrivateKey::generate(KeyType::Rsa4096).unwrap().public_key();
    let (bus, question) = (
        node.bus(&sandbox.cluster).await,
        bus::question(&node.issuer_token, &pod, &key),
    );
    bus::until_issued(&bus, &question).await;

    // Each of these fails the test unless it gets its certificate.
    join_all((0..QUESTIONS).map(|_| bus::until_issued(&bus, &question))).await;
}
