use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DurationText, FederatedDomain, Reference};

/// The settings of a class for the SPIFFE Workload API.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    DurationText::rule("x509Lifetime", None, Spiffe::SHORTEST_LIFETIME, "allow at least 10s"),
    DurationText::rule("jwtLifetime", None, Spiffe::SHORTEST_LIFETIME, "allow at least 10s"),
    DurationText::rule("jwtKeyLifetime", None, Spiffe::SHORTEST_LIFETIME, "allow at least 10s"),
]))]
pub struct Spiffe {
    /// How long an X.509-SVID lasts, within the class's limits for all certificates. It is renewed
    /// after half of that.
    #[serde(default = "one_hour")]
    pub x509_lifetime: DurationText,
    /// How long a JWT-SVID lasts. At most `jwtKeyLifetime`.
    #[serde(default = "five_minutes")]
    pub jwt_lifetime: DurationText,
    /// How long each JWT key signs. Its successor is published for the second half of that time.
    #[serde(default = "one_day")]
    pub jwt_key_lifetime: DurationText,
    /// How tokens are signed. A change takes effect with the next key.
    #[serde(default)]
    pub jwt_algorithm: JwtAlgorithm,
    /// The `iss` of tokens: the URL under which verifiers find OIDC discovery, such as
    /// `https://oidc.example.org`. If unset, tokens have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512))]
    pub jwt_issuer: Option<String>,
    /// A ConfigMap with the bundles of other trust domains. Each key is a trust domain, and its
    /// value is a SPIFFE bundle in JSON, or CA certificates in PEM.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub federated_bundles: Option<Reference>,
    /// Other trust domains whose bundles are fetched. Once one is, it takes the place of that domain's
    /// key in `federatedBundles`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub federated_domains: Vec<FederatedDomain>,
    /// What Envoy's secret `ROOTCA` holds: `own`, the default, or `all`, which adds the federated
    /// domains. Istio asks for no other name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sds_root_ca: Option<SdsRootCa>,
}

impl Spiffe {
    /// The least of each lifetime.
    pub const SHORTEST_LIFETIME: Duration = Duration::from_secs(10);
}

/// Which trust domains Envoy's secret `ROOTCA` holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "the field that has one describes them")]
pub enum SdsRootCa {
    Own,
    All,
}

/// `ES256` is ECDSA on P-256, and `RS256` is RSA with 2048 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
#[expect(missing_docs, reason = "the variants are RFC 7518's names")]
pub enum JwtAlgorithm {
    #[default]
    Es256,
    Rs256,
}

fn five_minutes() -> DurationText {
    "5m".into()
}

fn one_hour() -> DurationText {
    "1h".into()
}

fn one_day() -> DurationText {
    "1d".into()
}
