//! From the keys of a Secret or ConfigMap to a volume's files.

use std::collections::BTreeMap;

use keyrail_pki::{Certificate, PrivateKey, files::Tls};
use keyrail_volume::{
    File,
    file_name::FileName,
    options::{Format, Output, Password},
};

type Data = BTreeMap<String, Vec<u8>>;

/// Completes "Secret x …".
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
    Entry(&'static str, keyrail_pki::Error),
    #[error("has a key {0:?} that cannot be a file's name")]
    Name(String),
}

pub fn files(data: &Data, output: &Output, password: &Password) -> Result<Vec<File>, Unusable> {
    let Some(wanted) = output.format else {
        return as_they_are(data, output.private_parts);
    };
    let has = |format: &Format| data.contains_key(format.file_names()[0]);
    let stored = [wanted]
        .into_iter()
        .chain(Format::ALL)
        .find(has)
        .ok_or(Unusable::Lacks(wanted.file_names()[0]))?;
    let entry = |key: &'static str| data.get(key).ok_or(Unusable::Lacks(key));
    if stored == wanted {
        let copy = |(key, name): (&&'static str, FileName)| Ok(file(key, &name, entry(key)?));
        return wanted
            .file_names()
            .iter()
            .zip(output.file_names(wanted))
            .map(copy)
            .collect();
    }
    if (stored, wanted) != (Format::TlsPem, Format::TlsPkcs12) {
        return Err(Unusable::NoConversion(stored, wanted));
    }
    let certificates =
        |key| Certificate::all_from_pem(entry(key)?).map_err(|cause| Unusable::Entry(key, cause));
    let key = || {
        PrivateKey::from_pem(entry("tls.key")?).map_err(|cause| Unusable::Entry("tls.key", cause))
    };
    let (chain, key) = if output.private_parts {
        (certificates("tls.crt")?, Some(key()?))
    } else {
        (Vec::new(), None)
    };
    let tls = Tls {
        trust: &certificates("ca.crt")?,
        chain: &chain,
        key: key.as_ref(),
    };
    tls.files(output, password)
        .map_err(|cause| Unusable::Entry("tls.key", cause))
}

/// A key that we know nothing about may be private, so public parts are only those that we know.
pub fn as_they_are(data: &Data, private_parts: bool) -> Result<Vec<File>, Unusable> {
    let is_public = |key: &str| {
        Format::ALL
            .iter()
            .any(|format| format.file_names()[0] == key)
    };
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
        is_key: Format::ALL
            .iter()
            .any(|format| format.file_names().last() == Some(&key)),
        ..File::new(name, bytes)
    }
}
