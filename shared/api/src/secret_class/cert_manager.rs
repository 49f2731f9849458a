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
    /// How long a Certificate and its Secret are kept for a Pod of the same name to return. Unset, `1h`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unused_certificate_retention: Option<DurationText>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CertManagerIssuer {
    /// `Issuer` or `ClusterIssuer`, or with `group`, the kind of an outside issuer.
    pub kind: String,
    pub name: String,
    /// The API group of an outside issuer. Unset, `cert-manager.io`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
}

fn one_day() -> DurationText {
    "1d".into()
}
