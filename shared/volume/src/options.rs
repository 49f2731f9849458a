//! A volume's options, from the text in a Pod's spec to typed values.

use std::{collections::BTreeMap, fmt};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Notice, ObjectName, duration,
    file_name::FileName,
    keys,
    lifetime::{Jitter, Wishes},
    scope::{self, Scope},
};

/// Strips what editors and YAML blocks leave around a value.
pub(crate) fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

/// Options as they were typed. One of them is a password, so `Debug` shows only the keys.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct RawOptions(BTreeMap<String, String>);

impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for RawOptions {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        let entries = entries.into_iter().map(|(key, value)| (key.into(), value.into()));
        Self(entries.filter(|(key, _)| keys::is_meant_for_us(key) && key != keys::CLAIM_NAME).collect())
    }
}

impl fmt::Debug for RawOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

impl RawOptions {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn into_map(self) -> BTreeMap<String, String> {
        self.0
    }

    /// A warning for each key that is not an option.
    pub fn misspellings(&self) -> impl Iterator<Item = Notice> {
        self.0.keys().filter_map(|key| keys::misspelling(key))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    TlsPem,
    TlsPkcs12,
    Kerberos,
}

/// How a volume's content is kept current, which decides how its files are laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Renewal {
    /// Plain, writable files.
    Restart,
    /// Files behind a `..data` link, so that they can be swapped as a set.
    InPlace,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PemNames {
    pub certificate: FileName,
    pub key: FileName,
    pub trust: FileName,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    pub class: ObjectName,
    pub scopes: Vec<Scope>,
    pub format: Option<Format>,
    /// False for `provision-parts: public`.
    pub private_parts: bool,
    pub pem_names: PemNames,
    pub lifetime: Wishes,
    pub domain_components: bool,
    pub renewal: Option<Renewal>,
}

/// One option that cannot be used, with its value and the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadOption {
    #[error("option {} is missing: set it to the name of a SecretClass, such as `tls`", keys::CLASS)]
    NoClass,
    #[error("option {key} is {value:?}: {fix}")]
    Value { key: &'static str, value: String, fix: String },
}

impl BadOption {
    pub fn value(key: &'static str, value: impl fmt::Display, fix: impl fmt::Display) -> Self {
        // The fix comes last, and must still fit in an Event.
        Self::Value { key, value: value.to_string().chars().take(200).collect(), fix: fix.to_string() }
    }
}

/// Every fault of a volume, so that one edit can mend them all.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", .0.iter().map(BadOption::to_string).collect::<Vec<_>>().join("; "))]
pub struct BadOptions(pub Vec<BadOption>);

impl From<BadOption> for Notice {
    fn from(fault: BadOption) -> Self {
        BadOptions(vec![fault]).into()
    }
}

impl From<BadOptions> for Notice {
    fn from(faults: BadOptions) -> Self {
        Self::new("InvalidOption", faults)
    }
}

impl Options {
    pub fn parse(raw: &RawOptions) -> Result<Self, BadOptions> {
        let mut reader = Reader { raw, faults: Vec::new() };
        if !raw.0.contains_key(keys::CLASS) {
            reader.faults.push(BadOption::NoClass);
        }
        let class = reader.read(keys::CLASS, ObjectName::typed);
        let scopes = reader.read(keys::SCOPE, scope::parse).unwrap_or_default();
        let format = reader.choose(
            keys::FORMAT,
            &[("tls-pem", Format::TlsPem), ("tls-pkcs12", Format::TlsPkcs12), ("kerberos", Format::Kerberos)],
        );
        let private_parts = reader.choose(keys::PARTS, &[("public-private", true), ("public", false)]).unwrap_or(true);
        let pem_names = PemNames {
            certificate: reader.read(keys::CERT_NAME, str::parse).unwrap_or(FileName::known("tls.crt")),
            key: reader.read(keys::KEY_NAME, str::parse).unwrap_or(FileName::known("tls.key")),
            trust: reader.read(keys::CA_NAME, str::parse).unwrap_or(FileName::known("ca.crt")),
        };
        if private_parts {
            reader.faults.extend(pem_names.collision());
        }
        let lifetime = Wishes {
            lifetime: reader.read(keys::LIFETIME, duration::parse),
            restart_buffer: reader.read(keys::RESTART_BUFFER, duration::parse),
            jitter: reader.read(keys::JITTER, str::parse::<Jitter>).unwrap_or_default(),
        };
        let domain_components =
            reader.choose(keys::DOMAIN_COMPONENTS, &[("true", true), ("false", false)]).unwrap_or(false);
        let renewal = reader.choose(keys::RENEWAL, &[("restart", Renewal::Restart), ("in-place", Renewal::InPlace)]);
        match class {
            Some(class) if reader.faults.is_empty() => {
                Ok(Self { class, scopes, format, private_parts, pem_names, lifetime, domain_components, renewal })
            }
            _ => Err(BadOptions(reader.faults)),
        }
    }

    /// The volumes that the `listener-volume` scopes name.
    pub fn listener_volumes(&self) -> impl Iterator<Item = &ObjectName> {
        self.scopes.iter().filter_map(|scope| match scope {
            Scope::ListenerVolume(volume) => Some(volume),
            _ => None,
        })
    }

    /// The files of a complete volume.
    pub fn file_names(&self) -> Vec<FileName> {
        let PemNames { certificate, key, trust } = self.pem_names.clone();
        if self.private_parts { vec![trust, certificate, key] } else { vec![trust] }
    }
}

impl PemNames {
    fn collision(&self) -> Option<BadOption> {
        let (certificate, key, trust) =
            ((keys::CERT_NAME, &self.certificate), (keys::KEY_NAME, &self.key), (keys::CA_NAME, &self.trust));
        let pairs = [(certificate, key), (certificate, trust), (key, trust)];
        let ((key, name), (other_key, other)) = pairs.into_iter().find(|((_, a), (_, b))| a.collides_with(b))?;
        let fix = format!("it collides with {other_key}, which is \"{other}\": give each file a name of its own");
        Some(BadOption::value(key, name, fix))
    }
}

/// Reads options one by one, and collects the faults.
struct Reader<'a> {
    raw: &'a RawOptions,
    faults: Vec<BadOption>,
}

impl Reader<'_> {
    fn read<T, E: fmt::Display>(&mut self, key: &'static str, parse: impl Fn(&str) -> Result<T, E>) -> Option<T> {
        let value = self.raw.0.get(key)?;
        parse(value).map_err(|fix| self.faults.push(BadOption::value(key, value, fix))).ok()
    }

    fn choose<T: Copy>(&mut self, key: &'static str, choices: &[(&str, T)]) -> Option<T> {
        self.read(key, |value| {
            let chosen = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(trim(value)));
            chosen.map(|(_, choice)| *choice).ok_or_else(|| {
                format!("write one of {}", choices.iter().map(|(word, _)| *word).collect::<Vec<_>>().join(", "))
            })
        })
    }
}

#[cfg(test)]
mod tests;
