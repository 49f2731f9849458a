//! The audit record: one line of JSON on standard output for all that is given out or refused.
//!
//! docs/audit.md fixes its form, so it may only gain fields. It does not go through the log, whose
//! level and format are the user's.

use std::{
    collections::HashSet,
    fmt::Display,
    io::{self, Write},
    time::Duration,
};

use jiff::Timestamp;
use keyrail_bus::TraceId;
use keyrail_pki::Certificate;
use keyrail_runtime::clock;
use keyrail_volume::{Notice, ObjectName, PodId, Reason};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::Instant;

use crate::{
    backend::{Material, NotServed, Token},
    digest::digest,
};

const FORM: &str = "keyrail.dev/v1";
/// A held mount asks every second, and would push other records out of the kubelet's log files.
const REPEAT_AFTER: Duration = Duration::from_secs(60);
const MOST_REMEMBERED: usize = 50_000;
/// A tenant chooses what is in a copied Secret. These keep its record under 200 KiB.
const MOST_NAMES: usize = 300;
const LONGEST_NAME: usize = 300;
const LONGEST_TEXT: usize = 2000;

/// Who asked for what. Each fact is set once the issuer has established it.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Request<'a> {
    /// As the node names it.
    pub pod: &'a PodId,
    /// Empty for a PodCertificateRequest that fits none of the Pod's volumes.
    pub volume: &'a str,
    /// Once its token has been checked.
    pub node: Option<ObjectName>,
    pub service_account: Option<String>,
    pub class: Option<ObjectName>,
    pub backend: Option<&'static str>,
    pub is_renewal: bool,
    pub pod_is_deleting: bool,
    /// Its name, if the kubelet asked, and not csi-node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_certificate_request: Option<&'a str>,
}

impl<'a> Request<'a> {
    /// With nothing established yet.
    pub fn new(pod: &'a PodId, volume: &'a str) -> Self {
        Self {
            pod,
            volume,
            node: None,
            service_account: None,
            class: None,
            backend: None,
            is_renewal: false,
            pod_is_deleting: false,
            pod_certificate_request: None,
        }
    }
}

/// The same, for what no Pod asks for.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WithoutPod<'a> {
    pub class: Option<&'a str>,
    pub backend: Option<&'static str>,
    #[serde(flatten)]
    pub asker: Asker<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Asker<'a> {
    CertificateRequest {
        namespace: &'a str,
        name: &'a str,
        uid: Option<&'a str>,
        /// The Certificate that it says it is for.
        certificate: Option<&'a str>,
        username: Option<&'a str>,
    },
    /// The issuer itself, to serve the class's bundle.
    BundleEndpoint {},
}

#[derive(Serialize)]
struct Record<'a, Request> {
    audit: &'static str,
    time: Timestamp,
    #[serde(flatten)]
    outcome: Outcome<'a>,
    #[serde(flatten)]
    request: &'a Request,
    trace: Option<String>,
}

#[derive(Serialize)]
#[serde(tag = "outcome", rename_all = "camelCase")]
enum Outcome<'a> {
    Issued {
        certificate: Option<Box<Described>>,
        principals: Vec<String>,
        source: Option<Source<'a>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        token: Option<&'a Token>,
    },
    Refused {
        reason: &'a str,
        message: String,
    },
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Described {
    serial: String,
    sha256: String,
    subject: String,
    names: Vec<String>,
    not_before: Timestamp,
    not_after: Timestamp,
    ca: String,
    ca_key_id: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Source<'a> {
    namespace: &'a str,
    name: &'a str,
    resource_version: &'a str,
}

pub struct Audit<Out = Box<dyn Write + Send>> {
    out: Mutex<Out>,
    /// The refusals that have been written, and since when.
    refusals: Mutex<(HashSet<String>, Instant)>,
}

impl<Out: Write> Audit<Out> {
    pub fn new(out: Out) -> Self {
        Self {
            out: Mutex::new(out),
            refusals: Mutex::new((HashSet::new(), Instant::now())),
        }
    }

