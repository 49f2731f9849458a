use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{BundleEndpoint, DurationText, Reference, Spiffe, Vault};

/// The settings of the backend that signs certificates with a CA from a Secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    DurationText::rule("maxCertificateLifetime", None, Duration::from_secs(1), "allow at least 1s"),
]))]
pub struct AutoTls {
    /// The CA that signs.
    pub ca: Ca,
    /// More certificates for the trust bundle.
    #[serde(default)]
    pub additional_trust_roots: Vec<AdditionalRoots>,
    /// No certificate lasts longer, whatever its volume asks for.
    #[serde(default = "fifteen_days")]
    pub max_certificate_lifetime: DurationText,
    /// A volume that asks for a shorter lifetime gets this one, which limits how often it is
    /// renewed. Defaults to `1s`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_certificate_lifetime: Option<DurationText>,
    /// Lets the class serve the SPIFFE Workload API. It needs `policy.spiffeTrustDomain`. `{}` takes
    /// the default of each setting.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spiffe: Option<Box<Spiffe>>,
}

/// Where a class's CA is kept, and how it is generated.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [DurationText::rule(
    "caCertificateLifetime",
    Some("caCertificateRetirementDuration"),
    Duration::from_secs(4),
    "the retirement must be shorter than caCertificateLifetime, by at least 4s",
)]))]
pub struct Ca {
    /// The Secret that holds the CA's certificates and keys. With `vault`, Keyrail creates it, and
    /// keeps there which roots are trusted.
    pub secret: Reference,
    /// Whether Keyrail creates the CA and its successors.
    #[serde(default)]
    pub auto_generate: bool,
    /// The `CN` of a generated CA. A new one takes effect with the next CA. Defaults to
    /// `secret-operator self-signed`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 64))]
    pub common_name: Option<String>,
    /// How long a generated CA lasts.
    #[serde(default = "one_year")]
    pub ca_certificate_lifetime: DurationText,
    /// How long before its expiry a CA leaves the trust bundle.
    #[serde(default = "one_hour")]
    pub ca_certificate_retirement_duration: DurationText,
    /// The kind of key, for generated CAs and for volumes.
    #[serde(default)]
    pub key_generation: KeyGeneration,
    /// Keeps the root key in Vault or OpenBao. Adding or removing this moves the class, as in a
    /// rotation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vault: Option<Box<Vault>>,
}

impl AutoTls {
    /// A generated CA in `secret`, and the default of everything else.
    pub fn generated_in(secret: Reference) -> Self {
        let ca = Ca {
            secret,
            auto_generate: true,
            common_name: None,
            ca_certificate_lifetime: one_year(),
            ca_certificate_retirement_duration: one_hour(),
            key_generation: KeyGeneration::default(),
            vault: None,
        };
        Self {
            ca,
            additional_trust_roots: Vec::new(),
            max_certificate_lifetime: fifteen_days(),
            min_certificate_lifetime: None,
            spiffe: None,
        }
    }
}

/// A source of more certificates for the trust bundle.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum AdditionalRoots {
    /// A ConfigMap with keys that end in `.crt` (PEM) or `.der`.
    ConfigMap(Reference),
    /// A Secret with keys that end in `.crt` (PEM) or `.der`.
    Secret(Reference),
    /// The CAs of another cluster, followed through its rotations. They are never published again.
    BundleEndpoint(Box<BundleEndpoint>),
}

/// An object with CA certificates.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum TrustRoot {
    /// A ConfigMap with keys that end in `.crt` (PEM) or `.der`.
    ConfigMap(Reference),
    /// A Secret with keys that end in `.crt` (PEM) or `.der`.
    Secret(Reference),
}

/// The kind of key to generate.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum KeyGeneration {
    /// An RSA key.
    Rsa {
        /// The key's length in bits.
        #[schemars(schema_with = "RsaLength::schema")]
        length: RsaLength,
    },
    /// An ECDSA key, which is much faster to generate than RSA.
    Ecdsa {
        /// The NIST curve of the key.
        curve: Curve,
    },
}

/// A curve for ECDSA keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[expect(missing_docs, reason = "the variants are NIST's names")]
pub enum Curve {
    #[serde(rename = "P-256")]
    P256,
    #[serde(rename = "P-384")]
    P384,
}

impl Default for KeyGeneration {
    fn default() -> Self {
        Self::Rsa {
            length: RsaLength::Bits2048,
        }
    }
}

/// The length of an RSA key. In a manifest it is a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "u16", into = "u16")]
#[expect(missing_docs, reason = "each variant is its number of bits")]
pub enum RsaLength {
    Bits2048 = 2048,
    Bits3072 = 3072,
    Bits4096 = 4096,
}

impl RsaLength {
    const ALL: [Self; 3] = [Self::Bits2048, Self::Bits3072, Self::Bits4096];

    fn schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"type": "integer", "enum": Self::ALL})
    }
}

impl From<RsaLength> for u16 {
    fn from(length: RsaLength) -> Self {
        length as Self
    }
}

impl TryFrom<u16> for RsaLength {
    type Error = &'static str;

    fn try_from(bits: u16) -> Result<Self, Self::Error> {
        Self::ALL
            .into_iter()
            .find(|length| u16::from(*length) == bits)
            .ok_or("the length must be 2048, 3072 or 4096")
    }
}

fn one_hour() -> DurationText {
    "1h".into()
}

fn fifteen_days() -> DurationText {
    "15d".into()
}

fn one_year() -> DurationText {
    "365d".into()
}
