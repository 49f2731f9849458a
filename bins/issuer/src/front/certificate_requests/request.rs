//! What a CertificateRequest asks for, and the statuses that answer it. It does no I/O.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::ByteString;
use keyrail_api::cert_manager::{CertificateRequest, Condition};
use keyrail_pki::{Certificate, SigningRequest, Usage};
use keyrail_volume::{
    Notice, ObjectName, Reason,
    duration::{self, DAY},
};
use serde_json::{Value, json};

use crate::backend::{
    NotServed,
    auto_tls::{Issued, Wanted},
};

/// cert-manager's default.
const USUAL_LIFETIME: Duration = DAY.saturating_mul(90);
/// An approver that runs has answered by then.
const APPROVED_WITHIN: SignedDuration = SignedDuration::from_secs(3);
const LONGEST_MESSAGE: usize = 4096;
/// The key's type decides which of these a certificate has.
const OF_THE_KEY: [&str; 7] = [
    "any",
    "content commitment",
    "data encipherment",
    "digital signature",
    "key agreement",
    "key encipherment",
    "signing",
];

pub struct Asked {
    pub class: ObjectName,
    pub csr: SigningRequest,
    usage: Usage,
    lifetime: Duration,
}

impl Asked {
    /// A request's spec cannot be changed, so each error is final.
    pub fn read(request: &CertificateRequest) -> Result<Self, Notice> {
        let spec = &request.spec;
        let class = spec.issuer_ref.class().ok_or_else(|| invalid(WRONG_KIND))?;
        let class = ObjectName::typed(class)
            .map_err(|fix| invalid(format_args!("issuerRef.name is no name: {fix}")))?;
        if spec.is_ca {
            return Err(invalid(
                "no CA certificate is signed, since it could vouch for any name: remove isCA",
            ));
        }
        let lifetime = spec.duration.as_deref().map(duration::parse).transpose();
        let lifetime =
            lifetime.map_err(|fix| invalid(format_args!("its duration cannot be read: {fix}")))?;
        let pem = spec.request.as_ref().map_or(&[][..], |it| &it.0);
        Ok(Self {
            class,
            usage: usage(&spec.usages)?,
            lifetime: lifetime
                .filter(|it| it.as_secs() > 0)
                .unwrap_or(USUAL_LIFETIME),
            csr: SigningRequest::from_pem(pem).map_err(invalid)?,
        })
    }

    pub fn wanted(&self) -> Wanted<'_> {
        Wanted {
            public_key: &self.csr.public_key,
            usage: self.usage,
            lifetime: self.lifetime,
        }
    }
}

const WRONG_KIND: &str = "issuerRef has the group of SecretClass: set its kind to SecretClass";

fn invalid(cause: impl std::fmt::Display) -> Notice {
    Notice::new(Reason::InvalidRequest, cause)
}

fn usage(usages: &[String]) -> Result<Usage, Notice> {
    let (mut is_server, mut is_client) = (false, false);
    for usage in usages {
        match usage.as_str() {
            "server auth" => is_server = true,
            "client auth" => is_client = true,
            other if OF_THE_KEY.contains(&other) => {}
            other => {
                return Err(invalid(format_args!(
                    "only certificates for TLS are signed: remove the usage {other:.40}"
                )));
            }
        }
    }
    Ok(match (is_server, is_client) {
        (true, false) => Usage::Server,
        (false, true) => Usage::Client,
        _ => Usage::Both,
    })
}

pub fn is_new(request: &CertificateRequest, now: Timestamp) -> bool {
    let created = request.metadata.creation_timestamp.as_ref();
    created.is_some_and(|it| now.duration_since(it.0) < APPROVED_WITHIN)
}

pub fn not_approved(request: &CertificateRequest) -> Notice {
    // cert-manager's webhook lets nobody approve for a kind that does not exist.
    let cause = request.spec.issuer_ref.class().map_or(WRONG_KIND, |_| {
        "nobody has approved it. cert-manager does so once its ServiceAccount is bound to the ClusterRole \
         keyrail-approve. With approver-policy, a policy must match it"
    });
    Notice::new(Reason::NotApproved, cause)
}

