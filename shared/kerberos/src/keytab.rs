//! MIT's keytab file format, version 2: a header, then entries that each start with their length.

use std::{collections::BTreeSet, fmt};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use zeroize::Zeroizing;

use crate::{NoKey, Password, Principal};

const HEADER: [u8; 2] = [5, 2];
const NT_PRINCIPAL: u32 = 1;
const AES256_CTS_HMAC_SHA1_96: u16 = 18;

/// The keys of one or more principals. They are wiped when it is dropped, and are never printed.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Keytab(Vec<Entry>);

#[derive(Clone, PartialEq, Eq)]
struct Entry {
    principal: String,
    /// The low byte of the key version number.
    version: u8,
    bytes: Zeroizing<Vec<u8>>,
}

/// Bytes that are not a keytab, or only part of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "it is not a keytab in MIT's format: store the file itself, as `kubectl create secret --from-file` does"
)]
pub struct BadKeytab;

impl Keytab {
    /// Reads a keytab file, skipping the holes that removed entries leave.
    pub fn parse(bytes: &[u8]) -> Result<Self, BadKeytab> {
        let (mut rest, mut entries) = (bytes.strip_prefix(&HEADER).ok_or(BadKeytab)?, Vec::new());
        while let Some((length, after)) = rest.split_first_chunk() {
            let length = i32::from_be_bytes(*length);
            let (entry, after) = after
                .split_at_checked(length.unsigned_abs() as usize)
                .ok_or(BadKeytab)?;
            match length {
                0 => break,
                // A hole, where an entry was removed.
                ..0 => {}
                _ => entries.push(Entry::parse(entry).ok_or(BadKeytab)?),
            }
            rest = after;
        }
        Ok(Self(entries))
    }

    /// The principals that it has keys of.
    pub fn principals(&self) -> BTreeSet<&str> {
        self.0
            .iter()
            .map(|entry| entry.principal.as_str())
            .collect()
    }

    /// A keytab with the AES-256 key that Active Directory derives from `password`. `version` is
    /// the key version number (kvno).
    pub fn from_password(
        principal: &Principal,
        password: &Password,
        version: u32,
    ) -> Result<Self, NoKey> {
        // Every part is far shorter than 65536 bytes.
        let counted = |part: &[u8]| [&(part.len() as u16).to_be_bytes(), part].concat();
        let mut bytes = Zeroizing::new(
            (principal.components().count() as u16)
                .to_be_bytes()
                .to_vec(),
        );
        for part in [principal.realm()]
            .into_iter()
            .chain(principal.components())
        {
            bytes.extend(counted(part.as_bytes()));
        }
        let (written_at, [.., short_version]) = (0_u32, version.to_be_bytes());
        bytes.extend([NT_PRINCIPAL, written_at].map(u32::to_be_bytes).concat());
        bytes.push(short_version);
        bytes.extend(AES256_CTS_HMAC_SHA1_96.to_be_bytes());
        bytes.extend(Zeroizing::new(counted(&*password.key(principal)?)).iter());
        bytes.extend(version.to_be_bytes());
        Ok(Self(vec![Entry {
            principal: principal.to_string(),
            version: short_version,
            bytes,
        }]))
    }

    /// The entries of `principal`, if there are any.
    pub fn of(&self, principal: &Principal) -> Option<Self> {
        let wanted = principal.to_string();
        let entries: Vec<_> = self
            .0
            .iter()
            .filter(|entry| entry.principal == wanted)
            .cloned()
            .collect();
        (!entries.is_empty()).then_some(Self(entries))
    }

    /// Whether `principal` has had new keys since it was created.
    pub fn is_rekeyed(&self, principal: &Principal) -> bool {
        let wanted = principal.to_string();
        self.0
            .iter()
            .any(|it| it.principal == wanted && it.version != 1)
    }

