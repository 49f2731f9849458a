//! From the keys of a Secret or ConfigMap to a volume's files.

use std::collections::BTreeMap;

use keyrail_kube::Key;
use keyrail_pki::{Certificate, PrivateKey, diagnosis, files::Tls, roots::Roots};
use keyrail_volume::{
    File, FileRole, Notice, Reason,
    file_name::FileName,
    options::{Format, Output, Password},
};

use super::order::NotServed;

type Data = BTreeMap<String, Vec<u8>>;

/// Why the data cannot be made into files. The message completes "Secret x …".
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unusable {
    #[error("has no keys")]
    Empty,
    #[error("has none of the public keys ca.crt, truststore.p12 and krb5.conf")]
    NothingPublic,
    #[error("has no key {0}")]
    Lacks(&'static str),
    #[error("is in format {}, which cannot be made into {}", .0.name(), .1.name())]
    NoConversion(Format, Format),
    #[error("has a key {0} that is unusable: {1}")]
    Entry(&'static str, String),
    #[error("has a key {0:?} that cannot be a file's name")]
    Name(String),
}

impl Unusable {
    pub fn in_secret(self, secret: &Key) -> NotServed {
        NotServed::Waiting(Notice::new(
            Reason::WaitingForSecret,
            format_args!("Secret {secret} {self}"),
        ))
    }
}

/// A volume's or TrustStore's files, and what their owner should be told of them.
pub struct Files {
    pub files: Vec<File>,
    pub warnings: Vec<Notice>,
}

impl From<Vec<File>> for Files {
    fn from(files: Vec<File>) -> Self {
        Self {
            files,
            warnings: Vec::new(),
        }
    }
}

pub fn files(data: &Data, output: &Output, password: &Password) -> Result<Files, Unusable> {
    let mut files = match output.format {
        None => as_they_are(data, output.private_parts)?.into(),
        Some(wanted) => match (format_of(data, wanted), wanted) {
            (stored, _) if stored == wanted => Files::from(copied(data, output, wanted)?),
            (Format::TlsPem, Format::TlsPkcs12) => as_pkcs12(data, output, password)?,
            (stored, _) => return Err(Unusable::NoConversion(stored, wanted)),
        },
    };
    if let Some(name) = output.file_name(output.expected_format(), FileRole::Combined) {
        let (chain, key) = chain_and_key(data, &mut files.warnings)?;
        let tls = Tls {
            trust: &[],
            chain: &chain,
            key: Some(&key),
        };
        files.files.retain(|file| file.name != name);
        files.files.push(tls.combined(&name).map_err(mismatch)?);
    }
    Ok(files)
}

/// A Secret's format shows by its public file, or else by its key.
fn format_of(data: &Data, wanted: Format) -> Format {
    let having = |role| {
        let has = |format: &Format| {
            format
                .file_name(role)
                .is_some_and(|key| data.contains_key(key))
        };
        [wanted].into_iter().chain(Format::ALL).find(has)
    };
    having(FileRole::Public)
        .or(having(FileRole::Key))
        .unwrap_or(wanted)
}

fn copied(data: &Data, output: &Output, format: Format) -> Result<Vec<File>, Unusable> {
    let names = format
        .files()
        .filter_map(|(role, key)| Some((key, output.file_name(format, role)?)));
    names
        .map(|(key, name)| Ok(file(key, &name, entry(data, key)?)))
        .collect()
}

fn as_pkcs12(data: &Data, output: &Output, password: &Password) -> Result<Files, Unusable> {
    let mut warnings = Vec::new();
    let trust = certificates(data, "ca.crt", &mut warnings)?;
    let private = output
        .private_parts
        .then(|| chain_and_key(data, &mut warnings));
    let (chain, key) = private.transpose()?.unzip();
    let tls = Tls {
        trust: &trust,
        chain: &chain.unwrap_or_default(),
        key: key.as_ref(),
    };
    Ok(Files {
        files: tls.files(output, password).map_err(mismatch)?,
        warnings,
    })
}

/// Completes "key x …", if it has anything that is left out.
pub fn left_out(parts: &[impl ToString]) -> Option<String> {
    // A subject can be of any length.
    let first: String = parts.first()?.to_string().chars().take(300).collect();
    Some(match parts.len() - 1 {
        0 => format!("has something that is left out: {first}"),
        more => format!("has something that is left out: {first}, and {more} more"),
    })
}

fn chain_and_key(
    data: &Data,
    warnings: &mut Vec<Notice>,
) -> Result<(Vec<Certificate>, PrivateKey), Unusable> {
    Ok((
        certificates(data, "tls.crt", warnings)?,
        read(data, "tls.key", PrivateKey::from_pem)?,
    ))
}

fn certificates(
    data: &Data,
    key: &'static str,
    warnings: &mut Vec<Notice>,
) -> Result<Vec<Certificate>, Unusable> {
    let found = read(data, key, Roots::read)?;
    let warning = |what| Notice::new(Reason::TrustRootSkipped, format_args!("key {key} {what}"));
    warnings.extend(left_out(&found.left_out).map(warning));
    Ok(found.trusted)
}

fn entry<'a>(data: &'a Data, key: &'static str) -> Result<&'a [u8], Unusable> {
    data.get(key).map(Vec::as_slice).ok_or(Unusable::Lacks(key))
}

fn read<T>(
    data: &Data,
    key: &'static str,
    parse: fn(&[u8]) -> Result<T, keyrail_pki::Error>,
) -> Result<T, Unusable> {
    let bytes = entry(data, key)?;
    parse(bytes).map_err(|error| Unusable::Entry(key, diagnosis::explain(bytes, &error)))
}

fn mismatch(error: keyrail_pki::Error) -> Unusable {
    Unusable::Entry("tls.key", error.to_string())
}

/// A key that we know nothing about may be private, so public parts are only those that we know.
pub fn as_they_are(data: &Data, private_parts: bool) -> Result<Vec<File>, Unusable> {
    let is_public = |key: &str| Format::role_of(key) == Some(FileRole::Public);
    let copy = |(key, bytes): (&String, &Vec<u8>)| {
        Ok(file(
            key,
            &key.parse().map_err(|_| Unusable::Name(key.clone()))?,
            bytes,
        ))
    };
    match data
        .iter()
        .filter(|(key, _)| private_parts || is_public(key))
        .map(copy)
        .collect::<Result<Vec<_>, _>>()?
    {
        none if none.is_empty() => Err(if private_parts {
            Unusable::Empty
        } else {
            Unusable::NothingPublic
        }),
        files => Ok(files),
    }
}

fn file(key: &str, name: &FileName, bytes: &[u8]) -> File {
    File {
        is_key: Format::role_of(key) == Some(FileRole::Key),
        ..File::new(name, bytes)
    }
}
