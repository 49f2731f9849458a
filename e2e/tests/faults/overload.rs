//! Far more questions at once than the issuers can answer before their callers give up.

use futures::future::join_all;
use keyrail_e2e::{OwnServers, PodSpec, Sandbox, bus};
use keyrail_pki::{KeyType, PrivateKey};
use serde_json::json;

const QUESTIONS: usize = 1500;
/// Issuers that sign for callers who have left need 2,000 and more.
const MOST_SIGNATURES: usize = QUESTIONS * 6 / 5;

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_issuers_work_through_a_crowd_that_keeps_asking() {
    let sandbox = Sandbox::new().await;
    let servers = OwnServers::new(&sandbox).await;
    let start = async || servers.start("issuer", &[]).await;
    let (node, _first, _second) = tokio::join!(servers.node(), start(), start());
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
        servers.bus(&node).await,
        bus::question(&node.issuer_token, &pod, &key),
    );
    bus::until_issued(&bus, &question).await;

    // Each of these fails the test unless it gets its certificate.
    join_all((0..QUESTIONS).map(|_| bus::until_issued(&bus, &question))).await;
    let records = servers.records();
    let signatures = records
        .iter()
        .filter(|it| it["outcome"] == "issued")
        .count();
    eprintln!("{QUESTIONS} questions cost {signatures} signatures");
    assert!((QUESTIONS..=MOST_SIGNATURES).contains(&signatures));
}