    /// The content of a keytab file.
    pub fn to_bytes(&self) -> Zeroizing<Vec<u8>> {
        let size = HEADER.len()
            + self
                .0
                .iter()
                .map(|entry| 4 + entry.bytes.len())
                .sum::<usize>();
        let mut bytes = Zeroizing::new(Vec::with_capacity(size));
        bytes.extend(HEADER);
        for entry in &self.0 {
            bytes.extend((entry.bytes.len() as u32).to_be_bytes());
            bytes.extend(entry.bytes.iter());
        }
        bytes
    }
}

impl Entry {
    fn parse(entry: &[u8]) -> Option<Self> {
        let (count, mut rest) = entry.split_first_chunk()?;
        let mut next = || {
            let (length, after) = rest.split_first_chunk()?;
            let (text, after) = after.split_at_checked(u16::from_be_bytes(*length).into())?;
            rest = after;
            Some(String::from_utf8_lossy(text))
        };
        let realm = next()?;
        let components = (0..u16::from_be_bytes(*count))
            .map(|_| next())
            .collect::<Option<Vec<_>>>()?;
        Some(Self {
            principal: format!("{}@{realm}", components.join("/")),
            // It follows the name's type and a time, of four bytes each.
            version: *rest.get(8)?,
            bytes: entry.to_vec().into(),
        })
    }
}

impl FromIterator<Self> for Keytab {
    fn from_iter<I: IntoIterator<Item = Self>>(keytabs: I) -> Self {
        Self(keytabs.into_iter().flat_map(|keytab| keytab.0).collect())
    }
}

impl fmt::Debug for Keytab {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.0.iter().map(|entry| &entry.principal))
            .finish()
    }
}

impl Serialize for Keytab {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&Zeroizing::new(BASE64_STANDARD.encode(self.to_bytes())))
    }
}

impl<'de> Deserialize<'de> for Keytab {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = Zeroizing::new(String::deserialize(deserializer)?);
        let bytes = BASE64_STANDARD
            .decode(&text)
            .map(Zeroizing::new)
            .map_err(|_| BadKeytab);
        bytes
            .and_then(|bytes| Self::parse(&bytes))
            .map_err(D::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn keytab(name: &str) -> (Principal, Keytab) {
        let principal = Principal::try_from(name.to_owned()).unwrap();
        let keytab =
            Keytab::from_password(&principal, &Password::from("password".to_owned()), 300).unwrap();
        (principal, keytab)
    }

    #[test]
    fn merged_keytabs_read_back_past_a_hole_and_split_by_principal() {
        let [(a, of_a), (b, of_b)] = ["HTTP/a@R", "b@R"].map(keytab);
        let mut bytes = Keytab::from_iter([of_a.clone(), of_b.clone()])
            .to_bytes()
            .to_vec();
        bytes.splice(2..2, [255, 255, 255, 254, 0, 0]);
        let read = Keytab::parse(&bytes).unwrap();
        assert_eq!(
            (read.of(&a), read.of(&b), of_a.of(&b)),
            (Some(of_a), Some(of_b), None)
        );
        assert_eq!(format!("{read:?}"), r#"["HTTP/a@R", "b@R"]"#);
    }

    #[test]
    fn a_version_above_255_is_kept_whole() {
        assert!(keytab("a@R").1.to_bytes().ends_with(&300_u32.to_be_bytes()));
    }

    #[test]
    fn text_and_cut_files_are_refused() {
        for bytes in [&b""[..], b"BQIAAA==", &keytab("a@R").1.to_bytes()[..20]] {
            assert_eq!(Keytab::parse(bytes), Err(BadKeytab));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn whatever_is_read_is_written_so_that_it_reads_the_same(length in -9..20_i32, body in prop::collection::vec(0..3_u8, 0..24)) {
            if let Ok(keytab) = Keytab::parse(&[&HEADER[..], &length.to_be_bytes(), &body].concat()) {
                prop_assert_eq!(Keytab::parse(&keytab.to_bytes()), Ok(keytab));
            }
        }
    }
}
