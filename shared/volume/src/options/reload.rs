//! The options that say how new files reach a running program.

use std::fmt;

use super::{BadOption, BadOptions, RawOptions, Reader, RenewalMode, trim};
use crate::{Notice, ObjectName, Reason, keys};

/// A signal that programs take as "reload". Those that are meant to stop a program are not offered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Signal {
    /// `SIGHUP`, as PostgreSQL and nginx want.
    Hup,
    /// `SIGUSR1`, as Apache httpd wants.
    Usr1,
    /// `SIGUSR2`, as haproxy wants.
    Usr2,
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Hup => "SIGHUP",
            Self::Usr1 => "SIGUSR1",
            Self::Usr2 => "SIGUSR2",
        })
    }
}

/// Who is told that a volume's files were replaced, and how.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reload {
    /// What their main processes are sent.
    pub signal: Signal,
    /// The containers, by name. If empty, those that mount the volume.
    pub containers: Vec<ObjectName>,
}

impl Reload {
    pub(super) fn read(reader: &mut Reader<'_>) -> Option<Self> {
        let has_signal = reader.raw.0.contains_key(keys::RELOAD_SIGNAL);
        let containers = reader.list(keys::RELOAD_CONTAINER, |name| match has_signal {
            true => {
                ObjectName::typed(name).map_err(|_| format!("{name:?} is not a container's name"))
            }
            false => Err(format!("set {} too", keys::RELOAD_SIGNAL)),
        });
        Some(Self {
            signal: reader.read(keys::RELOAD_SIGNAL, signal)?,
            containers: containers.unwrap_or_default(),
        })
    }

    /// Fails if it names a container that `exists` denies.
    pub fn check_containers(&self, exists: impl Fn(&str) -> bool) -> Result<(), BadOptions> {
        let fix = "name one of the Pod's containers or sidecars";
        match self.containers.iter().find(|name| !exists(name.as_str())) {
            Some(name) => Err(BadOptions(vec![BadOption::value(
                keys::RELOAD_CONTAINER,
                name,
                fix,
            )])),
            None => Ok(()),
        }
    }
}

fn signal(text: &str) -> Result<Signal, &'static str> {
    match trim(text).to_ascii_uppercase().trim_start_matches("SIG") {
        "HUP" => Ok(Signal::Hup),
        "USR1" => Ok(Signal::Usr1),
        "USR2" => Ok(Signal::Usr2),
        _ => Err("write one of SIGHUP, SIGUSR1, SIGUSR2"),
    }
}

/// The options of a volume from an outside store. Its other attributes are its provider's.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StoreOptions {
    /// The signal that tells containers of new files.
    pub reload: Option<Reload>,
    /// Whether the Pod is restarted when the files change.
    pub restarts: bool,
}

impl StoreOptions {
    /// The keys that such a volume may have.
    const KEYS: [&str; 3] = [keys::RELOAD_SIGNAL, keys::RELOAD_CONTAINER, keys::RENEWAL];

    /// A warning for each key under `keyrail.dev/` that does nothing on such a volume.
    pub fn ignored(raw: &RawOptions) -> impl Iterator<Item = Notice> {
        let is_ignored =
            |key: &&String| key.starts_with("keyrail") && !Self::KEYS.contains(&key.as_str());
        let warning = |key: &String| {
            keys::misspelling(key).unwrap_or_else(|| {
                Notice::new(
                    Reason::UnknownOption,
                    format_args!("{key} does nothing on a volume from an outside store: remove it"),
                )
            })
        };
        raw.0
            .keys()
            .filter(is_ignored)
            .take(keys::KNOWN.len())
            .map(warning)
    }

    /// Parses every option, and reports all faults together. Other keys are ignored.
    pub fn parse(raw: &RawOptions) -> Result<Self, BadOptions> {
        let mut reader = Reader {
            raw,
            faults: Vec::new(),
        };
        let options = Self {
            reload: Reload::read(&mut reader),
            restarts: RenewalMode::read(&mut reader) == Some(RenewalMode::Restart),
        };
        match reader.faults.is_empty() {
            true => Ok(options),
            false => Err(BadOptions(reader.faults)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn raw(entries: &[(&str, &str)]) -> RawOptions {
        entries
            .iter()
            .copied()
            .chain([(keys::CLASS, "tls")])
            .collect()
    }

    #[test]
    fn only_reload_signals_are_allowed_however_they_are_spelt() {
        for (text, expected) in [
            ("SIGHUP", Some(Signal::Hup)),
            (" hup\n", Some(Signal::Hup)),
            ("SigUsr1", Some(Signal::Usr1)),
            ("USR2", Some(Signal::Usr2)),
            ("SIGKILL", None),
            ("TERM", None),
            ("STOP", None),
            ("9", None),
            ("", None),
        ] {
            assert_eq!(signal(text).ok(), expected, "{text:?}");
        }
    }

    #[test]
    fn containers_need_a_signal_and_must_exist() {
        let containers = (keys::RELOAD_CONTAINER, "web, Proxy");
        let fault = StoreOptions::parse(&raw(&[containers])).unwrap_err();
        assert!(
            fault
                .to_string()
                .ends_with("set keyrail.dev/reload-signal too")
        );

        let options = StoreOptions::parse(&raw(&[containers, (keys::RELOAD_SIGNAL, "HUP")]));
        let reload = options.unwrap().reload.unwrap();
        assert_eq!(
            reload.check_containers(|name| ["web", "proxy"].contains(&name)),
            Ok(())
        );
        let fault = reload.check_containers(|name| name == "web").unwrap_err();
        assert!(fault.to_string().contains("\"proxy\""));
    }
}
