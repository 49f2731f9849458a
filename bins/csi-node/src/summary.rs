//! What `kubectl keyrail inspect` shows. It is asked for by the Pod's UID, and holds nothing secret.

use std::sync::Arc;

use keyrail_api::summary::{CertificateSummary, VolumeSummary};
use keyrail_bus::issue::Body;
use keyrail_pki::Certificate;
use keyrail_runtime::Server;

use crate::store::{Record, Store};

pub fn serve(server: &Server, store: Arc<Store>) {
    server.pages.add("volumes", move |pod| {
        let mut volumes: Vec<_> = store
            .records()
            .iter()
            .filter(|record| record.pod.uid.as_str() == pod)
            .map(|record| of(record))
            .collect();
        volumes.sort_by(|one, other| one.volume.cmp(&other.volume));
        serde_json::to_string(&volumes).unwrap_or_default()
    });
}

fn of(record: &Record) -> VolumeSummary {
    let (volume, certificate) = (record.volume.to_string(), record.certificate.clone());
    VolumeSummary {
        volume,
        renewal: record.renewal,
        certificate,
        renew_at: record.times.renew_at,
        restart_at: record.times.restart_at,
    }
}

pub fn certificate_in(body: &Body) -> Option<CertificateSummary> {
    match body {
        Body::Certificate { chain, .. } => chain.first().map(describe),
        Body::Files(files) => {
            let leaf = files.iter().find(|file| file.name.top() == "tls.crt")?;
            Certificate::from_pem(&leaf.bytes)
                .ok()
                .as_ref()
                .map(describe)
        }
    }
}

pub fn describe(leaf: &Certificate) -> CertificateSummary {
    CertificateSummary {
        names: leaf.names().iter().map(ToString::to_string).collect(),
        issuer: leaf.issuer(),
        expires_at: leaf.not_after(),
    }
}
