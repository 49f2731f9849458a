//! What `kubectl keyrail inspect` and `whois` show. It holds nothing secret.
//!
//! An administrator asks on the admin port, by the Pod's UID. A user with rights only in the Pod's
//! namespace cannot reach that port, and asks by an annotation on the Pod.

use std::sync::Arc;

use keyrail_api::summary::{
    ProgramSummary, REPORT_ANNOTATION, Sighting, Version, VolumeReport, VolumeSummary,
};
use keyrail_node::{context::Context, reports};
use keyrail_runtime::Server;

use super::trouble::Examiner;
use crate::volumes::{Read, Record, Volumes};

pub fn serve(server: &Server, volumes: Arc<Volumes>, examiner: Arc<Examiner>) {
    let for_search = volumes.clone();
    server.pages.add("certificates", move |hex| {
        serde_json::to_string(&search(hex, &for_search)).unwrap_or_default()
    });
    reports::add_pages(&server.pages, move |pod| of_pod(pod, &volumes, &examiner));
}

fn search(hex: &str, volumes: &Volumes) -> Sighting {
    let records = volumes.records();
    let certificates = || {
        let older = records
            .iter()
            .filter_map(|it| it.holding.key.older.as_ref()?.certificate.as_ref());
        records
            .iter()
            .filter_map(|it| it.certificate.as_ref())
            .chain(older)
    };
    Sighting {
        is_here: certificates().any(|it| it.is_known_by(hex)),
        unknown: certificates().filter(|it| it.serial.is_none()).count(),
    }
}

/// Replaces each request in [`REPORT_ANNOTATION`] with its answer. Unasked, it writes nothing.
pub async fn answer_requests(context: &Context, volumes: &Volumes, examiner: &Examiner) {
    let reports = |uid: &str| of_pod(uid, volumes, examiner);
    reports::answer_requests(&context.client, &context.pods, REPORT_ANNOTATION, reports).await;
}

fn of_pod(uid: &str, volumes: &Volumes, examiner: &Examiner) -> Vec<VolumeReport> {
    let mut reports: Vec<_> = volumes
        .records()
        .iter()
        .filter(|record| record.pod.uid.as_str() == uid)
        .map(|record| of(record, examiner))
        .collect();
    reports.sort_by(|one, other| one.summary.volume.cmp(&other.summary.volume));
    reports
}

fn of(record: &Record, examiner: &Examiner) -> VolumeReport {
    let (volume, mut certificate) = (record.volume.to_string(), record.certificate.clone());
    let finding = examiner
        .finding(&record.target)
        .filter(|finding| finding.trouble.is_some());
    if let Some((certificate, expiry)) = certificate
        .as_mut()
        .zip(finding.as_ref().and_then(|it| it.expires_at))
    {
        certificate.expires_at = expiry;
    }
    let (renew_at, restart_at) = (record.times.renew_at, record.restart_at());
    VolumeReport {
        summary: VolumeSummary {
            volume,
            class: record.class.as_ref().map(ToString::to_string),
            renewal: record.renewal,
            certificate,
            program: Some(of_program(record)),
            renew_at,
            restart_at,
        },
        trouble: finding.and_then(|finding| finding.trouble),
    }
}

fn of_program(record: &Record) -> ProgramSummary {
    let version = |read: &Read| match (&read.older, read.is_unopened) {
        (Some(_), _) => Version::Older,
        (None, true) => Version::Unopened,
        (None, false) => Version::Current,
    };
    let older = record.holding.key.older.as_ref();
    ProgramSummary {
        key: version(&record.holding.key),
        trust: version(&record.holding.trust),
        certificate: older.and_then(|it| it.certificate.clone()),
        expires_at: older.and_then(|it| it.expires_at),
    }
}
