use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use zeroize::Zeroizing;

use crate::file_name::FileName;

/// What a file is for. Its name says nothing, since a volume may rename it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileRole {
    /// What anyone may read: a trust bundle, a truststore or `krb5.conf`.
    Public,
    /// The workload's own certificate and its chain, as PEM.
    Certificate,
    /// What must stay private: a key, a keystore or a keytab.
    Key,
    /// The certificate, its chain and its key in one PEM file.
    Combined,
}

/// One file of a volume. Its bytes are wiped when it is dropped, and are never printed.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct File {
    /// Its path inside the volume.
    pub name: FileName,
    /// Its content. In messages it is base64.
    #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
    pub bytes: Zeroizing<Vec<u8>>,
    /// Whether the options for a key's mode and owner apply.
    pub is_key: bool,
}

impl File {
    /// A file that gets the volume's default mode and owner.
    pub fn new(name: &FileName, bytes: impl Into<Vec<u8>>) -> Self {
        Self {
            name: name.clone(),
            bytes: Zeroizing::new(bytes.into()),
            is_key: false,
        }
    }

    /// A file that holds a key, so that the options `key-mode` and `key-owner` apply to it.
    pub fn key(name: &FileName, bytes: impl Into<Vec<u8>>) -> Self {
        Self {
            is_key: true,
            ..Self::new(name, bytes)
        }
    }
}

impl fmt::Debug for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "File({})", self.name)
    }
}

fn to_base64<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&Zeroizing::new(BASE64_STANDARD.encode(bytes)))
}

fn from_base64<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Zeroizing<Vec<u8>>, D::Error> {
    let text = Zeroizing::new(String::deserialize(deserializer)?);
    BASE64_STANDARD
        .decode(&text)
        .map(Zeroizing::new)
        .map_err(|_| D::Error::custom("a file is not base64"))
}
