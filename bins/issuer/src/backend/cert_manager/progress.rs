//! Whether a Secret is the answer to a request, and if not, why. These are pure rules.

use jiff::Timestamp;
use keyrail_api::cert_manager::{Certificate, CertificateRequest, Condition, annotation};
use keyrail_pki::{self as pki, PrivateKey};
use keyrail_volume::{Notice, Reason, address::Address};

use super::{objects::REQUEST, request::Request, validity::Validity};
use crate::watches::ObjectData;

pub struct Signed<'a> {
    pub secret: &'a ObjectData,
    pub validity: Validity,
}

pub enum NotYet {
    /// The Certificate is absent or asks for something else, and is to be written.
    Unasked(Notice),
    Signing(Notice),
    Failing(Notice),
}

/// Vault's default role and Venafi need a common name, and an approval policy may forbid one. So a
/// request has one only after the issuer has failed for lack of it.
pub fn adapt<'a>(
    request: Request<'a>,
    certificate: Option<&Certificate>,
    signing: Option<&CertificateRequest>,
) -> Request<'a> {
    let (Some(certificate), named) = (certificate, request.with_common_name()) else {
        return request;
    };
    let is_for = |request: &Request<'_>| {
        annotation(&certificate.metadata, REQUEST) == Some(&request.digest())
    };
    let misses_it = |it: &Condition| {
        it.message
            .to_lowercase()
            .replace([' ', '_'], "")
            .contains("commonname")
    };
    let is_missed = || {
        is_for(&request)
            && failure(certificate, signing_of(&request, signing)).is_some_and(misses_it)
    };
    if is_for(&named) || is_missed() {
        named
    } else {
        request
    }
}

/// cert-manager copies a Certificate's annotations to its requests, unless it is told not to.
fn signing_of<'a>(
    request: &Request<'_>,
    newest: Option<&'a CertificateRequest>,
) -> Option<&'a CertificateRequest> {
    newest.filter(|it| {
        annotation(&it.metadata, REQUEST).is_none_or(|digest| digest == request.digest())
    })
}

fn failure<'a>(
    certificate: &'a Certificate,
    signing: Option<&'a CertificateRequest>,
) -> Option<&'a Condition> {
    let is_current =
        |condition: &&Condition| condition.observed_generation == certificate.metadata.generation;
    let of_signing =
        |kind, holds| signing.and_then(|signing| signing.status.condition(kind, holds));
    (certificate
        .status
        .condition("Issuing", false)
        .filter(is_current))
    .or(of_signing("Denied", true))
    .or(of_signing("InvalidRequest", true))
    .or(of_signing("Ready", false).filter(|it| it.reason == "Failed"))
}

