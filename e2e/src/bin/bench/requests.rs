//! Measures a class as cert-manager's issuer, in turns with cert-manager's own CA issuer.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::{StreamExt, stream};
use keyrail_api::cert_manager::CertificateRequest;
use keyrail_e2e::{
    Sandbox,
    cert_manager::{approve, issuer, issuing_class, key_and_request, real, request},
    kinds::CERTIFICATE_REQUEST,
    measure::{percentile, timed, until_idle, until_mirror},
    unique,
};
use keyrail_kube::{Key, Mirror};
use kube::{Api, runtime::watcher};
use serde_json::{Value, json};

const ALONE: usize = 200;
const BURST: usize = 500;
const BURSTS: usize = 5;

#[derive(clap::Args)]
pub struct Flags {
    /// cert-manager's controller
    #[arg(long)]
    cert_manager: String,
    /// A file or folder with its CRDs
    #[arg(long)]
    cert_manager_crds: String,
}

/// One issuer, in a namespace of its own.
struct Contender {
    sandbox: Sandbox,
    request: Value,
    signed: Mirror<()>,
}

impl Contender {
    async fn new(sandbox: Sandbox, issuer: Value) -> Self {
        let (_, pem) = key_and_request(&[&format!("web.{}.svc", sandbox.namespace)]);
        let api = Api::<CertificateRequest>::namespaced(
            sandbox.cluster.client.clone(),
            &sandbox.namespace,
        );
        let signed = Mirror::start("requests", api, watcher::Config::default(), |it| {
            it.status.certificate.map(drop)
        });
        signed.until_loaded().await;
        Self {
            request: request(issuer, &pem),
            sandbox,
            signed,
        }
    }

    async fn create(&self) -> Key {
        let key = Key::new(&self.sandbox.namespace, unique("request"));
        self.sandbox
            .objects(CERTIFICATE_REQUEST)
            .create(&key.name, self.request.clone())
            .await;
        key
    }

    /// From the first approval's being sent to the last certificate's being seen, and the part of that
    /// which the approvals took.
    async fn time(&self, keys: &[Key]) -> Result<[Duration; 2]> {
        let start = Instant::now();
        let approvals =
            stream::iter(keys).for_each_concurrent(32, |it| approve(&self.sandbox, &it.name));
        let approvals = timed(approvals).await;
        until_mirror(&self.signed, || {
            keys.iter().rev().all(|it| self.signed.get(it).is_some())
        })
        .await?;
        Ok([start.elapsed(), approvals])
    }
}

#[tokio::main]
pub async fn run(flags: Flags) -> Result<()> {
    let (ours, theirs) = tokio::join!(Sandbox::new(), Sandbox::new());
    crate::log_as_installed(&ours.cluster).await;
    let _controller = real::quickest(
        &theirs,
        &flags.cert_manager,
        &flags.cert_manager_crds,
        false,
    )
    .await;
    let class = issuing_class(&ours, json!({})).await;
    let both = [
        Contender::new(ours, issuer(&class)).await,
        Contender::new(theirs, json!({"name": "ca"})).await,
    ];

    println!(
        "| From approval to certificate, median | Keyrail | cert-manager | Ratio | The approvals alone |"
    );
    println!("| --- | --- | --- | --- | --- |");
    for (size, rounds) in [(1, ALONE), (BURST, BURSTS)] {
        let mut times = [Vec::new(), Vec::new()];
        until_idle().await;
        for _ in 0..rounds {
            for (contender, times) in both.iter().zip(&mut times) {
                let creations = stream::iter(0..size).map(|_| contender.create());
                let keys: Vec<_> = creations.buffered(8).collect().await;
                if size > 1 {
                    until_idle().await;
                }
                times.push(contender.time(&keys).await?);
            }
        }
        let median = |side: usize, part: usize| {
            percentile(times[side].iter().map(|it| it[part]).collect(), 50)
        };
        let (ours, theirs, floor) = (median(0, 0), median(1, 0), median(0, 1));
        let ratio = theirs.div_duration_f64(ours);
        println!(
            "| {size} at once, {rounds} times | {ours:.1?} | {theirs:.1?} | {ratio:.1} | {floor:.1?} |"
        );
    }
    Ok(())
}
