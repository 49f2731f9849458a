//! Names of Kubernetes objects, checked so that they stay plain text in a URL, selector or subject.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// Why a text is not a name or UID. It prints as the rule that it breaks.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadName {
    /// It is not an [`ObjectName`].
    #[error(
        "a Kubernetes name has 1 to 253 lower-case letters, digits, `-` and `.`, and starts and ends with a letter or digit"
    )]
    Name,
    /// It is not a [`Uid`].
    #[error("a UID has 1 to 64 letters, digits and `-`")]
    Uid,
}

macro_rules! checked_text {
    ($(#[$doc:meta])* $name:ident, $is_valid:expr, $error:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl $name {
            /// The checked text.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $name {
            type Error = BadName;

            fn try_from(text: String) -> Result<Self, BadName> {
                if $is_valid(&text) { Ok(Self(text)) } else { Err($error) }
            }
        }

        impl FromStr for $name {
            type Err = BadName;

            fn from_str(text: &str) -> Result<Self, BadName> {
                text.to_owned().try_into()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

checked_text!(
    /// The name of an object or namespace.
    ObjectName, is_name, BadName::Name
);
checked_text!(
    /// An object's UID. It is also valid as one token of a NATS subject.
    Uid, is_uid, BadName::Uid
);

fn is_name(text: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    text.len() <= 253
        && text.starts_with(plain)
        && text.ends_with(plain)
        && text.chars().all(|c| plain(c) || c == '-' || c == '.')
}

fn is_uid(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
}

impl ObjectName {
    /// For a name in our own code, which needs no check.
    pub(crate) fn known(name: &'static str) -> Self {
        Self(name.into())
    }

    /// Reads a name that a person typed: trims it and lowers its case, and then checks it.
    pub fn typed(text: &str) -> Result<Self, BadName> {
        crate::options::trim(text).to_ascii_lowercase().try_into()
    }
}

/// One Pod. A successor of the same name has another UID, and is another Pod.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PodId {
    /// The Pod's namespace.
    pub namespace: ObjectName,
    /// Its name, which a later Pod may reuse.
    pub name: ObjectName,
    /// Its UID, which no other Pod has.
    pub uid: Uid,
}

impl fmt::Display for PodId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_that_means_something_in_a_path_selector_or_subject_is_refused() {
        for text in [
            "", "..", "a/b", "a?b", "a,b=c", "a b", "*", ">", "a\r\nPUB", "é",
        ] {
            assert_eq!(text.parse::<ObjectName>(), Err(BadName::Name), "{text:?}");
            assert_eq!(text.parse::<Uid>(), Err(BadName::Uid), "{text:?}");
        }
        assert_eq!("a.b".parse::<Uid>(), Err(BadName::Uid));
        assert!(serde_json::from_str::<ObjectName>(r#""../x""#).is_err());
    }

    #[test]
    fn a_typed_name_loses_its_spaces_and_capitals() {
        assert_eq!(ObjectName::typed(" TLS\r\n").unwrap().as_str(), "tls");
    }
}
