//! CAs as they are kept in a Secret.
//!
//! The current layout is any number of pairs `<prefix>.ca.crt` and `<prefix>.ca.key`. The legacy
//! layout is one pair `ca.crt` and `ca.key`, which hides all others. The pair `tls.crt` and
//! `tls.key` of a `kubernetes.io/tls` Secret is read too, and never rewritten. Its `ca.crt` is the
//! CA above it.

use std::collections::BTreeMap;

use secrecy::ExposeSecret;

use crate::{Authority, Certificate, Error, PrivateKey, diagnosis};

const CERTIFICATE: &str = "ca.crt";
const KEY: &str = "ca.key";
const TLS_CERTIFICATE: &str = "tls.crt";
const TLS_KEY: &str = "tls.key";

/// The `data` of a Secret.
pub type Data = BTreeMap<String, Vec<u8>>;

/// Why the CAs in a Secret cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadStore {
    /// A certificate has no private key beside it, or the reverse.
    #[error("it has {has} but not {lacks}")]
    HalfAPair {
        /// The entry that is there.
        has: String,
        /// The entry that is missing.
        lacks: String,
    },
    /// An entry of the Secret does not hold what its name says.
    #[error("its key {entry} is unusable: {cause}")]
    Unusable {
        /// Its name, such as `0.ca.key`.
        entry: String,
        /// What is wrong with it.
        cause: Error,
    },
}

impl BadStore {
    /// Its message, with what a look at the entry in `data` shows of the cause and the fix.
    pub fn explain(&self, data: &Data) -> String {
        match self {
            Self::Unusable { entry, cause } => {
                let bytes = data.get(entry).map_or(&[][..], Vec::as_slice);
                format!(
                    "its key {entry} is unusable: {}",
                    diagnosis::explain(bytes, cause)
                )
            }
            Self::HalfAPair { .. } => self.to_string(),
        }
    }
}

/// Reads the CAs: the `tls.*` pair first, and then the others in the order of their names.
pub fn read(data: &Data) -> Result<Vec<Authority>, BadStore> {
    let is_tls = data.contains_key(TLS_KEY) && !is_legacy(data);
    let tls = is_tls.then(|| read_entries(data, TLS_CERTIFICATE, TLS_KEY, data.get(CERTIFICATE)));
    // Unreadable `tls.*` entries are ignored if there are other pairs, or if they are the blanks
    // that a `kubernetes.io/tls` Secret must have.
    let is_foreign = !prefixes(data).is_empty()
        || data
            .get(TLS_KEY)
            .is_some_and(|key| key.trim_ascii().is_empty());
    tls.filter(|read| read.is_ok() || !is_foreign)
        .into_iter()
        .chain(
            prefixes(data)
                .into_iter()
                .map(|prefix| read_pair(data, prefix)),
        )
        .collect()
}

/// Whether `data` has the legacy layout: a `ca.crt` that is not just the parent of a `tls.*` pair.
pub fn is_legacy(data: &Data) -> bool {
    data.contains_key(CERTIFICATE) && (data.contains_key(KEY) || !data.contains_key(TLS_KEY))
}

/// Whether [`rewrite`] could remove `authority`. It never removes the `tls.*` pair.
pub fn can_drop(data: &Data, authority: &Authority) -> bool {
    prefixes(data)
        .into_iter()
        .flat_map(|prefix| read_pair(data, prefix))
        .any(|it| it.certificate() == authority.certificate())
}

/// Rewrites `data` in the current layout, with `added` as one more CA, and without those that are
/// dead.
///
/// Pairs are numbered by expiry and keep their bytes. Keys that are no CA stay as they are.
pub fn rewrite(
    data: &Data,
    added: Option<&Authority>,
    is_dead: impl Fn(&Authority) -> bool,
) -> Result<Data, BadStore> {
    let mut rewritten = data.clone();
    let mut pairs = Vec::new();
    for prefix in prefixes(data) {
        let authority = read_pair(data, prefix)?;
        let mut take = |entry| {
            rewritten
                .remove(&format!("{prefix}{entry}"))
                .unwrap_or_default()
        };
        let pair = (
            authority.certificate().not_after(),
            take(CERTIFICATE),
            take(KEY),
        );
        pairs.extend((!is_dead(&authority)).then_some(pair));
    }
    if let Some(added) = added {
        let (certificate, key) = (added.certificate(), added.key().to_pem());
        pairs.push((
            certificate.not_after(),
            certificate.to_pem().into(),
            key.expose_secret().into(),
        ));
    }
    pairs.sort_by_key(|(expiry, ..)| *expiry);
    let is_free = |number: &usize| {
        [CERTIFICATE, KEY]
            .iter()
            .all(|entry| !rewritten.contains_key(&format!("{number}.{entry}")))
    };
    let numbers: Vec<usize> = (0..).filter(is_free).take(pairs.len()).collect();
    for (number, (_, certificate, key)) in numbers.into_iter().zip(pairs) {
        rewritten.insert(format!("{number}.{CERTIFICATE}"), certificate);
        rewritten.insert(format!("{number}.{KEY}"), key);
    }
    Ok(rewritten)
}

/// The text before `ca.crt` in each pair's name, with its dot.
fn prefixes(data: &Data) -> Vec<&str> {
    if is_legacy(data) {
        return vec![""];
    }
    data.keys()
        .filter_map(|entry| entry.strip_suffix(CERTIFICATE))
        .filter(|prefix| prefix.ends_with('.'))
        .collect()
}

