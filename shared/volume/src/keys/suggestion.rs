//! Keys that are not options, and the options that they were meant to be.

use super::*;
use crate::{Notice, Reason};

/// How many bytes of an unknown key a warning shows. The fix follows, and must fit in an Event.
const LONGEST_SHOWN: usize = 320;
const PREFIXES: [&str; 2] = ["secrets.stackable.tech/", "keyrail.dev/"];
/// Parts of the prefixes that people write from memory, or bring from cert-manager's driver.
const NEAR_PREFIXES: [&str; 3] = ["keyrail", "secret", "cert-manager"];

/// What other tools call our options, above all cert-manager's CSI driver.
const SYNONYMS: [(&str, &str); 24] = [
    ("duration", LIFETIME),
    ("ttl", LIFETIME),
    ("renew-before", RESTART_BUFFER),
    ("issuer", CLASS),
    ("issuer-name", CLASS),
    ("secret-class", CLASS),
    ("common-name", SUBJECT),
    ("sans", DNS_NAMES),
    ("ip-sans", SCOPE),
    ("uri-sans", SPIFFE),
    ("service", SCOPE),
    ("certificate-file", CERT_NAME),
    ("privatekey-file", KEY_NAME),
    ("ca-file", CA_NAME),
    ("pkcs12-enable", FORMAT),
    ("pkcs12-filename", KEYSTORE_NAME),
    ("pkcs12-password", PASSWORD),
    ("password-secret", PASSWORD_SECRET),
    ("parts", PARTS),
    ("provision", PARTS),
    ("combined-pem", COMBINED_NAME),
    ("reload", RELOAD_SIGNAL),
    ("signal", RELOAD_SIGNAL),
    ("restart", RENEWAL),
];

/// The options without which a Pod gets more than it asked for, or gets it less well protected.
const SAFETY_OPTIONS: [&str; 5] = [PARTS, PASSWORD, PASSWORD_SECRET, KEY_MODE, KEY_OWNER];

/// Whether `key` is one of our options, or was meant to be. Claims carry other annotations too.
pub fn is_meant_for_us(key: &str) -> bool {
    let prefix = key
        .split_inclusive('/')
        .next()
        .unwrap_or(key)
        .to_ascii_lowercase();
    PREFIXES
        .iter()
        .any(|ours| distance(&prefix, ours, 2).is_some())
}

/// Whether `typed` is `ours` but for a slip of the hand.
pub fn is_slip_for(typed: &str, ours: &str) -> bool {
    distance(&shown(typed).to_ascii_lowercase(), ours, 2).is_some()
}

/// Whether a claim's annotation names an option, under no prefix or a wrong one.
///
/// This is too weak a sign to make a claim ours. It only earns a warning on one that is.
pub fn resembles_option(key: &str) -> bool {
    let key = shown(key).to_ascii_lowercase();
    let is_near = |(prefix, _): (&str, _)| NEAR_PREFIXES.iter().any(|it| prefix.contains(it));
    key.split_once('/').is_none_or(is_near) && meant_by(&key).is_some()
}

/// The warning for a key that is not an option. It leaves out the value, which may be a password.
pub fn misspelling(key: &str) -> Option<Notice> {
    if KNOWN.contains(&key) {
        return None;
    }
    let key = shown(key);
    let fix = meant_by(key).map_or("Remove it or correct it.".to_owned(), |meant| {
        format!("Did you mean {meant}?")
    });
    Some(Notice::new(
        Reason::UnknownOption,
        format_args!("{key:?} is not a volume option. {fix}"),
    ))
}

/// The safety option that `key` is a near miss of. To ignore such a key would fail open.
pub fn missed_safety_option(key: &str) -> Option<&'static str> {
    let meant = (!KNOWN.contains(&key)).then(|| meant_by(shown(key)))??;
    SAFETY_OPTIONS.contains(&meant).then_some(meant)
}

/// As much of `key` as a message shows.
pub fn shown(key: &str) -> &str {
    &key[..key.floor_char_boundary(LONGEST_SHOWN)]
}

/// The option that `key` is most like, if any.
///
/// Goes by the name alone: the prefix is so long that any two short names would seem alike.
pub fn meant_by(key: &str) -> Option<&'static str> {
    let options = KNOWN.into_iter().filter(|key| *key != CLAIM_NAME);
    let whole_names = options.clone().map(|key| (name_of(key), key));
    let last_words = options.map(|key| (last_word(key), key));
    let names = whole_names.chain(SYNONYMS).chain(last_words);
    [name_of(key), last_word(key)]
        .into_iter()
        .find_map(|typed| {
            let typed = letters(typed);
            let near = |(name, key): (&str, _)| {
                let name = letters(name);
                Some((distance(&typed, &name, (name.len() / 4).min(4))?, key))
            };
            let nearest = names.clone().filter_map(near).min_by_key(|it| it.0);
            nearest.map(|(_, key)| key)
        })
        .or_else(|| letters(name_of(key)).contains("passw").then_some(PASSWORD))
}

