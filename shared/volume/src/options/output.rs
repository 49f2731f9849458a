//! The options that say which files a volume has, and what they look like.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{BadOption, Reader, trim};
use crate::{ObjectName, file_name::FileName, keys};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    TlsPem,
    TlsPkcs12,
    Kerberos,
}

impl Format {
    pub const ALL: [Self; 3] = [Self::TlsPem, Self::TlsPkcs12, Self::Kerberos];

    pub fn name(self) -> &'static str {
        match self {
            Self::TlsPem => "tls-pem",
            Self::TlsPkcs12 => "tls-pkcs12",
            Self::Kerberos => "kerberos",
        }
    }

    /// The usual names of its files: the public one first, and the one with the key last.
    pub fn file_names(self) -> &'static [&'static str] {
        match self {
            Self::TlsPem => &["ca.crt", "tls.crt", "tls.key"],
            Self::TlsPkcs12 => &["truststore.p12", "keystore.p12"],
            Self::Kerberos => &["krb5.conf", "keytab"],
        }
    }

    /// The options that rename those files, in the same order.
    fn name_options(self) -> &'static [&'static str] {
        match self {
            Self::TlsPem => &[keys::CA_NAME, keys::CERT_NAME, keys::KEY_NAME],
            Self::TlsPkcs12 => &[keys::TRUSTSTORE_NAME, keys::KEYSTORE_NAME],
            Self::Kerberos => &[],
        }
    }
}

/// The password of PKCS#12 stores. It is never printed.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Password(pub String);

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Password(..)")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PasswordSource {
    Typed(Password),
    /// In the Pod's namespace.
    Secret {
        name: ObjectName,
        key: String,
    },
}

/// Who may read the file with the key, where the default will not do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KeyAccess {
    pub mode: Option<u32>,
    pub user: Option<u32>,
    pub group: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Output {
    /// `None` for the backend's own.
    pub format: Option<Format>,
    /// False for `provision-parts: public`.
    pub private_parts: bool,
    pub password: PasswordSource,
    pub key_access: KeyAccess,
    /// By the option that gave them.
    renamed: Vec<(&'static str, FileName)>,
}

impl Output {
    /// Trust alone, as a TrustStore has it.
    pub fn public(format: Option<Format>, ca_name: FileName) -> Self {
        let (password, renamed) = (
            PasswordSource::Typed(Password::default()),
            vec![(keys::CA_NAME, ca_name)],
        );
        Self {
            format,
            private_parts: false,
            password,
            key_access: KeyAccess::default(),
            renamed,
        }
    }

    pub(super) fn read(reader: &mut Reader<'_>) -> Self {
        let name_options = Format::ALL.into_iter().flat_map(Format::name_options);
        let (user, group) = reader.read(keys::KEY_OWNER, owner).unzip();
        let typed = reader.raw.0.get(keys::PASSWORD).cloned().map(Password);
        let is_typed = typed.is_some();
        let from_secret = |text: &str| match is_typed {
            true => Err(format!("{} is set too: remove one of them", keys::PASSWORD)),
            false => password_secret(text),
        };
        let output = Self {
            format: reader.choose(
                keys::FORMAT,
                &Format::ALL.map(|format| (format.name(), format)),
            ),
            private_parts: reader
                .choose(keys::PARTS, &[("public-private", true), ("public", false)])
                .unwrap_or(true),
            password: reader
                .read(keys::PASSWORD_SECRET, from_secret)
                .unwrap_or(PasswordSource::Typed(typed.unwrap_or_default())),
            key_access: KeyAccess {
                mode: reader.read(keys::KEY_MODE, mode),
                user,
                group: group.flatten(),
            },
            renamed: name_options
                .filter_map(|key| Some((*key, reader.read(key, str::parse)?)))
                .collect(),
        };
        reader.faults.extend(output.collision());
        output
    }

    /// The files that the volume has in `format`, in the order of [`Format::file_names`].
    pub fn file_names(&self, format: Format) -> Vec<FileName> {
        let usual =
            format
                .file_names()
                .iter()
                .take(if self.private_parts { usize::MAX } else { 1 });
        let name = |(position, usual): (usize, &&'static str)| {
            let given = self
                .renamed
                .iter()
                .find(|(key, _)| Some(key) == format.name_options().get(position));
            given.map_or(FileName::known(usual), |(_, name)| name.clone())
        };
        usual.enumerate().map(name).collect()
    }

    fn collision(&self) -> Option<BadOption> {
        let format = self.format.unwrap_or(Format::TlsPem);
        let named: Vec<_> = format
            .name_options()
            .iter()
            .zip(self.file_names(format))
            .collect();
        let mut pairs = named
            .iter()
            .enumerate()
            .flat_map(|(position, one)| named[..position].iter().map(move |other| (one, other)));
        let ((key, name), (other_key, other)) =
            pairs.find(|((_, one), (_, other))| one.collides_with(other))?;
        Some(BadOption::value(
            key,
            name,
            format!(
                "it collides with {other_key}, which is \"{other}\": give each file a name of its own"
            ),
        ))
    }
}

fn mode(text: &str) -> Result<u32, &'static str> {
    let digits = trim(text).trim_start_matches("0o");
    let mode = u32::from_str_radix(digits, 8)
        .ok()
        .filter(|mode| (0o400..=0o777).contains(mode));
    mode.ok_or("write a mode in octal that lets the owner read, such as \"0600\" or \"0640\"")
}

fn owner(text: &str) -> Result<(u32, Option<u32>), &'static str> {
    let id = |text: &str| {
        trim(text)
            .parse::<i32>()
            .ok()
            .and_then(|id| u32::try_from(id).ok())
    };
    let ids = match text.split_once(':') {
        Some((user, group)) => id(user).zip(id(group).map(Some)),
        None => id(text).map(|user| (user, None)),
    };
    ids.ok_or("write a user id, or a user and a group id, such as \"999\" or \"999:999\"")
}

fn password_secret(text: &str) -> Result<PasswordSource, String> {
    let (name, key) = text
        .split_once('/')
        .map_or((text, "password"), |(name, key)| (name, trim(key)));
    let name = ObjectName::typed(name)
        .ok()
        .filter(|_| !key.is_empty() && !key.contains('/'));
    let fix = "write the name of a Secret in the Pod's namespace, or `<name>/<key>` for another key than `password`";
    name.map(|name| PasswordSource::Secret {
        name,
        key: key.to_owned(),
    })
    .ok_or(fix.to_owned())
}