fn read_pair(data: &Data, prefix: &str) -> Result<Authority, BadStore> {
    read_entries(
        data,
        &format!("{prefix}{CERTIFICATE}"),
        &format!("{prefix}{KEY}"),
        None,
    )
}

fn read_entries(
    data: &Data,
    certificate: &str,
    key: &str,
    parents: Option<&Vec<u8>>,
) -> Result<Authority, BadStore> {
    let missing = |has: &str, lacks: &str| BadStore::HalfAPair {
        has: has.to_owned(),
        lacks: lacks.to_owned(),
    };
    let certificate_pem = data
        .get(certificate)
        .ok_or_else(|| missing(key, certificate))?;
    let key_pem = data.get(key).ok_or_else(|| missing(certificate, key))?;
    let unusable = |entry: &str| {
        let entry = entry.to_owned();
        move |cause| BadStore::Unusable { entry, cause }
    };
    let mut certificates =
        Certificate::all_from_pem(certificate_pem).map_err(unusable(certificate))?;
    certificates.extend(
        parents
            .and_then(|pem| Certificate::all_from_pem(pem).ok())
            .unwrap_or_default(),
    );
    Authority::among(
        certificates,
        PrivateKey::from_pem(key_pem).map_err(unusable(key))?,
    )
    .map_err(unusable(certificate))
}

#[cfg(test)]
mod tests {
    use jiff::{SignedDuration, Timestamp};

    use super::*;
    use crate::KeyType;

    fn authority(hours: i64) -> Authority {
        let now = Timestamp::UNIX_EPOCH;
        Authority::generate(
            "test",
            KeyType::P256,
            now,
            now + SignedDuration::from_hours(hours),
        )
        .unwrap()
    }

    fn pair(prefix: &str, hours: i64) -> Data {
        let stored = rewrite(&Data::new(), Some(&authority(hours)), |_| false).unwrap();
        stored
            .into_iter()
            .map(|(entry, value)| (entry.replace("0.", prefix), value))
            .collect()
    }

    fn hours(data: &Data) -> Vec<i64> {
        read(data)
            .unwrap()
            .iter()
            .map(|ca| ca.certificate().not_after().as_second() / 3600)
            .collect()
    }

    #[test]
    fn any_prefix_is_read_and_other_keys_are_ignored() {
        let notes = Data::from([("notes".into(), vec![1]), ("rootca.crt".into(), vec![2])]);
        assert_eq!(
            hours(
                &[pair("b.", 1), pair("a.", 2), notes]
                    .into_iter()
                    .flatten()
                    .collect()
            ),
            [2, 1]
        );
    }

    #[test]
    fn a_legacy_pair_hides_the_others() {
        assert_eq!(
            hours(&[pair("", 1), pair("0.", 2)].into_iter().flatten().collect()),
            [1]
        );
    }

    #[test]
    fn a_rewrite_numbers_by_expiry_and_loses_nothing() {
        let before: Data = pair("", 5)
            .into_iter()
            .chain([("notes".into(), vec![1])])
            .collect();
        let after = rewrite(&before, Some(&authority(3)), |_| false).unwrap();
        assert_eq!(
            after.keys().collect::<Vec<_>>(),
            ["0.ca.crt", "0.ca.key", "1.ca.crt", "1.ca.key", "notes"]
        );
        assert_eq!(hours(&after), [3, 5]);
        assert_eq!(after["1.ca.key"], before["ca.key"]);
    }

    #[test]
    fn a_rewrite_does_not_overwrite_a_hidden_pair() {
        let before = [pair("", 1), pair("0.", 2)].into_iter().flatten().collect();
        assert_eq!(hours(&rewrite(&before, None, |_| false).unwrap()), [2, 1]);
    }

    #[test]
    fn dead_pairs_are_dropped_but_a_tls_pair_never_is() {
        let tls = pair("", 1)
            .into_iter()
            .map(|(entry, value)| (entry.replace("ca.", "tls."), value));
        let before: Data = [pair("0.", 2), pair("1.", 3)]
            .into_iter()
            .flatten()
            .chain(tls)
            .collect();
        assert_eq!(hours(&before), [1, 2, 3]);
        assert_eq!(
            hours(&rewrite(&before, None, |ca| ca.expiry().as_second() <= 2 * 3600).unwrap()),
            [1, 3]
        );
    }

    #[test]
    fn tls_keys_that_are_no_ca_hide_nothing() {
        let tls = |key: &[u8]| {
            [
                (TLS_KEY.to_owned(), key.to_vec()),
                (TLS_CERTIFICATE.to_owned(), Vec::new()),
            ]
        };
        assert_eq!(
            hours(&pair("0.", 1).into_iter().chain(tls(b"other")).collect()),
            [1]
        );
        assert!(hours(&tls(b"").into()).is_empty() && read(&tls(b"other").into()).is_err());
    }

    #[test]
    fn a_faulty_pair_is_named() {
        let fault = |entry: &str, value: Option<Vec<u8>>| {
            let mut data = pair("0.", 1);
            data.remove(entry);
            data.extend(value.map(|value| (entry.to_owned(), value)));
            read(&data).unwrap_err().to_string()
        };
        assert_eq!(fault("0.ca.key", None), "it has 0.ca.crt but not 0.ca.key");
        assert!(fault("0.ca.key", Some(vec![0])).starts_with("its key 0.ca.key is unusable"));
        assert!(fault("0.ca.crt", Some(vec![0])).starts_with("its key 0.ca.crt is unusable"));
        assert!(
            fault("0.ca.key", pair("0.", 1).remove("0.ca.key"))
                .ends_with("does not belong to the certificate")
        );
    }
}
