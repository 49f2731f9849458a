//! What makes common clients refuse the leaves of a CA that others accept.

use x509_parser::{
    oid_registry::{
        OID_NIST_EC_P521, OID_PKCS1_MD5WITHRSAENC, OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA,
        OID_SIG_ED25519,
    },
    prelude::{ParsedExtension, X509Certificate, X509Extension},
    public_key::PublicKey,
};

use crate::{
    Certificate,
    certificate::{authority_identifier, key_identifier},
};

const ECDSA_SHA1: &str = "1.2.840.10045.4.1";
const WEAKEST_RSA: usize = 2048;

/// A flaw of a CA's certificate. Its message completes "the CA …".
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message describes it")]
pub enum Flaw {
    #[error("has no basicConstraints, which Go and strict OpenSSL (as in Python) need")]
    NoBasicConstraints,
    #[error("has basicConstraints that are not critical, which strict OpenSSL refuses")]
    BasicConstraintsNotCritical,
    #[error("has no subjectKeyIdentifier, which strict OpenSSL (as in Python) needs")]
    NoKeyIdentifier,
    #[error("is an intermediate with no authorityKeyIdentifier, which strict OpenSSL needs")]
    NoAuthorityIdentifier,
    #[error("has no keyUsage, which strict OpenSSL (as in Python) needs")]
    NoKeyUsage,
    #[error("has a keyUsage without keyCertSign, which OpenSSL and Go refuse")]
    CannotSign,
    #[error(
        "has an extendedKeyUsage without serverAuth or clientAuth, so OpenSSL and Go refuse that use"
    )]
    LimitedPurpose,
    #[error("is further below a parent than that one's pathlen allows")]
    TooDeep,
    #[error("has a critical extension that OpenSSL and Go do not know")]
    UnknownCriticalExtension,
    #[error("has an empty subject, which Java and strict OpenSSL refuse")]
    NoSubject,
    #[error("is signed with SHA-1 or MD5, which OpenSSL, Go and rustls refuse")]
    WeakSignature,
    #[error("has a parent with an RSA key of under 2048 bits, which OpenSSL and rustls refuse")]
    WeakKey,
    #[error("has an Ed25519 or P-521 key, which browsers and Python's `cryptography` may refuse")]
    RareKey,
    #[error("has a negative serial number, which Go and so Kubernetes refuse")]
    NegativeSerial,
}

/// The flaws of a CA and its parents, each once. `path` starts at the CA.
pub(crate) fn of<'a>(path: impl Iterator<Item = &'a Certificate>) -> Vec<Flaw> {
    let mut flaws = Vec::new();
    for (below, certificate) in (0..).zip(path) {
        let Ok(parsed) = certificate.parsed() else {
            continue;
        };
        let all = checks(&parsed, below, certificate.is_self_signed());
        let of_serial = (Flaw::NegativeSerial, certificate.has_negative_serial());
        for (flaw, is_present) in all.into_iter().chain([of_serial]) {
            if is_present && !flaws.contains(&flaw) {
                flaws.push(flaw);
            }
        }
    }
    flaws
}

/// `below` is the number of CAs between this one and the leaves.
fn checks(ca: &X509Certificate<'_>, below: u32, is_root: bool) -> [(Flaw, bool); 13] {
    let constraints = ca.basic_constraints().ok().flatten();
    let depth = constraints
        .as_ref()
        .and_then(|it| it.value.path_len_constraint);
    let usage = ca.key_usage().ok().flatten().map(|it| it.value);
    let purposes = ca.extended_key_usage().ok().flatten().map(|it| it.value);
    let signature = &ca.signature_algorithm.algorithm;
    let is_weak = [
        OID_PKCS1_MD5WITHRSAENC,
        OID_PKCS1_SHA1WITHRSA,
        OID_SHA1_WITH_RSA,
    ]
    .contains(signature)
        || signature.to_id_string() == ECDSA_SHA1;
    let key = ca.public_key();
    let curve = key
        .algorithm
        .parameters
        .as_ref()
        .and_then(|it| it.as_oid().ok());
    [
        (Flaw::NoBasicConstraints, constraints.is_none()),
        (
            Flaw::BasicConstraintsNotCritical,
            constraints.is_some_and(|it| !it.critical),
        ),
        (Flaw::NoKeyIdentifier, key_identifier(ca).is_none()),
        (
            Flaw::NoAuthorityIdentifier,
            !is_root && authority_identifier(ca).is_none(),
        ),
        (Flaw::NoKeyUsage, usage.is_none()),
        (
            Flaw::CannotSign,
            usage.is_some_and(|it| !it.key_cert_sign()),
        ),
        (
            Flaw::LimitedPurpose,
            purposes.is_some_and(|it| !(it.server_auth && it.client_auth)),
        ),
        (Flaw::TooDeep, depth.is_some_and(|most| below > most)),
        (
            Flaw::UnknownCriticalExtension,
            ca.iter_extensions().any(is_unknown_and_critical),
        ),
        (Flaw::NoSubject, ca.subject().iter().next().is_none()),
        // Nobody checks the signature of a root.
        (Flaw::WeakSignature, !is_root && is_weak),
        (
            Flaw::WeakKey,
            matches!(key.parsed(), Ok(PublicKey::RSA(rsa)) if rsa.key_size() < WEAKEST_RSA),
        ),
        (
            Flaw::RareKey,
            key.algorithm.algorithm == OID_SIG_ED25519 || curve == Some(OID_NIST_EC_P521),
        ),
    ]
}

fn is_unknown_and_critical(extension: &X509Extension<'_>) -> bool {
    extension.critical
        && matches!(
            extension.parsed_extension(),
            ParsedExtension::UnsupportedExtension { .. }
        )
}
