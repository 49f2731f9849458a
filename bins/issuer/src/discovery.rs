//! Publishes each SPIFFE class's public keys over HTTP: for OIDC verifiers, and for other trust
//! domains. It answers from memory, and needs no credentials.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Context as _;
use axum::{
    Json, Router,
    extract::State,
    http::{StatusCode, Uri, header},
    response::{IntoResponse, Response},
    routing::get,
};
use keyrail_runtime::clock;
use keyrail_volume::ObjectName;
use serde_json::{Value, json};

use crate::{backend::auto_tls::AutoTls, context::Context};

#[derive(clap::Args)]
pub struct DiscoveryFlags {
    /// Where to serve OIDC discovery, key sets and bundles, in plain HTTP [default: nowhere]
    #[arg(long, env = "KEYRAIL_DISCOVERY_ADDRESS")]
    discovery_address: Option<SocketAddr>,

    /// Where to serve the bundles of classes with `publishBundle`, in HTTPS [default: nowhere]
    #[arg(long, env = "KEYRAIL_BUNDLE_ADDRESS")]
    pub bundle_address: Option<SocketAddr>,
}

impl DiscoveryFlags {
    /// The component workload-api turns it on.
    pub fn is_on(&self) -> bool {
        self.discovery_address.is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Document {
    Configuration,
    Keys,
    Bundle,
}

const PATHS: [(&str, Document); 3] = [
    ("/.well-known/openid-configuration", Document::Configuration),
    ("/keys", Document::Keys),
    ("/bundle", Document::Bundle),
];

/// Any fault is told in these words alone, since the internet may be asking.
type Fault = (StatusCode, &'static str);
const NOT_FOUND: Fault = (StatusCode::NOT_FOUND, "no SecretClass publishes that\n");
const NO_ISSUER: Fault = (
    StatusCode::NOT_FOUND,
    "the SecretClass has no spiffe.jwtIssuer\n",
);
pub const NOT_READY: Fault = (
    StatusCode::SERVICE_UNAVAILABLE,
    "the SecretClass is not ready\n",
);

pub async fn start(context: Arc<Context>, flags: &DiscoveryFlags) -> anyhow::Result<()> {
    let Some(address) = flags.discovery_address else {
        return Ok(());
    };
    let listener = keyrail_runtime::listen(address)
        .await
        .with_context(|| format!("cannot listen on {address}: set --discovery-address"))?;
    let routes = Router::new().fallback(get(answer)).with_state(context);
    tokio::spawn(async move {
        if let Err(error) = axum::serve(listener, routes).await {
            tracing::error!(%error, "key sets are no longer published");
        }
    });
    Ok(())
}

async fn answer(State(context): State<Arc<Context>>, uri: Uri) -> Result<Response, Fault> {
    let (name, document) = route(uri.path()).ok_or(NOT_FOUND)?;
    if !context.classes.is_loaded() {
        return Err(NOT_READY);
    }
    let class = context
        .classes
        .get(name.as_ref().unwrap_or(&context.spiffe_class));
    let class = class.or(Err(NOT_FOUND))?;
    let class = class.ca().and_then(AutoTls::as_spiffe).ok_or(NOT_FOUND)?;
    let (settings, now) = (class.settings, clock::now());
    let body = match document {
        Document::Configuration => configuration(settings.issuer.as_deref().ok_or(NO_ISSUER)?),
        Document::Keys => class.jwt_bundle(now).or(Err(NOT_READY))?.to_oidc_key_set(),
        Document::Bundle => class.tls.published_bundle(now).or(Err(NOT_READY))?.0,
    };
    Ok(cached_for(settings.refresh_hint(), body))
}

pub fn cached_for(time: Duration, body: Value) -> Response {
    let caching = format!("public, max-age={}", time.as_secs());
    ([(header::CACHE_CONTROL, caching)], Json(body)).into_response()
}

/// The class, unless the path is for the default one, and the document.
fn route(path: &str) -> Option<(Option<ObjectName>, Document)> {
    let (start, document) = PATHS
        .into_iter()
        .find_map(|(end, document)| Some((path.strip_suffix(end)?, document)))?;
    let class = start.strip_prefix('/').map(str::parse).transpose().ok()?;
    Some((class, document))
}

/// What OpenID Connect Discovery demands of a provider. There is no login, so no endpoint for one.
fn configuration(issuer: &str) -> Value {
    json!({
        "issuer": issuer,
        "jwks_uri": format!("{}/keys", issuer.trim_end_matches('/')),
        "authorization_endpoint": "",
        "response_types_supported": ["id_token"],
        "subject_types_supported": ["public"],
        "id_token_signing_alg_values_supported": ["ES256", "RS256"],
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_names_a_document_and_perhaps_a_class() {
        for (path, expected) in [
            ("/keys", Some(("", Document::Keys))),
            ("/keys/keys", Some(("keys", Document::Keys))),
            ("/a.b/bundle", Some(("a.b", Document::Bundle))),
            (
                "/a/.well-known/openid-configuration",
                Some(("a", Document::Configuration)),
            ),
            ("/a/b/keys", None),
            ("/../keys", None),
            ("/metrics", None),
        ] {
            let expected = expected.map(|(class, document)| (class.parse().ok(), document));
            assert_eq!(route(path), expected, "{path}");
        }
    }

    #[test]
    fn the_issuer_stays_as_typed_and_the_key_set_is_under_it() {
        let document = configuration("https://oidc.example.org/a/");
        assert_eq!(document["issuer"], "https://oidc.example.org/a/");
        assert_eq!(document["jwks_uri"], "https://oidc.example.org/a/keys");
    }
}
