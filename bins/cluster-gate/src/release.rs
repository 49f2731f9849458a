//! `cluster-gate release`, for emergencies and uninstalling.

use std::{
    io::{Write, stdout},
    process::ExitCode,
};

use anyhow::{Context, ensure};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use keyrail_kube::call;
use keyrail_volume::ObjectName;
use kube::{Api, api::ListParams};

use crate::pods::{self, Held};

const AT_ONCE: usize = 8;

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
    let api: Api<Pod> = match &flags.namespace {
        Some(namespace) => Api::namespaced(client.clone(), namespace.as_str()),
        None => Api::all(client.clone()),
    };
    let (mut held, mut params) = (
        Vec::new(),
        ListParams::default().fields(pods::UNSCHEDULED).limit(500),
    );
    loop {
        let page = call(api.list(&params)).await.context("cannot list Pods")?;
        held.extend(
            page.items
                .into_iter()
                .filter_map(Held::of)
                .map(|pod| pod.subject.about),
        );
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            break;
        }
    }
    let message = "`cluster-gate release` let it go, whatever it lacked";
    let releases = stream::iter(&held).map(async |pod| {
        (
            pod,
            pods::release(&client, pod, "Overridden", message).await,
        )
    });
    let (mut releases, mut failed) = (releases.buffered(AT_ONCE), 0);
    // A closed pipe must not stop the work, so writes may fail.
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
