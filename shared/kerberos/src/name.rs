//! Realms and principals, checked so that they stay plain text in a command, a filter or
//! `krb5.conf`.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::trim;

/// The first components of the principals that a KDC uses for itself.
const KDC_SERVICES: [&str; 4] = ["krbtgt", "kadmin", "kiprop", "K"];
const LONGEST_PRINCIPAL: usize = 600;

/// Why a text is not a usable realm or principal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadName {
    /// It is not a [`Realm`].
    #[error("a realm has 1 to 253 ASCII letters, digits, `-`, `_` and `.`, such as `EXAMPLE.COM`")]
    Realm,
    /// It is not a [`Principal`].
    #[error(
        "write `name`, `name/instance` or either with `@REALM`, in ASCII letters, digits and `. _ - $ :`, with no `-` first"
    )]
    Principal,
    /// It is well formed, but belongs to the KDC or an administrator.
    #[error("principals of a KDC or of its administrators are never given to Pods")]
    Reserved,
}

/// The name of a Kerberos realm, such as `EXAMPLE.COM`. Its case is kept.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Realm(String);

impl FromStr for Realm {
    type Err = BadName;

    fn from_str(text: &str) -> Result<Self, BadName> {
        let text = trim(text);
        let fits = (1..=253).contains(&text.len())
            && text
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        fits.then(|| Self(text.to_owned())).ok_or(BadName::Realm)
    }
}

impl TryFrom<String> for Realm {
    type Error = BadName;

    fn try_from(text: String) -> Result<Self, BadName> {
        text.parse()
    }
}

impl fmt::Display for Realm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A Kerberos identity, such as `HTTP/web.example.com@EXAMPLE.COM`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Principal {
    name: String,
    realm: Realm,
}

impl Principal {
    /// Reads a principal that a person typed. Without a realm, it is in `default`.
    pub fn typed(text: &str, default: &Realm) -> Result<Self, BadName> {
        match trim(text).split_once('@') {
            Some((name, realm)) => Self::new(name, realm.parse()?),
            None => Self::new(trim(text), default.clone()),
        }
    }

    /// The principal `service/host@realm`, for a Pod.
    ///
    /// A Pod's author chooses the service, and through a Listener also the host, so the principals
    /// of the KDC and its administrators are refused.
    pub fn of_service(service: &str, host: &str, realm: &Realm) -> Result<Self, BadName> {
        let principal = Self::new(&format!("{service}/{host}"), realm.clone())?;
        // `*/admin` is how kadm5.acl usually names administrators.
        let is_reserved = KDC_SERVICES
            .iter()
            .any(|own| own.eq_ignore_ascii_case(service))
            || host.eq_ignore_ascii_case("admin");
        match principal.components().count() {
            2 if is_reserved => Err(BadName::Reserved),
            2 => Ok(principal),
            _ => Err(BadName::Principal),
        }
    }

    fn new(name: &str, realm: Realm) -> Result<Self, BadName> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-$:".contains(c);
        let fits = name.len() <= LONGEST_PRINCIPAL
            && !name.starts_with('-')
            && name
                .split('/')
                .all(|part| !part.is_empty() && part.chars().all(is_plain));
        fits.then(|| Self {
            name: name.to_owned(),
            realm,
        })
        .ok_or(BadName::Principal)
    }

    /// The part before the `@`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The part after the `@`.
    pub fn realm(&self) -> &str {
        &self.realm.0
    }

    /// The parts of its name between slashes, such as a service and a host.
    pub fn components(&self) -> impl Iterator<Item = &str> {
        self.name.split('/')
    }

    /// `spelling`, which is some form of this principal's name, cut to `longest` bytes.
    ///
    /// A name that is cut ends in a digest of the whole principal, so that it stays unique.
    pub fn shortened(&self, spelling: &str, longest: usize) -> String {
        if spelling.len() <= longest {
            return spelling.to_owned();
        }
        let digest =
            aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, self.to_string().as_bytes());
        let tail = format!("-{}", hex::encode(&digest.as_ref()[..8]));
        format!(
            "{}{tail}",
            &spelling[..spelling.floor_char_boundary(longest.saturating_sub(tail.len()))]
        )
    }
}

impl TryFrom<String> for Principal {
    type Error = BadName;

    fn try_from(text: String) -> Result<Self, BadName> {
        let (name, realm) = text.split_once('@').ok_or(BadName::Principal)?;
        Self::new(name, realm.parse()?)
    }
}

impl From<Principal> for String {
    fn from(principal: Principal) -> Self {
        principal.to_string()
    }
}

impl fmt::Display for Principal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.name, self.realm)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn realm() -> Realm {
        "R".parse().unwrap()
    }

    #[test]
    fn principals_are_read_as_people_type_them() {
        for (typed, read) in [
            ("my_user@REALM", Ok("my_user@REALM")),
            ("MACHINE$", Ok("MACHINE$@R")),
            (" keyrail/admin\n", Ok("keyrail/admin@R")),
            ("", Err(BadName::Principal)),
            ("-q", Err(BadName::Principal)),
            ("a//b", Err(BadName::Principal)),
            ("a b", Err(BadName::Principal)),
            ("a@", Err(BadName::Realm)),
            ("a@b@c", Err(BadName::Realm)),
        ] {
            assert_eq!(
                Principal::typed(typed, &realm()).map(String::from),
                read.map(str::to_owned),
                "{typed:?}"
            );
        }
    }

    #[test]
    fn a_pod_gets_only_plain_service_principals() {
        for (service, host, fault) in [
            ("HTTP", "2001:db8::1", None),
            ("HTTP", "*.example.com", Some(BadName::Principal)),
            ("HTTP", "a/b", Some(BadName::Principal)),
            ("HTTP", "a@OTHER", Some(BadName::Principal)),
            ("HTTP", "a)(cn=b", Some(BadName::Principal)),
            ("krbtgt", "R", Some(BadName::Reserved)),
            ("K", "M", Some(BadName::Reserved)),
            ("alice", "Admin", Some(BadName::Reserved)),
        ] {
            assert_eq!(
                Principal::of_service(service, host, &realm()).err(),
                fault,
                "{service}/{host}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_is_accepted_is_one_plain_word_that_reads_back(text in "[-a-c/@$:*(\\\\\", \n=é]{0,5}") {
            if let Ok(principal) = Principal::typed(&text, &realm()) {
                let word = principal.to_string();
                prop_assert!(!word.starts_with('-') && !word.contains(['*', '(', '\\', '"', ',', ' ', '\n', '=']));
                prop_assert_eq!(Principal::try_from(word), Ok(principal));
            }
        }

        #[test]
        fn shortened_names_fit_and_stay_apart(stem in "[a-z]{0,90}") {
            let [one, other] = ["1", "2"].map(|end| {
                let principal = Principal::of_service("HTTP", &format!("{stem}{end}"), &realm()).unwrap();
                principal.shortened(&principal.to_string(), 64)
            });
            prop_assert!(one != other && one.len() <= 64);
        }
    }
}
