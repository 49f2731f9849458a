use std::time::Duration;

use keyrail_volume::duration::MINUTE;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DurationText, SecretClassSpec, TrustRoot};

/// The settings of a class whose trust bundle other clusters follow.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    DurationText::rule("refreshHint", None, Duration::from_secs(2), "allow at least 2s"),
]))]
pub struct PublishBundle {
    /// Whether the issuers serve it over HTTPS, as `spiffe://<trust domain>/keyrail/bundle-endpoint`.
    /// It needs `policy.spiffeTrustDomain` and the component `bundle-endpoint`.
    pub enabled: bool,
    /// The names under which clients reach it. They go into its certificate, and tell apart several
    /// classes that publish.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub host_names: Vec<String>,
    /// How often clients are told to fetch it. A new CA is published for twice that time before it
    /// signs, however hurried the rotation. Defaults to `1m`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refresh_hint: Option<DurationText>,
}

impl PublishBundle {
    /// The default of `refreshHint`.
    pub const USUAL_HINT: Duration = MINUTE;
}

impl SecretClassSpec {
    /// Its `publishBundle`, if that is enabled.
    pub fn published(&self) -> Option<&PublishBundle> {
        self.publish_bundle.as_ref().filter(|it| it.enabled)
    }

    /// How long those who follow its bundle need to learn of a new CA or key.
    pub fn followers_notice(&self) -> Duration {
        self.published().map_or(Duration::ZERO, |it| {
            let hint = it.refresh_hint.as_ref().and_then(|it| it.parse().ok());
            hint.unwrap_or(PublishBundle::USUAL_HINT).saturating_mul(2)
        })
    }
}

/// Where another cluster or a SPIRE serves its trust bundle. The issuer fetches it as often as the
/// bundle asks, and keeps the last good one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BundleEndpoint {
    /// An `https://` URL that gives a SPIFFE bundle, or CA certificates in PEM.
    #[schemars(length(max = 1024))]
    pub url: String,
    /// The SPIFFE ID that the server must have: the profile `https_spiffe`. If unset, the server must
    /// have the URL's host name: the profile `https_web`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spiffe_id: Option<String>,
    /// The CAs of the server's certificate. `https_web` defaults to the public ones. `https_spiffe`
    /// needs these for the first fetch, and then goes by the last bundle, until these change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server_ca: Option<TrustRoot>,
    /// The name to ask the server for, in place of the URL's host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server_name: Option<String>,
}

impl BundleEndpoint {
    /// The condition of a class that says whether all that it fetches is current.
    pub const CONDITION: &str = "BundlesCurrent";
    /// The most that one class may name.
    pub const MOST: usize = 32;
}

/// Another trust domain whose bundle is fetched.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FederatedDomain {
    /// Its name, such as `partner.example`.
    pub trust_domain: String,
    /// Where its bundle is.
    pub bundle_endpoint: BundleEndpoint,
}
