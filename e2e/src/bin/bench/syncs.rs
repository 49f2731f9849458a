//! Measures SecretSyncs against a provider that answers at once, and rolls on change.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::{StreamExt, stream};
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Secret};
use keyrail_e2e::{
    Sandbox, Workload,
    audit::Mark,
    gate::GATE,
    kinds::{DEPLOYMENT, PROVIDER_CLASS, SECRET, SECRET_SYNC},
    measure::{heading, largest_mib, median_and_tail, row, timed, until_idle, until_mirror},
    syncs::{self, RECORD, following, only, secret_sync, until_recorded, until_sync},
};
use keyrail_kube::{Key, Mirror};
use kube::{Api, ResourceExt, runtime::watcher};
use serde_json::json;
use tokio::time::sleep;

const SAMPLES: usize = 100;
const IDLE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Flags {
    /// The number of other SecretSyncs
    #[arg(long, default_value_t = 3000)]
    syncs: usize,
    /// The number of Secrets to follow
    #[arg(long, default_value_t = 10_000)]
    secrets: usize,
    /// The number of Deployments that one change rolls
    #[arg(long, default_value_t = 100)]
    workloads: usize,
}

#[tokio::main]
pub async fn run(flags: Flags) -> Result<()> {
    heading("SecretSyncs and rolls");
    let (of_rolls, of_syncs) = (Sandbox::new().await, Sandbox::new().await);
    following_secrets(&of_rolls, flags.secrets).await;
    rolling(&of_rolls, flags.workloads).await?;
    syncing(&of_syncs, flags.syncs).await
}

async fn syncing(sandbox: &Sandbox, others: usize) -> Result<()> {
    let store = tempfile::tempdir()?;
    syncs::put(
        store.path(),
        "login",
        r#"{"user": "app", "password": "secret"}"#,
    );
    let mut spec = syncs::install_provider(sandbox, store.path()).await;
    spec["extract"] = json!([{"objectName": "login"}]);
    spec["templates"] = json!({"url": "pg://{{ .user }}:{{ .password | urlEscape }}@db"});
    sandbox
        .objects(PROVIDER_CLASS)
        .create("app", json!({"spec": spec}))
        .await;
    syncs::allow(sandbox).await;
    let api = Api::<Secret>::namespaced(sandbox.cluster.client.clone(), &sandbox.namespace);
    let secrets = Mirror::start("Secrets", api, watcher::Config::default(), |_| Some(()));
    let objects = sandbox.objects(SECRET_SYNC);
    let create =
        async |name: String| drop(objects.create(&name, secret_sync("app", only("url"))).await);
    create("first".to_owned()).await;
    until_sync(sandbox, "first", "Written").await;

    let one_by_one = async |beside: usize| {
        until_idle().await;
        let (mut creations, mut times) = (Vec::new(), Vec::new());
        for number in 0..SAMPLES {
            let (key, start) = (
                Key::new(&sandbox.namespace, format!("new-{beside}-{number}")),
                Instant::now(),
            );
            creations.push(timed(create(key.name.clone())).await);
            until_mirror(&secrets, || secrets.get(&key).is_some()).await?;
            times.push(start.elapsed());
        }
        let what = format!("A SecretSync sent, to its Secret seen, beside {beside} others");
        row(
            what,
            median_and_tail(&times),
            median_and_tail(&creations),
            "100 ms",
        );
        anyhow::Ok(())
    };
    one_by_one(0).await?;
    let (start, names) = (Instant::now(), (0..others).map(|it| format!("other-{it}")));
    let creation = timed(stream::iter(names).for_each_concurrent(8, create)).await;
    until_mirror(&secrets, || {
        secrets.select(|_, _| true).len() > others + SAMPLES
    })
    .await?;
    row(
        format_args!("{others} at once have their Secrets"),
        format!("{:.1?}", start.elapsed()),
        format!("{creation:.1?}"),
        "",
    );
    one_by_one(others).await?;

    until_idle().await;
    let mark = Mark::now();
    // How long it is watched, not a wait for anything.
    sleep(IDLE).await;
    row(
        format_args!("Their writes in {IDLE:?}"),
        mark.writes_by("store-sync").len(),
        "",
        "0",
    );
    let size = largest_mib(&Workload::new(&sandbox.cluster, "store-sync"), "VmHWM").await;
    row("store-sync's peak memory", format!("{size:.0} MiB"), "", "");
    Ok(())
}

/// The gate has the names and keys of all Secrets in any case, so it is compared with itself.
async fn following_secrets(sandbox: &Sandbox, count: usize) {
    let (secrets, gate) = (
        sandbox.objects(SECRET),
        Workload::new(&sandbox.cluster, GATE),
    );
    let secret = json!({"stringData": {"user": "app", "password": "x".repeat(40), "ca.crt": "x".repeat(1200)}});
    let create = async |number| {
        drop(
            secrets
                .create(&format!("secret-{number}"), secret.clone())
                .await,
        )
    };
    stream::iter(0..count).for_each_concurrent(8, create).await;
    let size_with = async |rolls: &str| {
        gate.set_variable("KEYRAIL_ROLL_ON_CHANGE", Some(rolls))
            .await;
        gate.until_settled().await;
        if rolls == "true" {
            let mut deployment = following("probe", "secret-0", "user");
            deployment["spec"]["replicas"] = 0.into();
            sandbox
                .objects(DEPLOYMENT)
                .create("probe", deployment)
                .await;
            until_recorded(sandbox, DEPLOYMENT, "probe").await;
        }
        until_idle().await;
        largest_mib(&gate, "VmRSS").await
    };
    let (without, with) = (size_with("false").await, size_with("true").await);
    let what = format!("What following {count} Secrets adds to cluster-gate");
    row(
        what,
        format!("{:.1} MiB", with - without),
        format!("{without:.0} MiB without"),
        "20 MiB",
    );
}

/// With no Pods, so that only Keyrail and the Deployment controller are timed.
async fn rolling(sandbox: &Sandbox, count: usize) -> Result<()> {
    let api = Api::<Deployment>::namespaced(sandbox.cluster.client.clone(), &sandbox.namespace);
    let rolled = Mirror::start(
        "Deployments",
        api,
        watcher::Config::default().labels("app=web"),
        |it| {
            it.annotations().get(RECORD)?;
            Some(it.spec?.template.metadata?.annotations.is_some())
        },
    );
    let count_of = |wanted| rolled.select(|_, it| *it == wanted).len();
    for number in 0..count {
        let mut deployment = following("web", "secret-1", "password");
        deployment["spec"]["replicas"] = 0.into();
        sandbox
            .objects(DEPLOYMENT)
            .create(&format!("web-{number}"), deployment)
            .await;
    }
    until_mirror(&rolled, || count_of(false) == count).await?;
    until_idle().await;
    let start = Instant::now();
    sandbox
        .objects(SECRET)
        .patch("secret-1", json!({"stringData": {"password": "new"}}))
        .await;
    for wanted in [1, count] {
        until_mirror(&rolled, || count_of(true) >= wanted).await?;
        row(
            format_args!("A change, to the roll of {wanted} of {count} Deployments"),
            format!("{:.1?}", start.elapsed()),
            "",
            "",
        );
    }
    Ok(())
}