pub fn judge<'a>(
    request: &Request<'_>,
    certificate: Option<&Certificate>,
    signing: Option<&CertificateRequest>,
    secret: Option<&'a ObjectData>,
    now: Timestamp,
) -> Result<Signed<'a>, NotYet> {
    let (key, issuer) = (&request.key, request.issuer());
    let waiting = |detail: &str| {
        Notice::new(
            Reason::WaitingForCertificate,
            format_args!("waiting for {issuer} to sign Certificate {key}{detail}"),
        )
    };
    let unseen = || waiting(": if this lasts, check that cert-manager's controller runs");
    let certificate =
        certificate.filter(|it| annotation(&it.metadata, REQUEST) == Some(&request.digest()));
    let certificate @ Certificate {
        metadata, status, ..
    } = certificate.ok_or_else(|| NotYet::Unasked(unseen()))?;
    let is_current = |condition: &&Condition| condition.observed_generation == metadata.generation;

    if status.condition("Ready", true).filter(is_current).is_some() {
        let secret =
            secret.ok_or_else(|| NotYet::Signing(waiting(": its Secret is not there yet")))?;
        let unfit = |fault: &str| {
            Notice::new(
                Reason::WaitingForCertificate,
                format_args!("the certificate in Secret {key} {fault}"),
            )
        };
        let leaf = leaf(secret)
            .map_err(|fault| NotYet::Failing(unfit(&format!("is unusable: {fault}"))))?;
        // The two watches do not move in step.
        if status
            .not_after()
            .is_some_and(|expiry| expiry != leaf.not_after())
        {
            return Err(NotYet::Signing(unfit(
                "is not yet the one that its Certificate describes",
            )));
        }
        // Writing the Certificate again undoes any edit that caused this.
        if let Some(fault) = mismatch(request, &leaf) {
            return Err(NotYet::Unasked(unfit(&format!(
                "{fault}: check what {issuer} allows"
            ))));
        }
        if leaf.not_after() <= now {
            return Err(NotYet::Failing(unfit(
                "has expired: check that cert-manager's controller runs",
            )));
        }
        return Ok(Signed {
            secret,
            validity: Validity::new(leaf.not_before(), status.renewal_time(), leaf.not_after()),
        });
    }

    let signing = signing_of(request, signing);
    if let Some(Condition { message, .. }) = failure(certificate, signing) {
        let message = format_args!("{issuer} did not sign Certificate {key}: {message}");
        return Err(NotYet::Failing(Notice::new(
            Reason::CertificateFailed,
            message,
        )));
    }
    let unapproved = signing.filter(|it| it.status.condition("Approved", true).is_none());
    // An issuer that is missing or not ready shows only on the CertificateRequest.
    Err(NotYet::Signing(
        match (
            signing.and_then(|it| it.status.condition("Ready", false)),
            unapproved,
        ) {
            (Some(pending), _) => waiting(&format!(": {}", pending.message)),
            (None, Some(CertificateRequest { metadata, .. })) => {
                let (namespace, name) =
                    (&key.namespace, metadata.name.as_deref().unwrap_or_default());
                let fix = format!(
                    "give an approver a policy for {issuer}, or run `cmctl approve -n {namespace} {name}`"
                );
                Notice::new(
                    Reason::WaitingForCertificate,
                    format_args!(
                        "waiting for approval of CertificateRequest {namespace}/{name}: {fix}"
                    ),
                )
            }
            (None, None) if status.conditions.is_empty() => unseen(),
            (None, None) => waiting(""),
        },
    ))
}

fn leaf(secret: &ObjectData) -> Result<pki::Certificate, pki::Error> {
    let entry = |key| secret.data.get(key).map_or(&[][..], Vec::as_slice);
    let (leaf, key) = (
        pki::Certificate::from_pem(entry("tls.crt"))?,
        PrivateKey::from_pem(entry("tls.key"))?,
    );
    if *leaf.public_key() == key.public_key() {
        Ok(leaf)
    } else {
        Err(pki::Error::KeyMismatch)
    }
}

fn mismatch(request: &Request<'_>, leaf: &pki::Certificate) -> Option<String> {
    if leaf.public_key().key_type() != Some(request.key_type) {
        return Some("has another type of key than the class asks for".to_owned());
    }
    let names = leaf.names();
    let has = |wanted: &Address| {
        names
            .iter()
            .any(|name| name.to_string().eq_ignore_ascii_case(&wanted.to_string()))
    };
    request
        .names
        .iter()
        .find(|wanted| !has(wanted))
        .map(|missing| format!("lacks the name {missing}"))
}

#[cfg(test)]
mod tests {
    use keyrail_pki::{Authority, KeyType, Leaf, Usage};
    use secrecy::ExposeSecret;
    use serde_json::{Value, from_value, json};