    /// Writes the record of what is given out, or of why nothing is. If that fails, the answer must
    /// be the error: nothing is issued or refused for good without a record.
    pub fn record(
        &self,
        request: &impl Serialize,
        outcome: Result<Option<&Material>, &NotServed>,
    ) -> Result<(), NotServed> {
        let written = match outcome.map_err(NotServed::as_refusal) {
            Ok(Some(material)) => self.issued(request, material),
            Err(Some(cause)) => self.refused(request, cause),
            Ok(None) | Err(None) => Ok(()),
        };
        let Err(error) = written else {
            return Ok(());
        };
        tracing::error!(%error, "cannot write an audit record");
        Err(unrecorded(outcome.err(), error))
    }

    /// Returns once the record has left the process.
    fn issued(&self, request: &impl Serialize, material: &Material) -> io::Result<()> {
        let source = material.source.as_ref().map(|(key, version)| Source {
            namespace: &key.namespace,
            name: &key.name,
            resource_version: version,
        });
        let outcome = Outcome::Issued {
            certificate: material.certificate.as_ref().map(describe),
            principals: shortened(&material.principals),
            source,
            token: material.token.as_ref(),
        };
        self.write(request, outcome)
    }

    fn refused(&self, request: &impl Serialize, cause: &Notice) -> io::Result<()> {
        let id = digest([
            serde_json::to_string(request)?,
            cause.reason.clone(),
            cause.message.clone(),
        ]);
        let (written, since) = &mut *self.refusals.lock();
        if since.elapsed() > REPEAT_AFTER || written.len() >= MOST_REMEMBERED {
            (*written, *since) = (HashSet::new(), Instant::now());
        }
        if written.contains(&id) {
            return Ok(());
        }
        let (reason, message) = (&cause.reason, cut(&cause.message, LONGEST_TEXT));
        self.write(request, Outcome::Refused { reason, message })?;
        written.insert(id);
        Ok(())
    }

    fn write(&self, request: &impl Serialize, outcome: Outcome<'_>) -> io::Result<()> {
        let mut line = serde_json::to_vec(&Record {
            audit: FORM,
            time: clock::now(),
            outcome,
            request,
            trace: TraceId::current().map(|trace| trace.to_string()),
        })?;
        line.push(b'\n');
        let mut out = self.out.lock();
        out.write_all(&line).and_then(|()| out.flush())
    }
}

/// The answer in place of one that has no record.
fn unrecorded(not_served: Option<&NotServed>, error: impl Display) -> NotServed {
    NotServed::Waiting(match not_served {
        // It waits anyway, and `NotAllowed` is what makes a node withdraw an SVID.
        Some(NotServed::Waiting(cause)) => cause.clone(),
        _ => Notice::new(
            Reason::KeyrailUnavailable,
            format_args!("the issuer cannot write its audit record: {error}"),
        ),
    })
}

fn describe(certificate: &Certificate) -> Box<Described> {
    Box::new(Described {
        serial: cut(&certificate.serial(), LONGEST_NAME),
        sha256: certificate.sha256(),
        subject: cut(&certificate.subject(), LONGEST_TEXT),
        names: shortened(&certificate.names()),
        not_before: certificate.not_before(),
        not_after: certificate.not_after(),
        ca: cut(&certificate.issuer(), LONGEST_TEXT),
        ca_key_id: certificate
            .authority_key_id()
            .map(|it| cut(&it, LONGEST_NAME)),
    })
}

/// A last entry `…` stands for those that are left out.
fn shortened(names: &[impl ToString]) -> Vec<String> {
    let kept = names.iter().take(MOST_NAMES);
    let more = (names.len() > MOST_NAMES).then(|| "…".to_owned());
    kept.map(|it| cut(&it.to_string(), LONGEST_NAME))
        .chain(more)
        .collect()
}

fn cut(text: &str, longest: usize) -> String {
    let kept = &text[..text.floor_char_boundary(longest)];
    let mark = if kept.len() < text.len() { "…" } else { "" };
    format!("{kept}{mark}")
}

#[cfg(test)]
mod tests {
    use keyrail_kube::Key;
    use keyrail_pki::{Authority, KeyType};
    use keyrail_volume::Reason;
    use serde_json::{Value, json};

    use super::*;

