//! Values that can be used, and are unlikely to do what their author wants.

use super::{BadOption, Options, Password};
use crate::{Notice, Reason, keys, scope::Scope};

const WRITABLE_BY_ALL: u32 = 0o002;

impl Options {
    /// At most one warning for each option.
    pub fn warnings(&self) -> impl Iterator<Item = Notice> {
        let mode = self.output.key_access.mode;
        let mode = mode.filter(|mode| mode & WRITABLE_BY_ALL != 0).map(|mode| {
            let fix = "any user may then change the key: write \"0600\" or \"0640\"";
            BadOption::value(keys::KEY_MODE, format_args!("{mode:04o}"), fix)
        });
        let service = self.scopes.iter().find_map(|scope| match scope {
            Scope::Service(name) if !is_plain_service(name) => {
                let fix =
                    "write only the Service's name, to which `.<namespace>.svc.<domain>` is added";
                Some(BadOption::value(
                    keys::SCOPE,
                    format_args!("service={name}"),
                    fix,
                ))
            }
            _ => None,
        });
        mode.into_iter()
            .chain(service)
            .map(|doubt| Notice::new(Reason::SuspiciousOption, doubt))
    }

    /// Fails for a scope that no Service can have. A copy is found by labels, which may have it.
    pub fn check_services(&self) -> Result<(), BadOption> {
        let is_label =
            |it: &str| !it.is_empty() && it.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        let is_possible = |name: &str| {
            name.strip_prefix("*.")
                .unwrap_or(name)
                .split('.')
                .all(is_label)
        };
        let bad = self.scopes.iter().find_map(|scope| match scope {
            Scope::Service(name) if name != "*" && !is_possible(name) => Some(name),
            _ => None,
        });
        let fix = "no Service can have that name: write only the Service's name, with letters, digits and `-`";
        bad.map_or(Ok(()), |name| {
            Err(BadOption::value(
                keys::SCOPE,
                format_args!("service={name}"),
                fix,
            ))
        })
    }
}

/// Several labels are fine, as in `*.kafka-hl`. A whole DNS name, a port or a URL is a mistake.
fn is_plain_service(name: &str) -> bool {
    let is_label = |label: &str| {
        !label.is_empty()
            && label
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_*".contains(c))
    };
    name.split('.').all(is_label) && !name.split('.').skip(1).any(|label| label == "svc")
}

impl Password {
    /// Takes `text` without the byte order mark that some editors put before it.
    pub fn typed(text: &str) -> Self {
        Self(text.trim_start_matches('\u{feff}').to_owned())
    }

    /// A warning if Java cannot open a store that has this password.
    pub fn warning(&self) -> Option<Notice> {
        let is_usable = self.0.bytes().all(|byte| (b' '..=b'~').contains(&byte));
        let message = "Java cannot open the PKCS#12 stores, since their password has a line's end \
                       or another character that is not printable ASCII: remove it";
        (!is_usable).then(|| Notice::new(Reason::SuspiciousOption, message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options::PasswordSource;

    fn parse(key: &str, value: &str) -> Options {
        Options::parse(&[(keys::CLASS, "tls"), (key, value)].into_iter().collect()).unwrap()
    }

    #[test]
    fn a_mode_is_read_as_it_was_meant() {
        for (text, mode, warns) in [
            ("0640", 0o640, false),
            ("640", 0o640, false),
            ("400", 0o400, false),
            ("440", 0o440, false),
            ("604", 0o604, false),
            // Decimal, as Kubernetes prints a `defaultMode`.
            ("256", 0o400, false),
            ("288", 0o440, false),
            ("384", 0o600, false),
            ("416", 0o640, false),
            ("420", 0o644, false),
            ("432", 0o660, false),
            ("0416", 0o416, true),
            ("666", 0o666, true),
            ("0o777", 0o777, true),
        ] {
            let options = parse(keys::KEY_MODE, text);
            assert_eq!(options.output.key_access.mode, Some(mode), "{text}");
            assert_eq!(options.warnings().count(), usize::from(warns), "{text}");
        }
    }

    #[test]
    fn a_service_loses_its_trailing_dot_and_other_oddities_are_named() {
        for (text, name, warns) in [
            ("web.", "web", false),
            ("*.kafka-hl", "*.kafka-hl", false),
            ("svc", "svc", false),
            (".web", ".web", true),
            ("web..hl", "web..hl", true),
            ("web:8443", "web:8443", true),
            (
                "web.shop.svc.cluster.local.",
                "web.shop.svc.cluster.local",
                true,
            ),
        ] {
            let options = parse(keys::SCOPE, &format!("service={text}"));
            assert_eq!(options.scopes, [Scope::Service(name.to_owned())]);
            assert_eq!(options.warnings().count(), usize::from(warns), "{text}");
        }
    }

    #[test]
    fn a_name_that_no_service_can_have_is_refused() {
        for (names, is_possible) in [
            (
                &["web", "Kafka-0.kafka-hl", "*.kafka-hl", "*", "web.shop.svc"][..],
                true,
            ),
            (
                &[
                    "my_web",
                    "web:8443",
                    "https://web",
                    ".web",
                    "web..hl",
                    "a.*.b",
                ],
                false,
            ),
        ] {
            for name in names {
                let options = parse(keys::SCOPE, &format!("node,service={name}"));
                assert_eq!(options.check_services().is_ok(), is_possible, "{name}");
            }
        }
    }

    #[test]
    fn a_password_loses_its_byte_order_mark_and_must_suit_java() {
        for (text, kept, warns) in [
            ("\u{feff}changeit", "changeit", false),
            (" two words ", " two words ", false),
            ("pässword", "pässword", true),
            ("changeit\n", "changeit\n", true),
        ] {
            let password = Password(kept.to_owned());
            assert_eq!(password.warning().is_some(), warns, "{text:?}");
            assert_eq!(
                parse(keys::PASSWORD, text).output.password,
                PasswordSource::Typed(password)
            );
        }
    }
}
