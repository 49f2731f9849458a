//! A class's `autoTls.spiffe`, parsed.

use std::time::Duration;

use http::Uri;
use keyrail_api::secret_class::{self as api, DurationText, JwtAlgorithm};
use keyrail_issuance::policy::PolicySpec;
use keyrail_kube::Key;
use keyrail_pki::KeyType;
use keyrail_spiffe::{TrustDomain, schedule::Schedule};
use keyrail_volume::duration::{DAY, MINUTE, Spelled};

use crate::{
    backend::fields::{self, BadClass},
    watches::ObjectRef,
};

const LONGEST_LIFETIME: Duration = DAY.saturating_mul(3650);
const LONGEST_REFRESH: Duration = MINUTE.saturating_mul(5);

#[derive(Debug)]
pub struct Spiffe {
    pub domain: TrustDomain,
    pub x509_lifetime: Duration,
    pub schedule: Schedule,
    /// Of the next JWT key.
    pub key_type: KeyType,
    pub key_secret: Key,
    /// The `iss` of tokens.
    pub issuer: Option<String>,
    pub federation: Option<ObjectRef>,
    pub is_root_ca_all: bool,
}

impl Spiffe {
    pub fn parse(
        spec: &api::Spiffe,
        policy: Option<&PolicySpec>,
        key_secret: Key,
    ) -> Result<Self, BadClass> {
        const TOKENS: &str = "spiffe.jwtLifetime";
        let schedule = Schedule {
            key_lifetime: lifetime("spiffe.jwtKeyLifetime", &spec.jwt_key_lifetime)?,
            token_lifetime: lifetime(TOKENS, &spec.jwt_lifetime)?,
        };
        if schedule.token_lifetime > schedule.key_lifetime {
            let most = Spelled(schedule.key_lifetime);
            let fix = format!("allow at most {most}, which is spiffe.jwtKeyLifetime");
            return Err(BadClass::field(TOKENS, &spec.jwt_lifetime, fix));
        }
        let federation = spec.federated_bundles.as_ref();
        let federation = federation.map(|it| fields::key("spiffe.federatedBundles", it));
        Ok(Self {
            domain: domain(policy, "autoTls.spiffe")?,
            x509_lifetime: lifetime("spiffe.x509Lifetime", &spec.x509_lifetime)?,
            schedule,
            key_type: match spec.jwt_algorithm {
                JwtAlgorithm::Es256 => KeyType::P256,
                JwtAlgorithm::Rs256 => KeyType::Rsa2048,
            },
            key_secret,
            issuer: spec.jwt_issuer.as_deref().map(issuer).transpose()?,
            federation: federation.transpose()?.map(ObjectRef::ConfigMap),
            is_root_ca_all: spec.sds_root_ca == Some(api::SdsRootCa::All),
        })
    }

    /// How long others may keep what is published. They then see each new CA and key several
    /// times before it signs.
    pub fn refresh_hint(&self) -> Duration {
        (self.schedule.key_lifetime / 10)
            .min(self.x509_lifetime / 4)
            .min(LONGEST_REFRESH)
    }
}

/// `needed_by` is the field that cannot do without it.
pub fn domain(policy: Option<&PolicySpec>, needed_by: &str) -> Result<TrustDomain, BadClass> {
    const FIELD: &str = "policy.spiffeTrustDomain";
    let unset = || {
        BadClass::field(
            FIELD,
            "",
            format!("set it, such as to `example.org`, or remove {needed_by}"),
        )
    };
    let text = policy.and_then(|it| it.spiffe_trust_domain.as_deref());
    let name = fields::name(FIELD, text.ok_or_else(unset)?)?;
    name.as_str()
        .parse()
        .map_err(|fix| BadClass::field(FIELD, &name, fix))
}

fn lifetime(field: &'static str, text: &DurationText) -> Result<Duration, BadClass> {
    let (least, most) = (api::Spiffe::SHORTEST_LIFETIME, LONGEST_LIFETIME);
    let fix = || format!("allow from {} to {}", Spelled(least), Spelled(most));
    Some(fields::duration(field, text)?)
        .filter(|lifetime| (least..=most).contains(lifetime))
        .ok_or_else(|| BadClass::field(field, text, fix()))
}

/// Verifiers compare it letter for letter, so it stays as it was typed.
fn issuer(text: &str) -> Result<String, BadClass> {
    let text = text.trim();
    let is_web = |url: Uri| matches!(url.scheme_str(), Some("https" | "http"));
    if text.parse().is_ok_and(is_web) && !text.contains(['?', '#', '@']) {
        return Ok(text.to_owned());
    }
    let fix = "write a URL with no query, such as `https://oidc.example.org`";
    Err(BadClass::field("spiffe.jwtIssuer", text, fix))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn parse(spec: Value, domain: Option<&str>) -> Result<Spiffe, BadClass> {
        let policy = from_value(json!({"spiffeTrustDomain": domain})).unwrap();
        Spiffe::parse(
            &from_value(spec).unwrap(),
            Some(&policy),
            Key::new("ns", "keys"),
        )
    }

    #[test]
    fn the_defaults_are_spires() {
        let it = parse(json!({}), Some(" Example.org ")).unwrap();
        let times = [
            it.x509_lifetime,
            it.schedule.token_lifetime,
            it.schedule.key_lifetime,
            it.refresh_hint(),
        ];
        assert_eq!(
            times.map(|time| Spelled(time).to_string()),
            ["1h", "5m", "1d", "5m"]
        );
        assert_eq!(
            (it.domain.id().as_str(), it.key_type),
            ("spiffe://example.org", KeyType::P256)
        );
    }

    #[test]
    fn a_fault_names_its_field() {
        let map = json!({"namespace": "ns", "name": "a/b"});
        for (spec, domain, field) in [
            (json!({}), None, "policy.spiffeTrustDomain"),
            (
                json!({"x509Lifetime": "1s"}),
                Some("a"),
                "spiffe.x509Lifetime",
            ),
            (
                json!({"jwtKeyLifetime": "999999999d"}),
                Some("a"),
                "spiffe.jwtKeyLifetime",
            ),
            (
                json!({"jwtLifetime": "2d"}),
                Some("a"),
                "spiffe.jwtLifetime",
            ),
            (
                json!({"jwtIssuer": "oidc.example.org"}),
                Some("a"),
                "spiffe.jwtIssuer",
            ),
            (
                json!({"jwtIssuer": "https://a/?b"}),
                Some("a"),
                "spiffe.jwtIssuer",
            ),
            (
                json!({"federatedBundles": map}),
                Some("a"),
                "spiffe.federatedBundles",
            ),
        ] {
            let fault = parse(spec, domain).unwrap_err().to_string();
            assert!(fault.starts_with(field), "{fault}");
        }
    }
}
