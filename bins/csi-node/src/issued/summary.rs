//! What `kubectl keyrail inspect` shows. It is asked for by the Pod's UID, and holds nothing
//! secret.

use std::sync::Arc;

use keyrail_api::summary::{VolumeReport, VolumeSummary};
use keyrail_runtime::Server;

use super::trouble::Watchdog;
use crate::volumes::{Record, Volumes};

pub fn serve(server: &Server, volumes: Arc<Volumes>, watchdog: Arc<Watchdog>) {
    server.pages.add("volumes", move |pod| {
        let mut reports: Vec<_> = volumes
            .records()
            .iter()
            .filter(|record| record.pod.uid.as_str() == pod)
            .map(|record| of(record, &watchdog))
            .collect();
        reports.sort_by(|one, other| one.summary.volume.cmp(&other.summary.volume));
        serde_json::to_string(&reports).unwrap_or_default()
    });
}

fn of(record: &Record, watchdog: &Watchdog) -> VolumeReport {
    let (volume, mut certificate) = (record.volume.to_string(), record.certificate.clone());
    let finding = watchdog
        .finding(&record.target)
        .filter(|finding| finding.trouble.is_some());
    if let Some((certificate, expiry)) = certificate
        .as_mut()
        .zip(finding.as_ref().and_then(|it| it.expires_at))
    {
        certificate.expires_at = expiry;
    }
    let (renew_at, restart_at) = (record.times.renew_at, record.times.restart_at);
    VolumeReport {
        summary: VolumeSummary {
            volume,
            renewal: record.renewal,
            certificate,
            renew_at,
            restart_at,
        },
        trouble: finding.and_then(|finding| finding.trouble),
    }
}
