//! What a volume asks to happen when its content must be replaced.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Options, Reader};
use crate::keys;

/// How new content reaches a program. `auto` swaps the files, and replaces the Pod if its program
/// does not read them. `in-place` only swaps them. `restart` replaces the Pod. A volume's option
/// `keyrail.dev/renewal` overrides its class. With neither, inline volumes use `auto`, and claims
/// are restarted for a new certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum RenewalMode {
    /// The files are swapped, and the Pod is replaced if its program does not read them.
    Auto,
    /// The files are swapped, and the Pod is never replaced.
    InPlace,
    /// The Pod is replaced, whatever its program reads.
    Restart,
}

/// How a volume's files are laid out, and so what is tried first when they are due.
///
/// Messages and records have this, and every release must read those. So it has two values for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Renewal {
    /// The Pod is restarted before expiry. Its files are plain and writable.
    Restart,
    /// Files behind a `..data` link, so that they can be swapped as a set.
    InPlace,
}

impl From<Option<RenewalMode>> for Renewal {
    fn from(mode: Option<RenewalMode>) -> Self {
        match mode {
            Some(RenewalMode::Auto | RenewalMode::InPlace) => Self::InPlace,
            Some(RenewalMode::Restart) | None => Self::Restart,
        }
    }
}

impl RenewalMode {
    pub(super) fn read(reader: &mut Reader<'_>) -> Option<Self> {
        let modes = [
            ("auto", Self::Auto),
            ("in-place", Self::InPlace),
            ("restart", Self::Restart),
        ];
        reader.choose(keys::RENEWAL, &modes)
    }
}

impl Options {
    /// The volume's own mode, or else its class's, or else the default. `None` for a claim for which
    /// nobody has chosen: that is restarted for a new certificate, and for no other content.
    pub fn renewal_mode(
        &self,
        of_class: Option<RenewalMode>,
        is_inline: bool,
    ) -> Option<RenewalMode> {
        // Whoever asks for a signal has a program that reloads.
        let has_signal = self.reload.is_some();
        let of_class = of_class.filter(|it| !(has_signal && *it == RenewalMode::Restart));
        let default = (is_inline || has_signal).then_some(RenewalMode::Auto);
        self.renewal.or(of_class).or(default)
    }
}

#[cfg(test)]
mod tests {
    use super::{RenewalMode::*, *};

    #[test]
    fn a_volume_overrides_its_class_and_only_in_place_turns_restarts_off() {
        let (signal, none) = ((keys::RELOAD_SIGNAL, "HUP"), (keys::SCOPE, "pod"));
        for (option, of_class, is_inline, expected) in [
            (none, None, true, Some(Auto)),
            (none, None, false, None),
            (none, Some(InPlace), true, Some(InPlace)),
            (none, Some(Restart), true, Some(Restart)),
            ((keys::RENEWAL, " Auto"), Some(Restart), false, Some(Auto)),
            ((keys::RENEWAL, "in-place"), Some(Auto), true, Some(InPlace)),
            (signal, None, false, Some(Auto)),
            (signal, Some(Restart), true, Some(Auto)),
            (signal, Some(InPlace), true, Some(InPlace)),
        ] {
            let raw = [(keys::CLASS, "tls"), option].into_iter().collect();
            let mode = Options::parse(&raw)
                .unwrap()
                .renewal_mode(of_class, is_inline);
            assert_eq!(mode, expected, "{option:?} {of_class:?} {is_inline}");
        }
    }
}
