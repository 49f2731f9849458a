use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DurationText, TrustRoot};

/// A PKI mount of Vault or OpenBao that keeps the root key, and signs intermediates for the class.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    DurationText::rule("intermediateLifetime", None, Vault::SHORTEST_INTERMEDIATE, "allow at least 1m"),
]))]
pub struct Vault {
    /// The server's URL, such as `https://vault.example:8200`. It must be HTTPS.
    #[schemars(length(max = 300), extend("x-kubernetes-validations" = [
        {"rule": "self.trim().lowerAscii().startsWith('https://')", "message": "write the address as https://HOST:PORT"},
    ]))]
    pub address: String,
    /// The CA that the server's certificate is checked against. No other is trusted.
    pub server_ca: TrustRoot,
    /// The Vault namespace, on servers that have them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// The path of the Kubernetes or JWT auth method.
    #[serde(default = "kubernetes")]
    pub auth_mount: String,
    /// The role that the issuer logs in as, with a token for the audience
    /// `vault.keyrail.dev/<server>`, with the server as in `address`.
    pub role: String,
    /// The path of the PKI secrets engine.
    #[serde(default = "pki")]
    pub pki_mount: String,
    /// The name or ID of the mount's issuer that signs.
    #[serde(default = "default_issuer")]
    pub issuer: String,
    /// How long each intermediate lasts. It is replaced after a third of that, and no certificate
    /// lasts longer than a quarter.
    #[serde(default = "one_week")]
    pub intermediate_lifetime: DurationText,
    /// If set, an intermediate is valid only for DNS names in these domains.
    #[serde(default)]
    pub permitted_dns_domains: Vec<String>,
    /// If set, an intermediate is valid only for IP addresses in these ranges, such as `10.0.0.0/8`.
    #[serde(default)]
    pub permitted_ip_ranges: Vec<String>,
    /// If set, an intermediate is valid only for URIs with these hosts, such as SPIFFE trust domains.
    #[serde(default)]
    pub permitted_uri_domains: Vec<String>,
    /// Whether to keep an intermediate's key in `ca.secret`, so that an issuer that starts while
    /// Vault is down can sign. Otherwise keys are only ever in the issuers' memory.
    #[serde(default)]
    pub store_key: bool,
}

impl Vault {
    /// The API server checks the rules of a list only if it has a limit.
    pub const MOST_IN_STATUS: usize = 16;
    /// The least `intermediateLifetime`.
    pub const SHORTEST_INTERMEDIATE: Duration = Duration::from_secs(60);

    /// Of the tokens for this server, and no other. The prefix keeps it from being the API server's.
    pub fn audience(&self) -> String {
        let address = self.address.trim().to_ascii_lowercase();
        let server = address.split('/').nth(2).unwrap_or_default();
        format!("vault.keyrail.dev/{server}")
    }
}

fn kubernetes() -> String {
    "kubernetes".to_owned()
}

fn pki() -> String {
    "pki".to_owned()
}

fn default_issuer() -> String {
    "default".to_owned()
}

fn one_week() -> DurationText {
    "7d".into()
}
