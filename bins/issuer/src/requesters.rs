//! A watch of cert-manager's objects that name a SecretClass as their issuer, and what each of them
//! holds. Only a Lease holder starts it.

use std::{collections::HashMap, fmt, sync::Arc};

use jiff::Timestamp;
use keyrail_api::cert_manager::{Certificate, CertificateRequest, Spec};
use keyrail_fair::weight;
use keyrail_kube::{Key, Mirror, Quota};
use keyrail_pki as pki;
use kube::{Api, ResourceExt, api::ObjectMeta, runtime::watcher};

use crate::{context::Context, digest::digest};

/// Room for about 5,000 open requests, or for far more Certificates.
const MIB_PER_NAMESPACE: usize = 16;
/// By which cert-manager's CSI driver tells the volumes of a Pod apart.
const VOLUME: &str = "csi.cert-manager.io/volume-id-hash";

pub struct Requesters {
    pub requests: Mirror<Request>,
    pub certificates: Mirror<Certificate>,
}

/// One that has been refused is not kept.
pub struct Request {
    holder: Holder,
    pub state: State,
}

pub enum State {
    Open(Box<CertificateRequest>),
    Issued(Held),
}

/// Who gets a request's certificate.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Holder {
    Certificate {
        name: String,
        revision: u64,
    },
    Volume {
        pod: String,
        volume: String,
    },
    /// Whoever made the request of this name.
    Unknown(String),
}

/// What a request was given.
#[derive(Clone, Debug)]
pub struct Held {
    class: String,
    /// In whole seconds.
    pub issued: Timestamp,
    expires: Timestamp,
    /// The [`trust_digest`] of its `ca.crt`.
    pub trust: String,
}

/// Something whose certificate is of one class, and still valid.
pub struct Dependent {
    pub kind: Kind,
    pub key: Key,
    /// `None` for a Certificate whose request is gone, as after a restore.
    pub held: Option<Held>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Certificate,
    CertificateRequest,
    Pod,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

pub fn trust_digest(pem: impl AsRef<[u8]>) -> String {
    digest([pem])
}

impl Request {
    fn read(mut object: CertificateRequest) -> Option<Self> {
        if !object.spec.issuer_ref.is_ours() || object.refusal().is_some() {
            return None;
        }
        let holder = Holder::of(&object);
        let state = match object.status.condition("Ready", true) {
            Some(ready) => State::Issued(Held {
                issued: ready.last_transition_time.as_ref()?.parse().ok()?,
                expires: pki::Certificate::from_pem(&object.status.certificate?.0)
                    .ok()?
                    .not_after(),
                trust: trust_digest(object.status.ca.unwrap_or_default().0),
                class: object.spec.issuer_ref.name,
            }),
            None => {
                object.metadata.managed_fields = None;
                State::Open(Box::new(object))
            }
        };
        Some(Self { holder, state })
    }

