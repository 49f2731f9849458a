//! A volume's options, from the text in a Pod's spec to typed values.

mod output;
mod reader;
mod reload;
mod renewal;
mod warnings;

use std::{collections::BTreeMap, fmt, time::Duration};

pub use output::{Format, KeyAccess, Output, Password, PasswordSource};
use reader::Reader;
pub use reload::{Reload, Signal, StoreOptions};
pub use renewal::{Renewal, RenewalMode};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Notice, ObjectName, Reason, duration, keys,
    lifetime::{Jitter, LifetimeRequest},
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
        let entries = entries
            .into_iter()
            .map(|(key, value)| (key.into(), value.into()));
        Self(
            entries
                .filter(|(key, _)| keys::is_meant_for_us(key) && key != keys::CLAIM_NAME)
                .collect(),
        )
    }
}

impl fmt::Debug for RawOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

impl RawOptions {
    /// Whether no key is an option, or a near miss of one.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The keys and values, in the order of the keys. A value may be a password.
    pub fn iter(&self) -> impl Iterator<Item = (&String, &String)> {
        self.0.iter()
    }

    /// The keys and values as a plain map, whose `Debug` no longer hides the password.
    pub fn into_map(self) -> BTreeMap<String, String> {
        self.0
    }

    /// Whether the option of this very key is set.
    pub fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    /// A warning for each key that is not an option. Their number is capped.
    pub fn misspellings(&self) -> impl Iterator<Item = Notice> {
        self.0
            .keys()
            .filter_map(|key| keys::misspelling(key))
            .take(keys::KNOWN.len())
    }
}

/// What a certificate's subject says: `generic` is the same for every Pod, and `service-account` is
/// `CN=<namespace>:<ServiceAccount>`. A volume's option `keyrail.dev/subject` overrides its class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Subject {
    /// The same for every Pod.
    #[default]
    Generic,
    /// `CN=<namespace>:<ServiceAccount>`.
    ServiceAccount,
}

/// A volume's options, parsed and checked. [`keys`] has the key of each.
#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    /// The SecretClass that supplies the volume.
    pub class: ObjectName,
    /// Whose names it asks for, in the order written.
    pub scopes: Vec<Scope>,
    /// Names beyond those of the scopes, which the class's policy must allow.
    pub dns_names: Vec<String>,
    /// Whether to add the Pod's SPIFFE ID.
    pub spiffe: bool,
    /// What the certificate's subject says. `None` leaves it to the class.
    pub subject: Option<Subject>,
    /// Whether to add the short forms of Service names. `None` leaves it to the class.
    pub short_names: Option<bool>,
    /// The signal that tells containers of new files.
    pub reload: Option<Reload>,
    /// Which files it has, and their format.
    pub output: Output,
    /// The lifetime of an autoTls certificate.
    pub lifetime: LifetimeRequest,
    /// Whether to add the Pod's DNS name to the certificate's subject.
    pub domain_components: bool,
    /// `None` leaves it to [`Self::renewal_mode`].
    pub renewal: Option<RenewalMode>,
    /// The lifetime of a certificate from cert-manager. `None` leaves it to the class.
    pub cert_manager_lifetime: Option<Duration>,
    /// The service parts of a keytab's principals. Never empty: the default is `HTTP`.
    pub kerberos_services: Vec<String>,
}

/// One option that cannot be used, with its value and the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadOption {
    /// The option `class` is missing.
    #[error(
        "option {} is missing: set it to the name of a SecretClass, such as `tls`",
        keys::CLASS
    )]
    NoClass,
    /// A key is almost that of an option which protects the key or keeps it away.
    #[error("{key:?} is not a volume option, and to ignore it could expose a key: write {meant}")]
    NearMiss {
        /// The key as it was typed. Its value is left out, since it may be a password.
        key: String,
        /// The option that it is like.
        meant: &'static str,
    },
    /// An option has a value that cannot be used.
    #[error("option {key} is {value:?}: {fix}")]
    Value {
        /// The option's key.
        key: &'static str,
        /// Its value, or the part that is at fault.
        value: String,
        /// What is wrong, and what to write instead.
        fix: String,
    },
}

