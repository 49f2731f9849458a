//! Adopts the mounted volumes that have no record: secret-operator's, and ours whose record was
//! lost.
//!
//! The kubelet never publishes a running Pod's volume again, so nothing else would renew them.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::StreamExt;
use keyrail_api::pod::{PodFacts, PodVolume};
use keyrail_node::{context::Context, issuer::IssuerClient};
use keyrail_volume::{Notice, ObjectName, Reason};

use crate::{
    annotations,
    volumes::{Mount, Record, Volumes},
};

const POLL_INTERVAL: Duration = Duration::from_secs(30);
const RETRY_AFTER: Duration = Duration::from_secs(3);
const TIME_TO_EVICT: Duration = Duration::from_secs(60);
const AT_ONCE: usize = 8;

pub async fn run(context: &Context, issuer: &IssuerClient, volumes: &Arc<Volumes>) {
    context.pods.until_loaded().await;
    loop {
        let records = volumes.records();
        let recorded: HashSet<_> = records
            .iter()
            .map(|record| (&record.pod, &record.volume))
            .collect();
        let mut pods = context.pods.all();
        pods.retain(|pod| {
            !pod.is_finished
                && pod
                    .volumes
                    .iter()
                    .any(|it| !recorded.contains(&(&pod.id, &it.name)))
        });
        let outcomes = futures::stream::iter(&pods)
            .map(|pod| adopt_all(context, issuer, volumes, pod))
            .buffer_unordered(AT_ONCE);
        let is_done = outcomes.fold(true, async |all, done| all && done).await;
        tokio::time::sleep(if is_done { POLL_INTERVAL } else { RETRY_AFTER }).await;
    }
}

/// Adopts a Pod's unrecorded volumes. False if any failed, and should be retried soon.
async fn adopt_all(
    context: &Context,
    issuer: &IssuerClient,
    volumes: &Arc<Volumes>,
    pod: &PodFacts,
) -> bool {
    let (mut claims, mut is_done) = (
        None::<Result<BTreeMap<ObjectName, ObjectName>, Notice>>,
        true,
    );
    for mount in volumes.unrecorded(&pod.id.uid).await {
        let directory = &mount.target.directory;
        let inline = pod.volume(directory).filter(|volume| volume.is_inline);
        if inline.is_none() && claims.is_none() {
            claims = Some(issuer.claims(&pod.id).await);
        }
        let outcome = match (inline, &claims) {
            (Some(volume), _) => adopt(volumes, pod, volume, &mount).await,
            (_, Some(Err(cause))) => Err(cause.clone()),
            _ => match claims
                .iter()
                .flatten()
                .find_map(|claims| pod.volume(claims.get(directory)?))
            {
                Some(volume) => adopt(volumes, pod, volume, &mount).await,
                None => Ok(()),
            },
        };
        if let Err(cause) = outcome {
            is_done = false;
            if !cause.is_transient() {
                let message = format_args!(
                    "it is mounted without a record, and is not being renewed: {cause}"
                );
                context.events.warn(
                    &pod.id,
                    directory,
                    &Notice::new(Reason::NotAdopted, message),
                );
            }
        }
    }
    is_done
}

async fn adopt(
    volumes: &Arc<Volumes>,
    pod: &PodFacts,
    volume: &PodVolume,
    mount: &Mount,
) -> Result<(), Notice> {
    let output = pod.options(volume)?.output;
    let mut record = Record::new(mount, &pod.id, &volume.name);
    // A PKCS#12 store cannot be read, so its renewal time follows from the Pod's restart time. For
    // a PEM certificate, adoption replaces this with the certificate's own times.
    record.times.renew_at = annotations::restart_time(pod, &record.volume_id)
        .and_then(|time| time.checked_add(TIME_TO_EVICT).ok());
    let handle = volumes.handle(&mount.target);
    let usual = output.file_names(output.expected_format());
    let mut is_adopted = handle
        .adopt(record.clone(), usual, output.clone())
        .await
        .map_err(|error| error.notice())?;
    // A Pod gets its IP once its volumes are whole, so whatever is there then is all there should
    // be.
    if !is_adopted && !pod.ips.is_empty() {
        is_adopted = handle
            .adopt_as_it_is(record, output)
            .await
            .map_err(|error| error.notice())?;
    }
    if is_adopted {
        tracing::info!(pod = %pod.id, volume = %volume.name, "adopted");
    }
    Ok(())
}
