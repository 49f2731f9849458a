//! Trust domains and SPIFFE IDs, as the standard SPIFFE-ID defines them.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

const SCHEME: &str = "spiffe://";
const LONGEST_DOMAIN: usize = 255;
const LONGEST_ID: usize = 2048;

/// Why a text is no trust domain or SPIFFE ID. It prints as the rule that it breaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadId {
    /// It is not a [`TrustDomain`].
    #[error(
        "a trust domain has 1 to {LONGEST_DOMAIN} lower-case letters, digits, `.`, `-` and `_`"
    )]
    Domain,
    /// It is not a [`SpiffeId`].
    #[error(
        "a workload's SPIFFE ID is spiffe://<trust domain>/<path>, of at most {LONGEST_ID} bytes"
    )]
    Id,
}

/// The name of a trust domain, such as `example.org`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct TrustDomain(String);

impl TrustDomain {
    /// Its own SPIFFE ID, `spiffe://<name>`.
    pub fn id(&self) -> String {
        format!("{SCHEME}{self}")
    }
}

impl TryFrom<String> for TrustDomain {
    type Error = BadId;

    fn try_from(text: String) -> Result<Self, BadId> {
        let is_valid = (1..=LONGEST_DOMAIN).contains(&text.len())
            && text.chars().all(|c| is_plain(c) && !c.is_uppercase());
        is_valid.then_some(Self(text)).ok_or(BadId::Domain)
    }
}

impl FromStr for TrustDomain {
    type Err = BadId;

    fn from_str(text: &str) -> Result<Self, BadId> {
        text.to_owned().try_into()
    }
}

impl fmt::Display for TrustDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The SPIFFE ID of a workload. It has a path, unlike that of a trust domain.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct SpiffeId {
    domain: TrustDomain,
    /// Without its first `/`.
    path: String,
}

impl SpiffeId {
    /// The trust domain that vouches for it.
    pub fn domain(&self) -> &TrustDomain {
        &self.domain
    }
}

impl FromStr for SpiffeId {
    type Err = BadId;

    fn from_str(text: &str) -> Result<Self, BadId> {
        let is_segment = |it: &str| !matches!(it, "" | "." | "..") && it.chars().all(is_plain);
        let (domain, path) = text
            .strip_prefix(SCHEME)
            .and_then(|rest| rest.split_once('/'))
            .filter(|(_, path)| text.len() <= LONGEST_ID && path.split('/').all(is_segment))
            .ok_or(BadId::Id)?;
        Ok(Self {
            domain: domain.parse()?,
            path: path.to_owned(),
        })
    }
}

impl TryFrom<String> for SpiffeId {
    type Error = BadId;

    fn try_from(text: String) -> Result<Self, BadId> {
        text.parse()
    }
}

impl From<SpiffeId> for String {
    fn from(id: SpiffeId) -> Self {
        id.to_string()
    }
}

impl fmt::Display for SpiffeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{SCHEME}{}/{}", self.domain, self.path)
    }
}

fn is_plain(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_what_the_standard_allows_is_an_id() {
        let long = format!("spiffe://a/{}", "b".repeat(LONGEST_ID));
        for (text, domain) in [
            ("spiffe://a_b.org/ns/Shop/sa/web-1.x", Ok("a_b.org")),
            ("spiffe://example.org", Err(BadId::Id)),
            ("spiffe://example.org/", Err(BadId::Id)),
            ("spiffe://example.org/a//b", Err(BadId::Id)),
            ("spiffe://example.org/a/../b", Err(BadId::Id)),
            ("spiffe://example.org/a?b", Err(BadId::Id)),
            ("https://example.org/a", Err(BadId::Id)),
            (&long, Err(BadId::Id)),
            ("spiffe://Example.org/a", Err(BadId::Domain)),
            ("spiffe://me@example.org:1/a", Err(BadId::Domain)),
            ("spiffe:///a", Err(BadId::Domain)),
        ] {
            let read = text.parse::<SpiffeId>().map(|id| id.domain().to_string());
            assert_eq!(read, domain.map(str::to_owned), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_id_has_only_one_spelling(text in "spiffe://[aA./é]{0,8}") {
            prop_assert!(text.parse::<SpiffeId>().ok().is_none_or(|id| id.to_string() == text));
        }
    }
}
