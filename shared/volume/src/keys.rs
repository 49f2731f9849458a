//! The keys of volume options.

use crate::Notice;

pub const CLASS: &str = "secrets.stackable.tech/class";
pub const SCOPE: &str = "secrets.stackable.tech/scope";
pub const FORMAT: &str = "secrets.stackable.tech/format";
pub const PARTS: &str = "secrets.stackable.tech/provision-parts";
pub const CERT_NAME: &str = "secrets.stackable.tech/format.tls-pem.cert-name";
pub const KEY_NAME: &str = "secrets.stackable.tech/format.tls-pem.key-name";
pub const CA_NAME: &str = "secrets.stackable.tech/format.tls-pem.ca-name";
pub const LIFETIME: &str = "secrets.stackable.tech/backend.autotls.cert.lifetime";
pub const RESTART_BUFFER: &str = "secrets.stackable.tech/backend.autotls.cert.restart-buffer";
pub const JITTER: &str = "secrets.stackable.tech/backend.autotls.cert.jitter-factor";
pub const DOMAIN_COMPONENTS: &str =
    "secrets.stackable.tech/backend.autotls.cert.domain-components-in-subject-dn";
pub const KEYSTORE_NAME: &str = "secrets.stackable.tech/format.tls-pkcs12.keystore-name";
pub const TRUSTSTORE_NAME: &str = "secrets.stackable.tech/format.tls-pkcs12.truststore-name";
pub const PASSWORD: &str = "secrets.stackable.tech/format.compatibility.tls-pkcs12.password";
pub const CERT_MANAGER_LIFETIME: &str = "secrets.stackable.tech/backend.cert-manager.cert.lifetime";
pub const KERBEROS_SERVICES: &str = "secrets.stackable.tech/kerberos.service.names";
pub const PASSWORD_SECRET: &str = "keyrail.dev/pkcs12-password-secret";
pub const KEY_MODE: &str = "keyrail.dev/key-mode";
pub const KEY_OWNER: &str = "keyrail.dev/key-owner";
pub const DNS_NAMES: &str = "keyrail.dev/dns-names";
pub const SPIFFE: &str = "keyrail.dev/spiffe";
pub const RENEWAL: &str = "keyrail.dev/renewal";
/// Set on a PersistentVolume by the provisioner, never by users.
pub const CLAIM_NAME: &str = "secrets.stackable.tech/internal.pvc.name";

pub(crate) const KNOWN: [&str; 23] = [
    CLASS,
    SCOPE,
    FORMAT,
    PARTS,
    CERT_NAME,
    KEY_NAME,
    CA_NAME,
    LIFETIME,
    RESTART_BUFFER,
    JITTER,
    DOMAIN_COMPONENTS,
    RENEWAL,
    CLAIM_NAME,
    KEYSTORE_NAME,
    TRUSTSTORE_NAME,
    PASSWORD,
    CERT_MANAGER_LIFETIME,
    KERBEROS_SERVICES,
    PASSWORD_SECRET,
    KEY_MODE,
    KEY_OWNER,
    DNS_NAMES,
    SPIFFE,
];

const PREFIXES: [&str; 2] = ["secrets.stackable.tech/", "keyrail.dev/"];

/// Whether `key` is one of our options, or was meant to be. Claims carry other annotations too.
pub fn is_meant_for_us(key: &str) -> bool {
    let prefix = key
        .split_inclusive('/')
        .next()
        .unwrap_or(key)
        .to_ascii_lowercase();
    PREFIXES
        .iter()
        .any(|ours| strsim::damerau_levenshtein(&prefix, ours) <= 2)
}

/// The warning for a key that is not an option. It leaves out the value, which may be a password.
pub(crate) fn misspelling(key: &str) -> Option<Notice> {
    if KNOWN.contains(&key) {
        return None;
    }
    let lower = key.to_ascii_lowercase();
    let last_word = lower.rsplit(['/', '.']).next().unwrap_or_default();
    let nearest = KNOWN
        .iter()
        .map(|known| (strsim::damerau_levenshtein(&lower, known), known))
        .min();
    let meant = nearest
        .filter(|(distance, _)| *distance <= 4)
        .map(|(_, known)| known);
    let meant = meant.or_else(|| {
        KNOWN
            .iter()
            .find(|known| known.rsplit(['/', '.']).next() == Some(last_word))
    });
    let fix = meant.map_or("Remove it or correct it.".to_owned(), |meant| {
        format!("Did you mean {meant}?")
    });
    Some(Notice::new(
        "UnknownOption",
        format_args!("{key:?} is not a volume option, and is ignored. {fix}"),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_key_is_answered_with_the_right_one() {
        for (key, meant) in [
            ("secrets.stackable.tech/scopes", SCOPE),
            ("secrets.stackable.tech/Class", CLASS),
            ("secret.stackable.tech/class", CLASS),
            ("secrets.stackable.tech/lifetime", LIFETIME),
            ("keyrail.dev/renewl", RENEWAL),
        ] {
            assert!(is_meant_for_us(key), "{key}");
            assert!(
                misspelling(key)
                    .unwrap()
                    .message
                    .ends_with(&format!("Did you mean {meant}?")),
                "{key}"
            );
        }
    }

    #[test]
    fn other_tools_keys_are_not_ours() {
        for key in [
            "listeners.stackable.tech/listener-class",
            "volume.kubernetes.io/storage-provisioner",
            "team",
        ] {
            assert!(!is_meant_for_us(key), "{key}");
        }
    }
}
