//! What a volume was given, for the audit record. None of it is secret.

use jiff::Timestamp;
use keyrail_kerberos::Keytab;
use keyrail_kube::Key;
use keyrail_pki::{Certificate, chain, roots::Roots};
use keyrail_spiffe::{Audiences, Jwk, SpiffeId, jwt::Claims};
use keyrail_volume::options::Output;
use serde::Serialize;

use crate::watches::ObjectData;

#[derive(Debug, Default)]
pub struct Material {
    /// The workload's own certificate.
    pub certificate: Option<Certificate>,
    /// Those of its keytab.
    pub principals: Vec<String>,
    /// The Secret that it is a copy of, and that Secret's resource version.
    pub source: Option<(Key, String)>,
    /// Its JWT-SVID.
    pub token: Option<Token>,
}

/// What a JWT-SVID says. Without the signature, nobody can use it.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Token {
    id: String,
    subject: SpiffeId,
    audiences: Audiences,
    expires_at: Timestamp,
    key_id: String,
}

impl Token {
    pub fn new(claims: Claims, key: &Jwk) -> Self {
        Self {
            id: claims.jti,
            subject: claims.sub,
            audiences: claims.aud,
            expires_at: claims.exp,
            key_id: key.id().to_owned(),
        }
    }
}

/// For what has no certificate, principal or source, such as a truststore's password.
pub static NO_MATERIAL: Material = Material {
    certificate: None,
    principals: Vec::new(),
    source: None,
    token: None,
};

impl Material {
    /// Of a chain whose leaf comes first.
    pub fn of_chain(chain: &[Certificate]) -> Self {
        Self {
            certificate: chain.first().cloned(),
            ..Self::default()
        }
    }

    pub fn of_keytab(keytab: &Keytab) -> Self {
        Self {
            principals: keytab.principals().into_iter().map(str::to_owned).collect(),
            ..Self::default()
        }
    }

    pub fn of_copy(key: &Key, secret: &ObjectData, output: &Output) -> Self {
        let private = |name: &str| secret.data.get(name).filter(|_| output.private_parts);
        let certificates = private("tls.crt").and_then(|pem| Roots::read(pem).ok());
        let keytab = private("keytab").and_then(|bytes| Keytab::parse(bytes).ok());
        let version = secret.metadata.resource_version.clone().unwrap_or_default();
        Self {
            certificate: certificates.and_then(|all| chain::leaf(&all.trusted).cloned()),
            source: Some((key.clone(), version)),
            ..Self::of_keytab(&keytab.unwrap_or_default())
        }
    }
}