    fn records(write: impl Fn(&Audit<Vec<u8>>, &Request<'_>)) -> Vec<Value> {
        let pod = serde_json::from_value(json!({"namespace": "shop", "name": "web", "uid": "1"}))
            .unwrap();
        let request = Request {
            pod: &pod,
            volume: "tls",
            node: "node1".parse().ok(),
            service_account: Some("web".to_owned()),
            class: "internal".parse().ok(),
            backend: Some("k8sSearch"),
            is_renewal: false,
            pod_is_deleting: false,
            pod_certificate_request: None,
        };
        let audit = Audit::new(Vec::new());
        write(&audit, &request);
        let text = String::from_utf8(audit.out.into_inner()).unwrap();
        text.lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// Users' tools read these names.
    #[test]
    fn the_form_is_the_documented_one() {
        let time = |text: &str| text.parse().unwrap();
        let ca = Authority::generate(
            "a\nb",
            KeyType::P256,
            time("2026-01-01T00:05:00Z"),
            time("2026-01-02T00:00:00Z"),
        );
        let certificate = ca.unwrap().certificate().clone();
        let material = Material {
            certificate: Some(certificate.clone()),
            principals: vec!["HTTP/web@EXAMPLE".to_owned()],
            source: Some((Key::new("shop", "web-tls"), "7".to_owned())),
            token: None,
        };
        let written = records(|audit, request| audit.issued(request, &material).unwrap());
        let expected = json!({
            "audit": "keyrail.dev/v1", "time": written[0]["time"], "outcome": "issued", "trace": null,
            "pod": {"namespace": "shop", "name": "web", "uid": "1"}, "volume": "tls", "serviceAccount": "web", "node": "node1",
            "class": "internal", "backend": "k8sSearch", "isRenewal": false, "podIsDeleting": false,
            "certificate": {
                "serial": certificate.serial(), "sha256": certificate.sha256(), "subject": "CN=a\nb", "names": [],
                "notBefore": "2026-01-01T00:00:00Z", "notAfter": "2026-01-02T00:00:00Z",
                "ca": "CN=a\nb", "caKeyId": certificate.authority_key_id().unwrap(),
            },
            "principals": ["HTTP/web@EXAMPLE"],
            "source": {"namespace": "shop", "name": "web-tls", "resourceVersion": "7"},
        });
        assert_eq!(written, [expected]);
    }

    #[test]
    fn a_repeated_refusal_is_written_once() {
        let written = records(|audit, request| {
            for cause in ["one", "one", "other", "one"] {
                audit
                    .refused(request, &Notice::new(Reason::NotAllowed, cause))
                    .unwrap();
            }
        });
        assert_eq!(
            Vec::from_iter(written.iter().map(|it| &it["message"])),
            ["one", "other"]
        );
        assert_eq!(
            [&written[0]["outcome"], &written[0]["reason"]],
            ["refused", "NotAllowed"]
        );
    }

    #[test]
    fn a_refusal_that_could_not_be_written_does_not_count_as_written() {
        let pod = serde_json::from_value(json!({"namespace": "shop", "name": "web", "uid": "1"}));
        let (pod, full) = (pod.unwrap(), Audit::new(io::Cursor::new([0; 0])));
        let (request, cause) = (
            Request::new(&pod, "tls"),
            Notice::new(Reason::NotAllowed, ""),
        );
        for _ in 0..2 {
            full.refused(&request, &cause).unwrap_err();
        }
    }

    #[test]
    fn a_tenant_cannot_make_a_record_large() {
        let material = Material {
            principals: vec!["é".repeat(10_000); 1000],
            ..Material::default()
        };
        let written = records(|audit, request| audit.issued(request, &material).unwrap());
        assert!(written[0].to_string().len() < 100 << 10);
        assert_eq!(written[0]["principals"][MOST_NAMES], "…");
    }

    #[test]
    fn an_answer_without_a_record_waits_and_hides_no_ban() {
        let ban = NotServed::Waiting(Notice::new(Reason::NotAllowed, "not this namespace"));
        for (not_served, reason) in [
            (None, Reason::KeyrailUnavailable),
            (
                Some(NotServed::Refused(Notice::new(
                    Reason::Forbidden,
                    "no such Pod",
                ))),
                Reason::KeyrailUnavailable,
            ),
            (Some(ban), Reason::NotAllowed),
        ] {
            let answer = unrecorded(not_served.as_ref(), "the pipe is closed");
            assert!(
                matches!(&answer, NotServed::Waiting(cause) if cause.is(reason)),
                "{not_served:?} became {answer:?}"
            );
        }
    }
}