impl BadOption {
    /// A [`Self::Value`], with a long value cut short.
    pub fn value(key: &'static str, value: impl fmt::Display, fix: impl fmt::Display) -> Self {
        // The fix comes last, and must still fit in an Event.
        Self::Value {
            key,
            value: value.to_string().chars().take(200).collect(),
            fix: fix.to_string(),
        }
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
        Self::new(Reason::InvalidOption, faults)
    }
}

impl Options {
    /// Parses every option, and reports all faults together. Unknown keys are ignored.
    pub fn parse(raw: &RawOptions) -> Result<Self, BadOptions> {
        let mut reader = Reader {
            raw,
            faults: Vec::new(),
        };
        if !raw.0.contains_key(keys::CLASS) {
            reader.faults.push(BadOption::NoClass);
        }
        let class = reader.read(keys::CLASS, ObjectName::typed);
        let scopes = reader.read(keys::SCOPE, scope::parse).unwrap_or_default();
        let output = Output::read(&mut reader);
        let lifetime = LifetimeRequest {
            lifetime: reader.read(keys::LIFETIME, duration::parse),
            restart_buffer: reader.read(keys::RESTART_BUFFER, duration::parse),
            jitter: reader
                .read(keys::JITTER, str::parse::<Jitter>)
                .unwrap_or_default(),
        };
        let (domain_components, spiffe) = (
            reader.flag(keys::DOMAIN_COMPONENTS),
            reader.flag(keys::SPIFFE),
        );
        let subjects = [
            ("generic", Subject::Generic),
            ("service-account", Subject::ServiceAccount),
        ];
        let subject = reader.choose(keys::SUBJECT, &subjects);
        let short_names = reader.optional_flag(keys::SHORT_NAMES);
        let reload = Reload::read(&mut reader);
        let renewal = RenewalMode::read(&mut reader);
        let dns_names = reader.list(keys::DNS_NAMES, dns_name).unwrap_or_default();
        let cert_manager_lifetime = reader.read(keys::CERT_MANAGER_LIFETIME, duration::parse);
        let kerberos_services = reader
            .list(keys::KERBEROS_SERVICES, kerberos_service)
            .filter(|names| !names.is_empty());
        let kerberos_services = kerberos_services.unwrap_or_else(|| vec!["HTTP".to_owned()]);
        let Some(class) = class.filter(|_| reader.faults.is_empty()) else {
            return Err(BadOptions(reader.faults));
        };
        Ok(Self {
            class,
            scopes,
            dns_names,
            spiffe,
            subject,
            short_names,
            reload,
            output,
            lifetime,
            domain_components,
            renewal,
            cert_manager_lifetime,
            kerberos_services,
        })
    }

    /// The volumes that the `listener-volume` scopes name.
    pub fn listener_volumes(&self) -> impl Iterator<Item = &ObjectName> {
        self.scopes.iter().filter_map(|scope| match scope {
            Scope::ListenerVolume(volume) => Some(volume),
            _ => None,
        })
    }
}

fn dns_name(text: &str) -> Result<String, String> {
    let name = text.trim_end_matches('.').to_ascii_lowercase();
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    };
    let is_name = name.len() <= 253
        && name
            .strip_prefix("*.")
            .unwrap_or(&name)
            .split('.')
            .all(is_label);
    is_name
        .then_some(name)
        .ok_or_else(|| format!("{text:?} is not a DNS name: list ASCII names with commas between"))
}

fn kerberos_service(text: &str) -> Result<String, String> {
    let is_name = text.len() <= 64
        && !text.starts_with('-')
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    let fix = || {
        format!(
            "{text:?} is not a service name: use up to 64 letters, digits, `-`, `_` and `.`, such as `HTTP`"
        )
    };
    is_name.then(|| text.to_owned()).ok_or_else(fix)
}

#[cfg(test)]
mod tests;
