//! The options that say which files a volume has, and what they look like.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{BadOption, Reader, trim};
use crate::{FileRole, ObjectName, file_name::FileName, keys};

/// The format of the files that hold certificates, keys or a keytab.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[expect(
    missing_docs,
    reason = "variant docs would hide TrustStore's description of `format`"
)]
pub enum Format {
    TlsPem,
    TlsPkcs12,
    Kerberos,
}

impl Format {
    /// Every format.
    pub const ALL: [Self; 3] = [Self::TlsPem, Self::TlsPkcs12, Self::Kerberos];

    /// Its name in the option `format`.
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

    /// The role and the usual name of each of its files.
    pub fn files(self) -> impl Iterator<Item = (FileRole, &'static str)> {
        let roles: &[_] = match self {
            Self::TlsPem => &[FileRole::Public, FileRole::Certificate, FileRole::Key],
            Self::TlsPkcs12 | Self::Kerberos => &[FileRole::Public, FileRole::Key],
        };
        roles.iter().copied().zip(self.file_names().iter().copied())
    }

    /// The usual name of its file with this role, if it has one.
    pub fn file_name(self, role: FileRole) -> Option<&'static str> {
        self.files()
            .find(|(own, _)| *own == role)
            .map(|(_, name)| name)
    }

    /// The role that a file of this usual name has, in any format.
    pub fn role_of(name: &str) -> Option<FileRole> {
        Self::ALL
            .into_iter()
            .flat_map(Self::files)
            .find(|(_, usual)| *usual == name)
            .map(|(role, _)| role)
    }

    /// The options that rename its files, in the order of [`Self::files`].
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

/// Where the password of PKCS#12 stores comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PasswordSource {
    /// It is written in the volume's options. Empty if they give none.
    Typed(Password),
    /// It is in a Secret in the Pod's namespace.
    Secret {
        /// The Secret's name.
        name: ObjectName,
        /// The key that holds the password.
        key: String,
    },
}

/// The mode and owner of the file that holds the key. `None` keeps the volume's default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KeyAccess {
    /// Its permission bits.
    pub mode: Option<u32>,
    /// Its owner's user id.
    pub user: Option<u32>,
    /// Its group id.
    pub group: Option<u32>,
}

/// Which files a volume has, what they are called, and who may read its key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Output {
    /// `None` leaves the format to the backend.
    pub format: Option<Format>,
    /// False for `provision-parts: public`.
    pub private_parts: bool,
    /// The password of PKCS#12 stores.
    pub password: PasswordSource,
    /// The mode and owner of the file that holds the key.
    pub key_access: KeyAccess,
    /// The file names that options have set, each with its option's key.
    renamed: Vec<(&'static str, FileName)>,
    combined: Option<FileName>,
}

impl Output {
    /// Only the public file, as a TrustStore has it. In PEM, that is called `ca_name`.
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
            combined: None,
        }
    }

    pub(super) fn read(reader: &mut Reader<'_>) -> Self {
        let name_options = Format::ALL.into_iter().flat_map(Format::name_options);
        let (user, group) = reader.read(keys::KEY_OWNER, owner).unzip();
        let typed = reader
            .raw
            .0
            .get(keys::PASSWORD)
            .map(|text| Password::typed(text));
        let is_typed = typed.is_some();
        let from_secret = |text: &str| match is_typed {
            true => Err(format!("{} is set too: remove one of them", keys::PASSWORD)),
            false => password_secret(text),
        };
        let format = reader.choose(
            keys::FORMAT,
            &Format::ALL.map(|format| (format.name(), format)),
        );
        let output = Self {
            format,
            combined: reader.read(keys::COMBINED_NAME, |text| combined_name(text, format)),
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

    /// The role and name of each file that the volume has in `format`.
    pub fn files(&self, format: Format) -> Vec<(FileRole, FileName)> {
        let mut options = format.name_options().iter();
        let named = format.files().map(|(role, usual)| {
            let option = options.next();
            let renamed = self.renamed.iter().find(|(key, _)| Some(key) == option);
            (
                role,
                renamed.map_or(FileName::known(usual), |(_, name)| name.clone()),
            )
        });
        let combined = self.combined.clone().filter(|_| format == Format::TlsPem);
        named
            .chain(combined.map(|name| (FileRole::Combined, name)))
            .filter(|(role, _)| self.private_parts || *role == FileRole::Public)
            .collect()
    }

    /// The names of [`Self::files`], without their roles.
    pub fn file_names(&self, format: Format) -> Vec<FileName> {
        self.files(format)
            .into_iter()
            .map(|(_, name)| name)
            .collect()
    }

    /// The name of the volume's file with this role in `format`, if it has one.
    pub fn file_name(&self, format: Format, role: FileRole) -> Option<FileName> {
        self.files(format)
            .into_iter()
            .find(|(own, _)| *own == role)
            .map(|(_, name)| name)
    }

    /// The format that was asked for, or else PEM, which is what most backends give.
    pub fn expected_format(&self) -> Format {
        self.format.unwrap_or(Format::TlsPem)
    }

    fn collision(&self) -> Option<BadOption> {
        let format = self.expected_format();
        let named: Vec<_> = format
            .name_options()
            .iter()
            .chain(&[keys::COMBINED_NAME])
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

fn combined_name(text: &str, format: Option<Format>) -> Result<FileName, String> {
    if format.is_some_and(|format| format != Format::TlsPem) {
        return Err("it needs the format tls-pem: remove one of them".to_owned());
    }
    if ["true", "false"]
        .iter()
        .any(|it| trim(text).eq_ignore_ascii_case(it))
    {
        return Err("write a file's name, such as `tls.pem`".to_owned());
    }
    text.parse::<FileName>().map_err(|fix| fix.to_string())
}

fn mode(text: &str) -> Result<u32, &'static str> {
    /// Kubernetes prints modes in decimal, so people copy them so. None is a likely mode in octal.
    const USUAL: [u32; 7] = [0o400, 0o440, 0o600, 0o640, 0o644, 0o660, 0o664];
    let text = trim(text);
    let decimal = USUAL.into_iter().find(|mode| mode.to_string() == text);
    let mode = decimal
        .or(u32::from_str_radix(text.trim_start_matches("0o"), 8).ok())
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
