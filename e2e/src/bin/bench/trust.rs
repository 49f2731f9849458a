//! Measures the signer of Pod certificates, and trust-distributor.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::{StreamExt, stream};
use k8s_openapi::api::{certificates::v1alpha1::PodCertificateRequest, core::v1::ConfigMap};
use keyrail_e2e::{
    PodSpec, Sandbox, Workload,
    audit::Mark,
    kinds::{CLASS, CLUSTER_TRUST_STORE, NAMESPACE, POD_CERTIFICATE_REQUEST},
    measure::{heading, largest_mib, percentile, row, timed, until_idle, until_mirror},
    pod_certificate::{request, signing_class, source, until_signer},
};
use keyrail_kube::{Key, Mirror};
use kube::{Api, runtime::watcher};
use serde_json::json;
use tokio::time::sleep;

const REQUESTS: usize = 200;
const IDLE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Flags {
    /// The number of namespaces
    #[arg(default_value_t = 1000)]
    namespaces: usize,
}

#[tokio::main]
pub async fn run(Flags { namespaces }: Flags) -> Result<()> {
    heading("Pod certificates and trust");
    signing(&Sandbox::new().await).await?;
    distribution(&Sandbox::new().await, namespaces).await
}

/// One request at a time, in the place of a running Pod's kubelet.
async fn signing(sandbox: &Sandbox) -> Result<()> {
    let class = signing_class(sandbox, json!({})).await;
    until_signer(sandbox, &class, "Signing").await;
    let pod = PodSpec::new("web").projecting([source(&class, "tls", "ECDSAP256", 86400)]);
    let pod = sandbox.until_ready(&sandbox.create(pod).await).await;
    let api = Api::<PodCertificateRequest>::namespaced(
        sandbox.cluster.client.clone(),
        &sandbox.namespace,
    );
    let signed = Mirror::start("requests", api, watcher::Config::default(), |it| {
        it.status?.certificate_chain.map(drop)
    });
    signed.until_loaded().await;
    until_idle().await;

    let (requests, mut creations, mut signatures) = (
        sandbox.objects(POD_CERTIFICATE_REQUEST),
        Vec::new(),
        Vec::new(),
    );
    for number in 0..REQUESTS {
        let key = Key::new(&sandbox.namespace, format!("request-{number}"));
        let (request, start) = (request(sandbox, &pod, &class).await, Instant::now());
        creations.push(timed(requests.create(&key.name, request)).await);
        until_mirror(&signed, || signed.get(&key).is_some()).await?;
        signatures.push(start.elapsed());
    }
    let both = |times: Vec<_>| {
        format!(
            "{:.1?} / {:.1?}",
            percentile(times.clone(), 50),
            percentile(times, 99)
        )
    };
    row(
        "A request sent, to its certificate seen: median / 99th percentile",
        both(signatures),
        both(creations),
        "50 ms",
    );
    Ok(())
}

async fn distribution(sandbox: &Sandbox, count: usize) -> Result<()> {
    let (class, store) = (sandbox.quick_class(json!({})).await, &sandbox.namespace);
    sandbox.until_class(&class, "Serving").await;
    let labels = json!({"bench": store});
    let create = async |number| {
        let namespace = json!({"metadata": {"labels": labels}});
        sandbox
            .create_cluster_wide(NAMESPACE, &format!("{store}-{number}"), namespace)
            .await;
    };
    stream::iter(0..count).for_each_concurrent(8, create).await;
    let named = watcher::Config::default().fields(&format!("metadata.name={store}"));
    let api = Api::<ConfigMap>::all(sandbox.cluster.client.clone());
    let copies = Mirror::start("copies", api, named, |it| {
        Some(it.data?.get("ca.crt")?.matches("BEGIN").count())
    });
    let all_have = |cas| copies.select(|_, it| *it == cas).len() == count;
    copies.until_loaded().await;
    until_idle().await;

    let start = Instant::now();
    let spec = json!({"secretClassNames": [class], "namespaceSelector": {"matchLabels": labels}});
    sandbox
        .create_cluster_wide(CLUSTER_TRUST_STORE, store, json!({"spec": spec}))
        .await;
    until_mirror(&copies, || all_have(1)).await?;
    row(
        format_args!("A new store reaches {count} namespaces"),
        format!("{:.1?}", start.elapsed()),
        "",
        "",
    );

    let is_reported = |it: &serde_json::Value| it["status"]["namespaces"] == count;
    sandbox
        .cluster
        .all(CLUSTER_TRUST_STORE)
        .until(store, "to be written", is_reported)
        .await;
    let mark = Mark::now();
    // How long it is watched, not a wait for anything.
    sleep(IDLE).await;
    row(
        format_args!("Writes of an idle store in {IDLE:?}"),
        mark.writes_by("trust-distributor").len(),
        "",
        "0",
    );

    let start = Instant::now();
    let rotation = json!({"metadata": {"annotations": {"keyrail.dev/rotate-ca": "1"}}});
    sandbox.cluster.all(CLASS).patch(&class, rotation).await;
    until_mirror(&copies, || all_have(2)).await?;
    row(
        format_args!("A new CA reaches {count} namespaces"),
        format!("{:.1?}", start.elapsed()),
        "",
        "30 s",
    );

    let size = largest_mib(
        &Workload::new(&sandbox.cluster, "trust-distributor"),
        "VmHWM",
    )
    .await;
    row(
        "trust-distributor's peak memory",
        format!("{size:.0} MiB"),
        "",
        "",
    );
    Ok(())
}
