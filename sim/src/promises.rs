//! What must hold at every step.

use std::{rc::Rc, time::Duration};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use keyrail_runtime::clock;
use tokio::time::Instant;

use crate::{
    cluster::Cluster,
    kubelet::{Phase, Pod},
    volume::Files,
    workload::Program,
};

/// csi-node gives the issuer 0.6 s for a throwaway certificate.
const DELETION_ENDS_A_CALL_WITHIN: Duration = Duration::from_secs(1);
/// A silent issuer is noticed after two seconds.
const A_WAIT_IS_EXPLAINED_WITHIN: Duration = Duration::from_secs(5);

/// What an outage of days makes impossible. Nothing else excuses a broken promise.
#[derive(Clone, Copy, Default)]
pub struct Excuses {
    /// For certificates that expire by then.
    pub expiry_until: Option<Timestamp>,
    pub distrust: bool,
}

pub fn check(cluster: &Cluster, pods: &[Rc<Pod>], excuses: Excuses) -> Result<()> {
    let mut valid = Vec::new();
    for pod in pods {
        let is_evicted = pod.deleted_at.get().is_some() && !pod.is_unwanted.get();
        ensure!(
            !is_evicted || pod.workload.may_be_restarted(),
            "{pod} is restarted"
        );
        match pod.phase.get() {
            Phase::Mounting(Some(called_at)) => check_open_call(cluster, pod, called_at)?,
            Phase::Running => {
                let files = Files::of(pod, &cluster.audit)
                    .with_context(|| format!("{pod} has bad files"))?;
                // Whoever rules out a restart is promised only a warning in time.
                let may_lag =
                    pod.workload.program != Program::Rereads && !pod.workload.may_be_restarted();
                if may_lag && pod.is_reported() {
                    continue;
                }
                ensure!(
                    files.is_valid() || Some(files.expires_at) <= excuses.expiry_until,
                    "the certificate of {pod} expired at {}",
                    files.expires_at
                );
                valid.extend(files.is_valid().then_some((&**pod, files)));
            }
            _ => {}
        }
    }
    if !excuses.distrust {
        check_mutual_trust(&valid)?;
    }
    Ok(())
}

/// A deleted Pod does not wait, and a live one says what it waits for.
fn check_open_call(cluster: &Cluster, pod: &Pod, called_at: Instant) -> Result<()> {
    let Some(informed) = pod.node.is_informed_from() else {
        return Ok(());
    };
    match pod.deleted_at.get() {
        Some(deleted_at) => ensure!(
            deleted_at.max(called_at).max(informed).elapsed() <= DELETION_ENDS_A_CALL_WITHIN,
            "{pod} is deleted, and still waits for its mount"
        ),
        None => ensure!(
            pod.created_at.max(informed).elapsed() <= A_WAIT_IS_EXPLAINED_WITHIN
                || !cluster.reasons_on(&pod.uid).is_empty(),
            "{pod} waits, and no Event says why"
        ),
    }
    Ok(())
}

/// Any two valid certificates trust each other.
fn check_mutual_trust(valid: &[(&Pod, Rc<Files>)]) -> Result<()> {
    let volumes = || {
        valid
            .iter()
            .filter_map(|(pod, files)| Some((pod, files.trust.as_ref()?)))
    };
    let mut signers = Vec::new();
    for (server, trust) in volumes() {
        if signers.contains(&&trust.signer) {
            continue;
        }
        signers.push(&trust.signer);
        ensure!(
            clock::now() <= trust.signer.not_after(),
            "the CA of {server} has expired"
        );
        for (client, own) in volumes() {
            ensure!(
                own.bundle.contains(&trust.signer),
                "{client} does not trust {server}"
            );
        }
    }
    Ok(())
}

/// An expired certificate has an Event that says so.
pub fn check_expiries_are_reported(cluster: &Cluster, pods: &[Rc<Pod>]) -> Result<()> {
    for pod in pods.iter().filter(|pod| pod.is_serving()) {
        let is_reported = || {
            cluster
                .reasons_on(&pod.uid)
                .iter()
                .any(|it| it == "CertificateExpired")
        };
        ensure!(
            Files::of(pod, &cluster.audit)?.is_valid() || is_reported(),
            "the certificate of {pod} has expired, and no Event says so"
        );
    }
    Ok(())
}
