//! Whom a token is for. A workload chooses this, so it is untrusted, in size too.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

const MOST: usize = 16;
const MOST_BYTES: usize = 2048;

/// The audiences of one token: at least one, each once, and in order.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct Audiences(Vec<String>);

/// Why a list cannot be a token's audiences.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadAudiences {
    /// It is empty.
    #[error("a token needs an audience: name whoever is to verify it")]
    None,
    /// One of them is no name.
    #[error("an audience is empty, or has a control character such as a line end: correct it")]
    Malformed,
    /// It is over a limit.
    #[error(
        "a token may have {MOST} audiences, of {MOST_BYTES} bytes together: ask for several tokens"
    )]
    TooMany,
}

impl Audiences {
    /// The names, sorted.
    pub fn as_slice(&self) -> &[String] {
        &self.0
    }
}

impl TryFrom<Vec<String>> for Audiences {
    type Error = BadAudiences;

    fn try_from(names: Vec<String>) -> Result<Self, BadAudiences> {
        let is_malformed = |name: &String| name.is_empty() || name.contains(char::is_control);
        if names.is_empty() {
            Err(BadAudiences::None)
        } else if names.len() > MOST || names.iter().map(String::len).sum::<usize>() > MOST_BYTES {
            Err(BadAudiences::TooMany)
        } else if names.iter().any(is_malformed) {
            Err(BadAudiences::Malformed)
        } else {
            Ok(Self(Vec::from_iter(BTreeSet::from_iter(names))))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn audiences_are_a_small_set() {
        let long = "a".repeat(MOST_BYTES);
        for (names, expected) in [
            (vec!["b", "a", "b"], Ok(vec!["a", "b"])),
            (vec![&long], Ok(vec![&long])),
            (vec![], Err(BadAudiences::None)),
            (vec!["a", ""], Err(BadAudiences::Malformed)),
            (vec!["a\n"], Err(BadAudiences::Malformed)),
            (vec!["a"; MOST + 1], Err(BadAudiences::TooMany)),
            (vec![&long, "b"], Err(BadAudiences::TooMany)),
        ] {
            let owned = |names: Vec<&str>| Vec::from_iter(names.into_iter().map(str::to_owned));
            let read = serde_json::to_string(&names).unwrap();
            assert_eq!(
                serde_json::from_str::<Audiences>(&read).is_ok(),
                expected.is_ok()
            );
            assert_eq!(
                Audiences::try_from(owned(names)).map(|it| it.0),
                expected.map(owned)
            );
        }
    }
}
