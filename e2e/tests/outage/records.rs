//! The audit record, and a stored intermediate, while issuers are killed.

use std::collections::HashSet;

use anyhow::ensure;
use futures::future::join_all;
use keyrail_e2e::{
    PodSpec, Records, SYSTEM, Sandbox, Volume, Workload, eventually,
    kinds::{POD, SECRET},
    name, text, unique,
    vault::Vault,
};
use keyrail_pki::Certificate;
use rustix::process::{Signal, kill_process};
use serde_json::json;

const KILLS: usize = 6;
const LOG_LEVEL: &str = "KEYRAIL_LOG_LEVEL";

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn every_certificate_in_a_pod_has_a_record_though_issuers_are_killed_and_vault_is_sealed() {
    let sandbox = Sandbox::new().await;
    let issuers = Workload::new(&sandbox.cluster, "issuer");
    issuers.set_variable(LOG_LEVEL, Some("error")).await;
    let (vault, ()) = tokio::join!(Vault::start(&sandbox), issuers.until_settled());
    let mut spec = vault.spec();
    spec["storeKey"] = true.into();
    let classes = [
        sandbox.quick_class(json!({})).await,
        sandbox
            .quick_class(json!({"ca": {"secret": {"name": "roots"}, "vault": spec}}))
            .await,
    ];
    let has_key = |it: &serde_json::Value| it["data"].to_string().contains("vault-intermediate-");
    sandbox
        .objects(SECRET)
        .until("roots", "to keep a key", has_key)
        .await;
    // So the issuers that start from here on can sign only with that key.
    vault.seal().await;

    let start = async |index: usize| {
        let options = [
            ("class", &*classes[index % 2]),
            ("backend.autotls.cert.lifetime", "10s"),
        ];
        let pod = PodSpec::new(unique("web")).inline("tls", &options);
        sandbox.until_ready(&sandbox.create(pod).await).await
    };
    let (mut records, mut found) = (Records::default(), HashSet::new());
    let renewing = join_all((0..8).map(&start)).await;
    let churn = async {
        loop {
            let passing = join_all((0..4).map(&start)).await;
            for pod in renewing.iter().chain(&passing) {
                let leaf: Certificate = Volume::of(pod, "tls").leaf();
                found.insert((leaf.sha256(), name(pod).to_owned()));
            }
            for pod in &passing {
                sandbox.pods().delete(name(pod)).await;
            }
        }
    };
    let kill = async {
        for _ in 0..KILLS {
            let mut pods = issuers.pods().await;
            pods.sort_by_key(|it| text(&it["metadata"]["creationTimestamp"]).to_owned());
            records.follow();
            kill_process(Workload::process_of(&pods[0]), Signal::KILL).unwrap();
            // A container that is killed again and again would be restarted ever later.
            sandbox
                .cluster
                .within(SYSTEM, POD)
                .delete_now(name(&pods[0]))
                .await;
            issuers.until_settled().await;
            Volume::of(&renewing[1], "tls").until_renewed().await;
        }
    };
    tokio::select! {
        () = kill => {}
        () = churn => {}
    }

    assert!(
        found.len() > 30,
        "only {} certificates were seen",
        found.len()
    );
    eventually("a record of each", async || {
        let key = |it: &serde_json::Value| {
            (
                text(&it["certificate"]["sha256"]).to_owned(),
                text(&it["pod"]["name"]).to_owned(),
            )
        };
        let recorded = HashSet::from_iter(records.all().iter().map(key));
        let missing = Vec::from_iter(found.difference(&recorded));
        ensure!(missing.is_empty(), "{missing:?} have none");
        Ok(())
    })
    .await;
    eprintln!(
        "{} certificates through {KILLS} kills, each with a record",
        found.len()
    );
    issuers.set_variable(LOG_LEVEL, None).await;
    issuers.until_settled().await;
}
