//! `cluster-gate release`, for emergencies and uninstalling.

use std::{
    io::{Write, stdout},
    process::ExitCode,
};

use anyhow::{Context, ensure};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use keyrail_api::gate::{DISABLED, HELD_LABEL, NAMESPACE_LABEL};
use keyrail_kube::{CallError, Item, Reader};
use keyrail_volume::ObjectName;
use kube::{Api, Client, api::ListParams};

use crate::{
    pods::{self, HeldPod},
    postgres::{self, Step},
};

const CONCURRENCY: usize = 8;

#[derive(clap::Args)]
pub struct ReleaseFlags {
    /// Only in this namespace [default: all]
    #[arg(long, short, value_parser = ObjectName::typed)]
    namespace: Option<ObjectName>,
}

pub fn run(flags: &ReleaseFlags) -> ExitCode {
    // An error only means that a provider is installed already.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("cannot start");
    match runtime.and_then(|runtime| runtime.block_on(release_all(flags))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn release_all(flags: &ReleaseFlags) -> anyhow::Result<()> {
    let client = keyrail_kube::connect().await?;
    let namespace = flags.namespace.as_ref().map(ObjectName::as_str);
    let pods = release_pods(&client, namespace).await;
    release_clusters(&client, namespace).await.and(pods)
}

async fn release_clusters(client: &Client, namespace: Option<&str>) -> anyhow::Result<()> {
    let mut held = Vec::new();
    let params = ListParams::default().labels(HELD_LABEL).limit(500);
    let collect_held = |Item { identity, object }| match object {
        Ok(object) => held.extend(Some(postgres::cluster(object)).filter(|it| it.state.is_held)),
        Err(cause) => eprintln!("cannot tell whether {identity} is held, because {cause}"),
    };
    match Reader::new(postgres::clusters(client, namespace))
        .list(&params, collect_held)
        .await
    {
        // Rights on Pods alone are enough to release Pods.
        Err(error @ CallError::Status { code: 403, .. }) => {
            eprintln!("no postgresql was looked at: {error}")
        }
        Err(error) if !error.is_not_found() => {
            return Err(error).context("cannot list postgresqls");
        }
        _ => {}
    }
    let mut failed = 0;
    for cluster in &held {
        let name = format!("postgresql {}/{}", cluster.id.namespace, cluster.id.name);
        let mut patch = cluster.update(Step::Prompt(None)).patch();
        // Opt the cluster out, or a gate that is still running would refuse its StatefulSet.
        patch["metadata"]["annotations"][NAMESPACE_LABEL] = DISABLED.into();
        match postgres::patch(client, &cluster.id, patch).await {
            Err(error) if !error.is_not_found() => {
                eprintln!("cannot release {name}: {error}");
                failed += 1;
            }
            _ => drop(writeln!(stdout(), "released {name}")),
        }
    }
    ensure!(
        failed == 0,
        "{failed} of {} postgresqls are still held: run this again",
        held.len()
    );
    Ok(())
}

async fn release_pods(client: &Client, namespace: Option<&str>) -> anyhow::Result<()> {
    let api: Api<Pod> = match namespace {
        Some(namespace) => Api::namespaced(client.clone(), namespace),
        None => Api::all(client.clone()),
    };
    let mut held = Vec::new();
    let params = ListParams::default().fields(pods::UNSCHEDULED).limit(500);
    let collect_held = |Item { identity, object }| match object {
        Ok(pod) => held.extend(HeldPod::of(pod).map(|pod| pod.subject.id)),
        Err(cause) => eprintln!("cannot tell whether {identity} is held, because {cause}"),
    };
    Reader::new(api)
        .list(&params, collect_held)
        .await
        .context("cannot list Pods")?;
    let message = "`cluster-gate release` let it go, whatever it lacked";
    let releases = stream::iter(&held)
        .map(async |pod| (pod, pods::release(client, pod, "Overridden", message).await));
    let mut releases = releases.buffered(CONCURRENCY);
    let mut failed = 0;
    // Errors on stdout are ignored, so that a closed pipe does not stop the releases.
    while let Some((pod, outcome)) = releases.next().await {
        match outcome {
            Err(error) if !error.is_not_found() => {
                eprintln!("cannot release {}/{}: {error}", pod.namespace, pod.name);
                failed += 1;
            }
            _ => drop(writeln!(
                stdout(),
                "released {}/{}",
                pod.namespace,
                pod.name
            )),
        }
    }
    ensure!(
        failed == 0,
        "{failed} of {} Pods are still held: run this again",
        held.len()
    );
    let _ = writeln!(stdout(), "held Pods released: {}", held.len());
    Ok(())
}
