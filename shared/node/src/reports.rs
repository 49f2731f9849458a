//! What a node tells `kubectl keyrail inspect` of a Pod's volumes. It holds nothing secret.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use keyrail_api::{
    pod::PodFacts,
    summary::{CertificateSummary, MOST_PODS, VolumeReport},
};
use keyrail_kube::{Seen, annotate, next_second, run_fair_work_queue};
use keyrail_pki::Certificate;
use keyrail_runtime::Pages;
use keyrail_volume::PodId;
use kube::{Api, Client};

use crate::{keys, pods::Pods};

/// Half of what all of a Pod's annotations may take.
const LONGEST_ANSWER: usize = 128 * 1024;
/// A copied Secret's certificate is a tenant's.
const LONGEST_TEXT: usize = 1000;

/// What people want to know of a certificate.
pub fn certificate_summary(leaf: &Certificate) -> CertificateSummary {
    let cut = |text: String| Some(text.chars().take(LONGEST_TEXT).collect());
    CertificateSummary {
        serial: cut(leaf.serial()),
        sha256: Some(leaf.sha256()),
        subject: cut(leaf.subject()),
        names: leaf.names().iter().map(ToString::to_string).collect(),
        issuer: leaf.issuer(),
        expires_at: leaf.not_after(),
        rsa_bits: keys::RSA
            .iter()
            .find(|it| Some(it.1) == leaf.public_key().key_type())
            .map(|it| it.0),
    }
}

/// Serves the reports of one Pod, and of several. Any Pod can reach the port, so each must be named by its UID.
pub fn add_pages(
    pages: &Pages,
    of_pod: impl Fn(&str) -> Vec<VolumeReport> + Clone + Send + Sync + 'static,
) {
    let of_each = of_pod.clone();
    pages.add("volumes", move |uid| {
        serde_json::to_string(&of_pod(uid)).unwrap_or_default()
    });
    pages.add("pods", move |uids| {
        let all = BTreeSet::from_iter(uids.split(',').take(MOST_PODS));
        let reports = BTreeMap::from_iter(all.into_iter().map(|uid| (uid, of_each(uid))));
        serde_json::to_string(&reports).unwrap_or_default()
    });
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Request(PodId);

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "report the volumes of Pod {}", self.0)
    }
}

/// Replaces each request in `annotation` with the `reports` for that Pod's UID. This is for users
/// who cannot reach the admin port. Unasked, it writes nothing.
pub async fn answer_requests(
    client: &Client,
    pods: &Pods,
    annotation: &str,
    reports: impl Fn(&str) -> Vec<VolumeReport>,
) {
    let due = || {
        // The cache keeps this annotation only while it is a request.
        let asks = |pod: &PodFacts| !pod.is_deleting && pod.annotations.contains_key(annotation);
        let pods = pods.all().into_iter().filter(|pod| asks(pod));
        pods.map(|pod| Request(pod.id.clone())).collect()
    };
    let answer = async |Request(pod): &Request| {
        let answer = within_limit(reports(pod.uid.as_str()));
        let seen = Seen {
            name: pod.name.as_str(),
            uid: pod.uid.as_str(),
            has_annotations: true,
        };
        let pods = Api::namespaced(client.clone(), pod.namespace.as_str());
        let annotation = BTreeMap::from([(annotation.to_owned(), answer)]);
        annotate(&pods, seen, &annotation).await
    };
    // A look each second is soon enough, and costs a burst of Pods nothing.
    run_fair_work_queue(due, |it| it.0.namespace.as_str(), next_second, answer).await;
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