    use super::{
        super::request::tests::{class, request},
        *,
    };

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(1_000_000 + second).unwrap()
    }

    fn secret(name: &str, key_type: KeyType, expiry: i64) -> ObjectData {
        let ca = Authority::generate("ca", KeyType::P256, at(0), at(9000)).unwrap();
        let key = PrivateKey::generate(key_type).unwrap();
        let leaf = ca.sign(&Leaf {
            public_key: &key.public_key(),
            common_name: "leaf",
            domain_components: &[],
            addresses: &[
                Address::Dns(name.to_owned()),
                Address::Ip([192, 0, 2, 1].into()),
            ],
            usage: Usage::Both,
            now: at(0),
            not_after: at(expiry),
        });
        let data = [
            ("tls.crt", leaf.unwrap().to_pem()),
            ("tls.key", key.to_pem().expose_secret().to_owned()),
        ];
        ObjectData {
            data: data.map(|(key, text)| (key.to_owned(), text.into())).into(),
            ..ObjectData::default()
        }
    }

    fn verdict(
        condition: &Value,
        of_signing: &Value,
        secret: Option<&ObjectData>,
        now: i64,
    ) -> String {
        let issuer = json!({"kind": "Issuer", "name": "ca"});
        let class =
            class(json!({"issuer": issuer, "keyGeneration": {"ecdsa": {"curve": "P-256"}}}))
                .unwrap();
        let names = [
            Address::Dns("web".to_owned()),
            Address::Ip([192, 0, 2, 1].into()),
        ];
        let request = request(&class, "pod", &names);
        let mut certificate = request.manifest();
        certificate["metadata"]["generation"] = 2.into();
        certificate["status"] = json!({"conditions": [condition], "notAfter": at(3600)});
        let signing =
            from_value(json!({"metadata": {}, "status": {"conditions": [of_signing]}})).unwrap();
        let certificate = from_value(certificate).unwrap();
        let request = adapt(request, Some(&certificate), Some(&signing));
        match judge(
            &request,
            Some(&certificate),
            Some(&signing),
            secret,
            at(now),
        ) {
            Ok(_) => "signed".to_owned(),
            Err(NotYet::Unasked(cause)) => format!("unasked: {cause}"),
            Err(NotYet::Signing(cause)) => format!("signing: {cause}"),
            Err(NotYet::Failing(cause)) => format!("failing: {cause}"),
        }
    }

    #[test]
    fn only_a_secret_that_answers_this_very_request_is_used() {
        let good = || secret("WEB", KeyType::P256, 3600);
        let mut torn = good();
        torn.data
            .insert("tls.key".to_owned(), good().data["tls.key"].clone());
        for (generation, secret, now, start, words) in [
            (2, Some(good()), 0, "signed", ""),
            (
                1,
                Some(good()),
                0,
                "signing",
                "Issuer ca to sign Certificate ns/pod-tls",
            ),
            (2, None, 0, "signing", "not there yet"),
            (
                2,
                Some(secret("web", KeyType::P256, 1800)),
                0,
                "signing",
                "not yet the one",
            ),
            (
                2,
                Some(secret("old", KeyType::P256, 3600)),
                0,
                "unasked",
                "lacks the name web",
            ),
            (
                2,
                Some(secret("web", KeyType::P384, 3600)),
                0,
                "unasked",
                "another type of key",
            ),
            (2, Some(torn), 0, "failing", "does not belong"),
            (2, Some(good()), 3600, "failing", "has expired"),
        ] {
            let ready =
                json!({"type": "Ready", "status": "True", "observedGeneration": generation});
            let verdict = verdict(
                &ready,
                &json!({"type": "Approved", "status": "True"}),
                secret.as_ref(),
                now,
            );
            assert!(
                verdict.starts_with(start) && verdict.contains(words),
                "{verdict}"
            );
        }
    }

    #[test]
    fn a_request_that_nobody_has_decided_on_waits_for_approval() {
        assert!(
            verdict(&json!({}), &json!({}), None, 0)
                .contains("waiting for approval of CertificateRequest")
        );
    }

    #[test]
    fn an_issuer_that_misses_a_common_name_is_asked_again() {
        for (message, start) in [
            (
                "Vault failed to sign certificate: the common_name field is required",
                "unasked",
            ),
            (
                "requests must have the 'commonName' field or at least one other subject field set",
                "unasked",
            ),
            ("the quota is used up", "failing"),
        ] {
            let failed =
                json!({"type": "Ready", "status": "False", "reason": "Failed", "message": message});
            assert!(
                verdict(&json!({}), &failed, None, 0).starts_with(start),
                "{message}"
            );
        }
    }

    #[test]
    fn cert_managers_own_words_are_passed_on() {
        let says = |kind, status, reason| json!({"type": kind, "status": status, "reason": reason, "message": "why", "observedGeneration": 2});
        for (of_certificate, of_signing, start) in [
            (says("Issuing", "False", "Failed"), json!({}), "failing"),
            (json!({}), says("Denied", "True", "policy"), "failing"),
            (json!({}), says("Ready", "False", "Failed"), "failing"),
            (json!({}), says("Ready", "False", "Pending"), "signing"),
        ] {
            let verdict = verdict(&of_certificate, &of_signing, None, 0);
            assert!(
                verdict.starts_with(start) && verdict.ends_with(": why"),
                "{verdict}"
            );
        }
    }
}