/// The merge patch that gives `request` its outcome. `None` if there is nothing new to say.
pub fn patch(
    request: &CertificateRequest,
    outcome: &Result<Issued, NotServed>,
    now: Timestamp,
) -> Option<Value> {
    let now = format!("{now:.0}");
    let pem = |all: &[Certificate]| ByteString(keyrail_pki::bundle(all).into());
    // cert-manager knows only these three reasons, so ours goes into the message.
    let said = |cause: &Notice| format!("{}: {cause}", cause.reason);
    let (reason, mut message, mut status) = match outcome {
        Ok(Issued {
            chain,
            bundle,
            remarks,
        }) => {
            let signed = format!("signed by SecretClass {}", request.spec.issuer_ref.name);
            let message = [&[signed], &remarks[..]].concat().join("; ");
            (
                "Issued",
                message,
                json!({"certificate": pem(chain), "ca": pem(bundle)}),
            )
        }
        Err(NotServed::Refused(cause)) => ("Failed", said(cause), json!({"failureTime": now})),
        Err(NotServed::Waiting(cause) | NotServed::InProgress(cause)) => {
            ("Pending", said(cause), json!({}))
        }
    };
    message.truncate(message.floor_char_boundary(LONGEST_MESSAGE));
    let before = request.status.condition("Ready", outcome.is_ok());
    let since = before.and_then(|it| it.last_transition_time.clone());
    let ready = Condition {
        kind: "Ready".to_owned(),
        status: if outcome.is_ok() { "True" } else { "False" }.to_owned(),
        reason: reason.to_owned(),
        message,
        observed_generation: None,
        last_transition_time: since.or(Some(now)),
    };
    if before == Some(&ready) {
        return None;
    }
    status["conditions"] = json!(request.status.conditions_with(ready));
    Some(
        json!({"metadata": {"resourceVersion": request.metadata.resource_version}, "status": status}),
    )
}

#[cfg(test)]
mod tests {
    use keyrail_pki::{KeyType, PrivateKey};
    use keyrail_volume::duration::HOUR;

    use super::*;

    fn request(more: Value) -> CertificateRequest {
        let pem = PrivateKey::generate(KeyType::P256)
            .unwrap()
            .signing_request();
        let issuer =
            json!({"group": "secrets.stackable.tech", "kind": "SecretClass", "name": "tls"});
        let mut spec = json!({"issuerRef": issuer, "request": ByteString(pem.unwrap().into())});
        spec.as_object_mut()
            .unwrap()
            .extend(more.as_object().unwrap().clone());
        serde_json::from_value(json!({"metadata": {}, "spec": spec})).unwrap()
    }

    #[test]
    fn a_spec_gives_a_usage_and_a_lifetime_or_the_field_to_change() {
        let issuer =
            json!({"group": "secrets.stackable.tech", "kind": "ClusterIssuer", "name": "tls"});
        for (spec, wanted) in [
            (json!({}), Ok((Usage::Both, USUAL_LIFETIME))),
            (json!({"duration": "0s"}), Ok((Usage::Both, USUAL_LIFETIME))),
            (
                json!({"duration": "24h0m0s", "usages": ["digital signature", "server auth"]}),
                Ok((Usage::Server, DAY)),
            ),
            (
                json!({"duration": "1h0m0s", "usages": ["client auth"]}),
                Ok((Usage::Client, HOUR)),
            ),
            (json!({"isCA": true}), Err("remove isCA")),
            (
                json!({"usages": ["cert sign"]}),
                Err("remove the usage cert sign"),
            ),
            (
                json!({"usages": ["code signing"]}),
                Err("only certificates for TLS"),
            ),
            (json!({"duration": "-1h"}), Err("its duration")),
            (json!({"request": ""}), Err("no certificate request")),
            (json!({"issuerRef": issuer}), Err("set its kind")),
        ] {
            match (Asked::read(&request(spec.clone())), wanted) {
                (Ok(it), Ok(wanted)) => assert_eq!((it.usage, it.lifetime), wanted),
                (Err(cause), Err(words)) => assert!(cause.message.contains(words), "{cause}"),
                (read, _) => panic!("{spec} gave {:?}", read.err()),
            }
        }
    }

    #[test]
    fn a_wait_is_written_once_and_leaves_the_approval_as_it_is() {
        let approved = json!({"type": "Approved", "status": "True", "reason": "cert-manager.io"});
        let mut request = request(json!({}));
        request.status = serde_json::from_value(json!({"conditions": [approved]})).unwrap();
        let wait = Err(NotServed::Waiting(Notice::new(
            Reason::WaitingForCa,
            "soon",
        )));
        let mut first = patch(&request, &wait, Timestamp::UNIX_EPOCH).unwrap();
        assert_eq!(first["status"]["conditions"][0], approved);
        assert_eq!(
            first["status"]["conditions"][1]["message"],
            "WaitingForCa: soon"
        );
        request.status = serde_json::from_value(first["status"].take()).unwrap();
        assert_eq!(patch(&request, &wait, Timestamp::UNIX_EPOCH + HOUR), None);
    }
}
