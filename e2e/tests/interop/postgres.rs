//! Zalando's postgres-operator with one worker, Patroni and PostgreSQL.

mod operator;

use std::time::Duration;

use futures::future::join_all;
use jiff::SignedDuration;
use keyrail_e2e::{
    Cluster,
    kinds::{POSTGRESQL, SECRET, STATEFUL_SET},
    outside::given,
    uid,
};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

use self::operator::{CONFIG, Site, container, from_secret, manifest};

async fn comes_up_whole(need: &str, spec: Value, late: u64) -> Site {
    let site = Site::lacking(need).await;
    let (created, cluster) = (
        Instant::now(),
        site.0
            .objects(POSTGRESQL)
            .create("db", manifest(1, spec))
            .await,
    );
    site.0
        .event(&cluster, "NeedsMissing", &[&format!("/{need}")])
        .await;
    let named = created.elapsed();
    // The lateness is what is tested.
    sleep_until(created + Duration::from_secs(late)).await;
    assert!(site.0.objects(STATEFUL_SET).list().await.is_empty());
    site.supply(need).await;
    let took = site.until_whole().await;
    println!(
        "{need}, {late} s late: named after {named:.1?}, logged in {} s after the Pod was ready",
        took.as_secs()
    );
    assert!(took < SignedDuration::from_mins(1));
    site
}

async fn with_each_other_need() {
    let sidecar = json!({"name": "sidecar", "image": "localhost/busybox:dev", "command": ["sleep", "infinity"], "env": from_secret("sidecar")});
    let volume = json!({"name": "more", "mountPath": "/more", "volumeSource": {"secret": {"secretName": "volume"}}});
    for (need, spec) in [
        (CONFIG, json!({})),
        ("cloud", json!({})),
        ("exporter", json!({})),
        ("env", json!({"env": from_secret("env")})),
        ("sidecar", json!({"sidecars": [sidecar]})),
        (
            "init",
            json!({"initContainers": [container("init", &["true"])]}),
        ),
        ("volume", json!({"additionalVolumes": [volume]})),
    ] {
        comes_up_whole(need, spec, 2).await.remove("db").await;
    }
    let site = comes_up_whole(
        "tls",
        json!({"tls": {"secretName": "tls"}, "enableLogicalBackup": true}),
        2,
    )
    .await;
    a_replaced_stateful_set_restarts_nothing(&site).await;
    site.remove("db").await;

    let site = Site::lacking("backup").await;
    let cluster = site
        .0
        .objects(POSTGRESQL)
        .create("db", manifest(1, json!({"enableLogicalBackup": true})))
        .await;
    site.0
        .event(&cluster, "NeedsMissing", &["The backup job", "/backup"])
        .await;
    site.0
        .objects(POSTGRESQL)
        .until("db", "to be labelled", |it| {
            it["metadata"]["labels"].is_object()
        })
        .await;
    site.supply("backup").await;
    site.until_whole().await;
    println!("backup: the database ran without it, and the cluster says Running since it came");
    site.remove("db").await;
}

async fn a_replaced_stateful_set_restarts_nothing(site: &Site) {
    let (sets, pod) = (
        site.0.objects(STATEFUL_SET),
        site.0.pods().get("db-0").await,
    );
    let set = sets.get("db").await;
    site.0.objects(SECRET).delete("backup").await;
    site.0.objects(SECRET).delete("tls").await;
    site.0
        .objects(POSTGRESQL)
        .patch(
            "db",
            json!({"metadata": {"annotations": {"owner": "other"}}}),
        )
        .await;
    sets.until("db", "to be replaced", |it| uid(it) != uid(&set))
        .await;
    site.supply("backup").await;
    site.supply("tls").await;
    site.until_running("db").await;
    assert_eq!(uid(&site.0.pods().get("db-0").await), uid(&pod));
}

/// With no instances, a creation is short, and ends with the credentials and the StatefulSet.
async fn two_clusters_twenty_times() {
    for _ in 0..20 {
        let site = Site::lacking("environment").await;
        for name in ["one", "two"] {
            site.0
                .objects(POSTGRESQL)
                .create(name, manifest(0, json!({})))
                .await;
        }
        site.supply("environment").await;
        for name in ["one", "two"] {
            site.until_running(name).await;
            assert!(site.0.objects(STATEFUL_SET).exists(name).await);
            assert!(
                site.0
                    .objects(SECRET)
                    .exists(&format!(
                        "postgres.{name}.credentials.postgresql.acid.zalan.do"
                    ))
                    .await
            );
        }
        tokio::join!(site.remove("one"), site.remove("two"));
    }
    println!("two clusters at once: 20 of 20 came up");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs `cargo xtask interop`"]
async fn a_cluster_comes_up_whole_whatever_came_late() {
    let operator = operator::start(&Cluster::as_admin().await).await;
    let delays = given("late");
    let late = async |seconds: &str| {
        comes_up_whole("environment", json!({}), seconds.parse().unwrap())
            .await
            .remove("db")
            .await
    };
    tokio::join!(join_all(delays.split(',').map(late)), async {
        with_each_other_need().await;
        two_clusters_twenty_times().await;
    });
    let log = operator.log();
    let aborted = log
        .lines()
        .filter(|line| line.contains("could not create cluster") && line.contains("modified"));
    assert_eq!(Vec::from_iter(aborted), [""; 0]);
}
