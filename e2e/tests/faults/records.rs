//! The audit record, and a stored intermediate, while issuers are killed.

use std::{
    collections::{HashSet, VecDeque},
    time::Duration,
};

use futures::future::join_all;
use keyrail_e2e::{kinds::SECRET, text, unique, vault::Vault};
use serde_json::{Value, json};

use crate::{LIFETIME, Scene};

const KILLS: usize = 6;
const NEW_PODS_EVERY: Duration = Duration::from_secs(2);

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn every_certificate_in_a_pod_has_a_record_though_issuers_are_killed_and_vault_is_sealed() {
    let scene = Scene::new(&[]).await;
    let Scene {
        servers, sandbox, ..
    } = &scene;
    let vault = Vault::start(sandbox).await;
    let mut spec = vault.spec();
    spec["storeKey"] = true.into();
    let classes = [
        sandbox.quick_class(json!({})).await,
        sandbox
            .quick_class(json!({"ca": {"secret": {"name": "roots"}, "vault": spec}}))
            .await,
    ];
    let has_key = |it: &Value| it["data"].to_string().contains("vault-intermediate-");
    let secrets = sandbox.objects(SECRET);
    secrets.until("roots", "to keep a key", has_key).await;
    // So the issuers that start from here on can sign only with that key.
    vault.seal().await;
    let start_issuer = async || servers.start("issuer", &["--log-level", "error"]).await;
    let mut issuers = VecDeque::from(join_all([start_issuer(), start_issuer()]).await);

    let start = async |index: usize| {
        let options = [("class", &*classes[index % 2]), (LIFETIME, "10s")];
        scene.publish(&unique("web"), &options).await
    };
    let (renewing, mut found) = (join_all((0..8).map(&start)).await, HashSet::new());
    let churn = async {
        let mut pace = tokio::time::interval(NEW_PODS_EVERY);
        loop {
            pace.tick().await;
            let passing = join_all((0..4).map(&start)).await;
            for mount in renewing.iter().chain(&passing) {
                found.insert((mount.volume.leaf().sha256(), mount.pod_name().to_owned()));
            }
            for mount in &passing {
                mount.unpublish().await;
                sandbox.pods().delete_now(mount.pod_name()).await;
            }
        }
    };
    let kill = async {
        for _ in 0..KILLS {
            issuers.pop_front().unwrap().kill();
            issuers.push_back(start_issuer().await);
            renewing[1].volume.until_renewed().await;
        }
    };
    tokio::select! {
        () = kill => {}
        () = churn => {}
    }

    let seen = found.len();
    assert!(seen > 30, "only {seen} certificates were seen");
    let key = |it: &Value| {
        (
            text(&it["certificate"]["sha256"]).to_owned(),
            text(&it["pod"]["name"]).to_owned(),
        )
    };
    let recorded = HashSet::from_iter(servers.records().iter().map(key));
    let missing = Vec::from_iter(found.difference(&recorded));
    assert!(missing.is_empty(), "{missing:?} have no record");
    eprintln!("{seen} certificates through {KILLS} kills, each with a record");
}
