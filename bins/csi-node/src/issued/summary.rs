//! What `kubectl keyrail inspect` and `whois` show. It holds nothing secret.
//!
//! An administrator asks on the admin port, by the Pod's UID. A user with rights only in the Pod's
//! namespace cannot reach that port, and asks by an annotation on the Pod.

use std::{collections::BTreeMap, fmt, sync::Arc};

use keyrail_api::{
    pod::PodFacts,
    summary::{REPORT_ANNOTATION, Sighting, VolumeReport, VolumeSummary},
};
use keyrail_kube::{Seen, annotate, run_fair_work_queue};
use keyrail_runtime::Server;
use keyrail_volume::PodId;
use kube::Api;

use super::trouble::Watchdog;
use crate::{
    context::Context,
    volumes::{Record, Volumes},
};

/// Half of what all of a Pod's annotations may take.
const LONGEST_ANSWER: usize = 128 * 1024;

pub fn serve(server: &Server, volumes: Arc<Volumes>, watchdog: Arc<Watchdog>) {
    let for_search = volumes.clone();
    server.pages.add("certificates", move |hex| {
        serde_json::to_string(&search(hex, &for_search)).unwrap_or_default()
    });
    server.pages.add("volumes", move |pod| {
        serde_json::to_string(&of_pod(pod, &volumes, &watchdog)).unwrap_or_default()
    });
}

fn search(hex: &str, volumes: &Volumes) -> Sighting {
    let records = volumes.records();
    let certificates = || records.iter().filter_map(|it| it.certificate.as_ref());
    Sighting {
        is_here: certificates().any(|it| it.is_known_by(hex)),
        unknown: certificates().filter(|it| it.serial.is_none()).count(),
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Request(PodId);

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "report the volumes of Pod {}", self.0)
    }
}

/// Replaces each request in [`REPORT_ANNOTATION`] with its answer. Unasked, it writes nothing.
pub async fn answer_requests(context: &Context, volumes: &Volumes, watchdog: &Watchdog) {
    let due = || {
        // The cache keeps this annotation only while it is a request.
        let asks =
            |pod: &PodFacts| !pod.is_deleting && pod.annotations.contains_key(REPORT_ANNOTATION);
        let pods = context.pods.all().into_iter().filter(|pod| asks(pod));
        pods.map(|pod| Request(pod.id.clone())).collect()
    };
    let answer = async |Request(pod): &Request| {
        let answer = within_limit(of_pod(pod.uid.as_str(), volumes, watchdog));
        let seen = Seen {
            name: pod.name.as_str(),
            uid: pod.uid.as_str(),
            has_annotations: true,
        };
        let pods = Api::namespaced(context.client.clone(), pod.namespace.as_str());
        let annotation = BTreeMap::from([(REPORT_ANNOTATION.to_owned(), answer)]);
        annotate(&pods, seen, &annotation).await
    };
    // The queue's own round each second is soon enough, and costs a burst of Pods nothing.
    let changed = async || std::future::pending().await;
    run_fair_work_queue(due, |it| it.0.namespace.as_str(), changed, answer).await;
}

/// As JSON. If that is too long, each certificate's names are cut short.
fn within_limit(mut reports: Vec<VolumeReport>) -> String {
    let whole = serde_json::to_string(&reports).unwrap_or_default();
    if whole.len() <= LONGEST_ANSWER {
        return whole;
    }
    let certificates = reports
        .iter_mut()
        .filter_map(|report| report.summary.certificate.as_mut());
    for certificate in certificates.filter(|it| it.names.len() > 2) {
        let more = certificate.names.split_off(1).len();
        certificate.names.push(format!("and {more} more"));
    }
    serde_json::to_string(&reports).unwrap_or_default()
}

fn of_pod(uid: &str, volumes: &Volumes, watchdog: &Watchdog) -> Vec<VolumeReport> {
    let mut reports: Vec<_> = volumes
        .records()
        .iter()
        .filter(|record| record.pod.uid.as_str() == uid)
        .map(|record| of(record, watchdog))
        .collect();
    reports.sort_by(|one, other| one.summary.volume.cmp(&other.summary.volume));
    reports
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

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn names_are_cut_only_if_the_answer_would_not_fit_an_annotation() {
        for (count, last) in [(3, "a.example"), (20_000, "and 19999 more")] {
            let names = vec!["a.example"; count];
            let certificate =
                json!({"names": names, "issuer": "", "expiresAt": "2100-01-01T00:00:00Z"});
            let report =
                json!([{"volume": "tls", "renewal": "restart", "certificate": certificate}]);
            let answer = within_limit(serde_json::from_value(report).unwrap());
            let answer: Value = serde_json::from_str(&answer).unwrap();
            let names = answer[0]["certificate"]["names"].as_array().unwrap();
            assert_eq!(names.last().unwrap(), last);
        }
    }
}
