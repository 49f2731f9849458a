use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DurationText, KeyGeneration};

/// The settings of the backend that gets certificates from cert-manager.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CertManager {
    /// The cert-manager issuer that signs.
    pub issuer: CertManagerIssuer,
    /// The lifetime of certificates whose volumes ask for none. At least `1h`.
    #[serde(default = "one_day")]
    pub default_certificate_lifetime: DurationText,
    /// The kind of key.
    #[serde(default)]
    pub key_generation: KeyGeneration,
    /// How long an unused Certificate and its Secret are kept, in case a Pod of the same name
    /// returns. Defaults to `1h`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unused_certificate_retention: Option<DurationText>,
}

/// A reference to a cert-manager issuer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CertManagerIssuer {
    /// `Issuer` or `ClusterIssuer`, or with `group`, the kind of an external issuer.
    pub kind: String,
    /// The issuer's name. An `Issuer` must be in the Pod's namespace.
    pub name: String,
    /// The API group of an external issuer. Defaults to `cert-manager.io`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
}

fn one_day() -> DurationText {
    "1d".into()
}
