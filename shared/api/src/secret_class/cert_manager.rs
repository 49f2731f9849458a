use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DurationText, KeyGeneration};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CertManager {
    /// The cert-manager issuer that signs.
    pub issuer: CertManagerIssuer,
    /// For volumes that ask for no lifetime.
    #[serde(default = "one_day")]
    pub default_certificate_lifetime: DurationText,
    /// The kind of key.
    #[serde(default)]
    pub key_generation: KeyGeneration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CertManagerIssuer {
    pub kind: IssuerKind,
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum IssuerKind {
    Issuer,
    ClusterIssuer,
}

fn one_day() -> DurationText {
    "1d".into()
}
