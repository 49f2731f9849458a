//! The Secret with an endpoint's last good bundle. Later releases may only add keys.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use k8s_openapi::ByteString;
use keyrail_pki::Certificate;
use keyrail_spiffe::{Bundle, Parsed};
use keyrail_volume::duration::MINUTE;

use crate::{digest::digest, watches::ObjectData};

/// As it was fetched.
const BUNDLE: &str = "bundle";
/// A digest of the `serverCa` of that time.
const SERVER_CA: &str = "server-ca";
const FAILING_SINCE: &str = "failing-since";
const CAUSE: &str = "cause";

/// The standard's default, and the longest that we go by.
const USUAL_HINT: Duration = MINUTE.saturating_mul(5);
const SHORTEST_HINT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Fetched {
    pub text: Vec<u8>,
    /// `None` if no fetch has succeeded.
    pub parsed: Option<Parsed>,
    /// Of what is trusted, which a new hint or sequence number does not change.
    pub digest: String,
    pub server_ca: String,
    /// Set once fetches have failed for as long as the refresh hint.
    pub failure: Option<Failure>,
    /// The Secret's resource version.
    pub version: u64,
}

#[derive(Clone)]
pub struct Failure {
    pub since: Timestamp,
    pub cause: String,
}

impl Fetched {
    pub fn read(mut secret: ObjectData) -> Self {
        let version = secret.resource_version();
        let text = secret.data.remove(BUNDLE).unwrap_or_default();
        let mut word = |key| String::from_utf8(secret.data.remove(key)?).ok();
        let since = word(FAILING_SINCE).and_then(|it| it.parse().ok());
        let mut parsed = Bundle::parse(&text).ok();
        // Another order is no change of trust.
        if let Some(Parsed { bundle, .. }) = &mut parsed {
            bundle.x509_authorities.sort_by(|a, b| a.der().cmp(b.der()));
            bundle.jwt_authorities.sort_by(|a, b| a.id().cmp(b.id()));
        }
        Self {
            digest: digest(parsed.iter().flat_map(|it| serde_json::to_vec(&it.bundle))),
            parsed,
            text,
            server_ca: word(SERVER_CA).unwrap_or_default(),
            failure: since
                .zip(word(CAUSE))
                .map(|(since, cause)| Failure { since, cause }),
            version,
        }
    }

    /// The Secret's data.
    pub fn data(
        text: &[u8],
        server_ca: &str,
        failure: Option<&Failure>,
    ) -> BTreeMap<String, ByteString> {
        let mut data = vec![(BUNDLE, text.to_vec()), (SERVER_CA, server_ca.into())];
        if let Some(Failure { since, cause }) = failure {
            data.extend([
                (FAILING_SINCE, format!("{since:.0}").into()),
                (CAUSE, cause.clone().into()),
            ]);
        }
        let entries = data
            .into_iter()
            .map(|(key, value)| (key.to_owned(), ByteString(value)));
        entries.collect()
    }

    pub fn bundle(&self) -> Option<&Bundle> {
        self.parsed.as_ref().map(|it| &it.bundle)
    }

    pub fn cas(&self) -> &[Certificate] {
        self.bundle().map_or(&[], |it| &it.x509_authorities)
    }

    pub fn refresh_hint(parsed: Option<&Parsed>) -> Duration {
        let hint = parsed.and_then(|it| it.refresh_hint);
        hint.unwrap_or(USUAL_HINT).clamp(SHORTEST_HINT, USUAL_HINT)
    }
}