    fn weight(&self) -> usize {
        match &self.state {
            State::Open(it) => weight::of_json(&(&it.metadata, &it.spec, &it.status)),
            State::Issued(held) => 256 + held.class.len(),
        }
    }
}

impl Holder {
    fn of(request: &CertificateRequest) -> Self {
        // A tenant writes these, so their size is bounded here.
        let bounded = |text: &str| text[..text.floor_char_boundary(253)].to_owned();
        let pod = request
            .owner_references()
            .iter()
            .find(|it| it.kind == "Pod");
        match (request.certificate().zip(request.revision()), pod) {
            (Some((name, revision)), _) => Self::Certificate {
                name: bounded(name),
                revision,
            },
            (None, Some(pod)) => Self::Volume {
                pod: bounded(&pod.name),
                volume: request.labels().get(VOLUME).cloned().unwrap_or_default(),
            },
            (None, None) => Self::Unknown(request.name_any()),
        }
    }
}

/// With only what says whose it is, and what a write of its status needs.
fn slim(certificate: Certificate) -> Option<Certificate> {
    let Certificate {
        metadata,
        spec,
        status,
    } = certificate;
    spec.issuer_ref.class()?;
    Some(Certificate {
        metadata: ObjectMeta {
            resource_version: metadata.resource_version,
            generation: metadata.generation,
            ..ObjectMeta::default()
        },
        spec: Spec {
            issuer_ref: spec.issuer_ref,
            ..Spec::default()
        },
        status,
    })
}

impl Context {
    /// Waits until a class signs requests or cert-manager is found, so that other clusters are not
    /// polled for its CRDs.
    pub async fn until_requesters(&self) -> &Requesters {
        let mut changes = self.classes_changed.subscribe();
        let is_needed = || {
            let classes = self.classes.usable();
            self.certificates_api
                .served()
                .is_some_and(|it| it.has_cert_manager)
                || classes.iter().any(|it| it.requests.is_some())
        };
        while !is_needed() {
            changes.any().await;
        }
        let all = watcher::Config::default;
        self.requesters.get_or_init(|| Requesters {
            requests: Mirror::with_quota(
                "CertificateRequests of SecretClasses",
                Api::all(self.client.clone()),
                all(),
                quota(Request::weight),
                Request::read,
            ),
            certificates: Mirror::with_quota(
                "Certificates of SecretClasses",
                Api::all(self.client.clone()),
                all(),
                quota(|it: &Certificate| weight::of_json(&(&it.spec, &it.status))),
                slim,
            ),
        })
    }
}

fn quota<V>(weigh: fn(&V) -> usize) -> Quota<V> {
    Quota {
        mib_per_namespace: MIB_PER_NAMESPACE,
        weigh,
    }
}

impl Requesters {
    /// `None` while that is not known.
    pub fn dependents(&self, class: &str, now: Timestamp) -> Option<Vec<Dependent>> {
        let checks = [self.requests.loaded(), self.certificates.loaded()];
        checks.iter().all(|it| it.cause().is_none()).then(|| {
            let certificates = self
                .certificates
                .select(|_, it| it.spec.issuer_ref.name == class);
            dependents(class, &certificates, &self.requests.entries(), now)
        })
    }
}

fn dependents(
    class: &str,
    certificates: &[(Key, Arc<Certificate>)],
    requests: &[(Key, Arc<Request>)],
    now: Timestamp,
) -> Vec<Dependent> {
    // The newest of each holder. `None` if our watch has yet to show its answer.
    let mut newest = HashMap::<_, Option<&Held>>::new();
    for (key, request) in requests {
        let known = newest.entry((&key.namespace, &request.holder)).or_default();
        if let State::Issued(held) = &request.state {
            *known = known.filter(|it| it.issued > held.issued).or(Some(held));
        }
    }
    let of_certificate = |(key, certificate): &(Key, Arc<Certificate>)| {
        let status = &certificate.status;
        // Otherwise its times are those of another Certificate's Secret.
        let was_issued = status.revision.is_some() || status.condition("Ready", true).is_some();
        status.not_after().filter(|it| was_issued && *it > now)?;
        let holder = Holder::Certificate {
            name: key.name.clone(),
            revision: status.revision.unwrap_or_default(),
        };
        let held = match newest.get(&(&key.namespace, &holder)) {
            Some(answer) => Some((*answer)?.clone()),
            None => None,
        };
        Some(Dependent {
            kind: Kind::Certificate,
            key: key.clone(),
            held,
        })
    };
    let others = newest.iter().filter_map(|((namespace, holder), held)| {
        let held = held.filter(|it| it.class == class && it.expires > now)?;
        let (kind, name) = match holder {
            Holder::Certificate { .. } => return None,
            Holder::Volume { pod, .. } => (Kind::Pod, pod),
            Holder::Unknown(name) => (Kind::CertificateRequest, name),
        };
        Some(Dependent {
            kind,
            key: Key::new(namespace, name),
            held: Some(held.clone()),
        })
    });
    certificates
        .iter()
        .filter_map(of_certificate)
        .chain(others)
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_holder_counts_once_by_the_request_that_it_has_now() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let certificate = |name: &str, revision, expires| {
            let status =
                json!({"revision": Some(revision).filter(|it| *it > 0), "notAfter": at(expires)});
            let object = serde_json::from_value(json!({"metadata": {}, "status": status}));
            (Key::new("shop", name), Arc::new(object.unwrap()))
        };
        let issued = |holder, issued, expires| {
            let (class, trust) = ("tls".to_owned(), String::new());
            let state = State::Issued(Held {
                class,
                issued: at(issued),
                expires: at(expires),
                trust,
            });
            (Key::new("shop", "any"), Arc::new(Request { holder, state }))
        };
        let of = |name: &str, revision| Holder::Certificate {
            name: name.to_owned(),
            revision,
        };
        let volume = || Holder::Volume {
            pod: "web-0".to_owned(),
            volume: "a".to_owned(),
        };
        let blank = serde_json::from_value(json!({"metadata": {}})).unwrap();
        let unseen = Request {
            holder: of("unseen", 1),
            state: State::Open(blank),
        };
        let certificates = [
            certificate("web", 2, 200),
            certificate("restored", 1, 200),
            certificate("duplicate", 0, 200),
            certificate("expired", 1, 50),
            certificate("unseen", 1, 200),
        ];
        let requests = [
            issued(of("web", 1), 10, 200),
            issued(of("web", 2), 20, 200),
            // Its Secret has not been written yet.
            issued(of("web", 3), 30, 200),
            issued(of("deleted", 1), 10, 200),
            issued(volume(), 40, 200),
            issued(volume(), 10, 200),
            issued(Holder::Unknown("lone".to_owned()), 50, 200),
            issued(Holder::Unknown("old".to_owned()), 10, 50),
            (Key::new("shop", "unseen-1"), Arc::new(unseen)),
        ];
        let describe = |it: Dependent| {
            let issued = it.held.map(|it| it.issued.as_second());
            format!("{} {} {issued:?}", it.kind, it.key.name)
        };
        let found = dependents("tls", &certificates, &requests, at(100));
        let mut found = Vec::from_iter(found.into_iter().map(describe));
        found.sort();
        let wanted = [
            "Certificate restored None",
            "Certificate web Some(20)",
            "CertificateRequest lone Some(50)",
            "Pod web-0 Some(40)",
        ];
        assert_eq!(found, wanted);
    }
}