fn name_of(key: &str) -> &str {
    key.rsplit('/').next().unwrap_or(key)
}

fn last_word(key: &str) -> &str {
    key.rsplit(['/', '.']).next().unwrap_or(key)
}

/// Makes `dnsNames`, `dns_names` and `dns-names` the same.
fn letters(name: &str) -> String {
    name.replace(['-', '_', '.', ' '], "").to_ascii_lowercase()
}

/// The edit distance, if it is at most `most`. Lengths are compared first, because a key can have a
/// megabyte.
fn distance(typed: &str, ours: &str, most: usize) -> Option<usize> {
    let is_near = typed.chars().count().abs_diff(ours.len()) <= most;
    is_near
        .then(|| strsim::damerau_levenshtein(typed, ours))
        .filter(|distance| *distance <= most)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_suggests(key: &str, meant: &str) {
        let message = misspelling(key).unwrap().message;
        assert!(
            message.ends_with(&format!("Did you mean {meant}?")),
            "{message}"
        );
    }

    #[test]
    fn a_misspelt_key_is_answered_with_the_right_one() {
        for (key, meant) in [
            ("secrets.stackable.tech/scopes", SCOPE),
            ("secrets.stackable.tech/Class", CLASS),
            ("secret.stackable.tech/class", CLASS),
            ("secrets.stackable.tech/lifetime", LIFETIME),
            ("secrets.stackable.tech/backend.autotls.lifetime", LIFETIME),
            (
                "secrets.stackable.tech/backend.certmanager.cert.lifetime",
                CERT_MANAGER_LIFETIME,
            ),
            ("secrets.stackable.tech/reload-signal", RELOAD_SIGNAL),
            ("keyrail.dev/renewl", RENEWAL),
            ("keyrail.dev/scope", SCOPE),
            ("keyrail.dev/duration", LIFETIME),
            ("keyrail.dev/shortNames", SHORT_NAMES),
            ("keyrail.dev/key-name", KEY_NAME),
        ] {
            assert!(is_meant_for_us(key), "{key}");
            assert_suggests(key, meant);
        }
    }

    #[test]
    fn so_is_one_with_no_prefix_or_another_tools() {
        for (key, meant) in [
            ("scope", SCOPE),
            ("dns_names", DNS_NAMES),
            ("keyrail.io/spiffe", SPIFFE),
            ("keyrail/subject", SUBJECT),
            ("csi.cert-manager.io/dns-names", DNS_NAMES),
            ("csi.cert-manager.io/common-name", SUBJECT),
            ("csi.cert-manager.io/issuer-name", CLASS),
        ] {
            assert!(resembles_option(key), "{key}");
            assert_suggests(key, meant);
        }
    }

    #[test]
    fn a_near_miss_of_a_safety_option_is_told_from_other_slips() {
        for (key, meant) in [
            ("secrets.stackable.tech/provision-part", Some(PARTS)),
            ("secrets.stackable.tech/provisionParts", Some(PARTS)),
            ("secrets.stackable.tech/parts", Some(PARTS)),
            ("secrets.stackable.io/provision-parts", Some(PARTS)),
            ("keyrail.dev/provision-parts", Some(PARTS)),
            ("provision-parts", Some(PARTS)),
            (
                "secrets.stackable.tech/format.tls-pkcs12.password",
                Some(PASSWORD),
            ),
            (
                "secrets.stackable.tech/format.compatibility.tls-pkcs12.pasword",
                Some(PASSWORD),
            ),
            ("keyrail.dev/keystore-passwd", Some(PASSWORD)),
            ("keyrail.dev/pkcs12-pasword-secret", Some(PASSWORD_SECRET)),
            ("keyrail.dev/password-secret", Some(PASSWORD_SECRET)),
            ("keyrail.dev/keymod", Some(KEY_MODE)),
            ("keyrail.dev/key-ownr", Some(KEY_OWNER)),
            (PARTS, None),
            ("keyrail.dev/key-name", None),
            ("secrets.stackable.tech/scopes", None),
        ] {
            assert_eq!(missed_safety_option(key), meant, "{key}");
        }
    }

    #[test]
    fn a_key_that_is_like_no_option_gets_no_guess() {
        for key in ["keyrail.dev/store", "keyrail.dev/x", "keyrail.dev/"] {
            let message = misspelling(key).unwrap().message;
            assert!(message.ends_with("Remove it or correct it."), "{message}");
        }
    }

    #[test]
    fn other_tools_keys_are_not_ours() {
        for key in [
            "listeners.stackable.tech/listener-class",
            "volume.kubernetes.io/storage-provisioner",
            "backup.example/scope",
            "team",
        ] {
            assert!(!is_meant_for_us(key) && !resembles_option(key), "{key}");
        }
    }
}
