use std::{path::PathBuf, time::Duration};

use clap::builder::BoolishValueParser;
use keyrail_api::secrets_store::Rotation;
use keyrail_bus::BusFlags;
use keyrail_node::context::NodeFlags;
use keyrail_runtime::ServerFlags;
use keyrail_volume::duration;

use crate::volumes::Backing;

#[derive(clap::Parser)]
#[command(version, about)]
pub struct Flags {
    #[command(flatten)]
    pub node: NodeFlags,

    /// Mount nothing, and write volumes to the node's disk
    #[arg(long, env = "KEYRAIL_UNPRIVILEGED", value_parser = BoolishValueParser::new())]
    unprivileged: bool,

    /// The most that one volume may hold, with what its Pod adds
    #[arg(long, env = "KEYRAIL_VOLUME_SIZE_LIMIT", default_value = "256Mi", value_parser = parse_size)]
    volume_size_limit: u64,

    /// The memory that all volumes on this node may take. Keep it 256Mi below the container's limit
    #[arg(long, env = "KEYRAIL_VOLUME_BUDGET", default_value = "768Mi", value_parser = parse_size)]
    pub volume_budget: u64,

    /// How many RSA keys of each length in use to make ahead of need, at the lowest priority
    #[arg(long, env = "KEYRAIL_READY_KEYS", default_value_t = 128, value_parser = clap::value_parser!(u16).range(..=4096))]
    pub ready_keys: u16,

    /// How often the node asks what has changed in its volumes' classes, in case a notification was
    /// lost
    #[arg(long, env = "KEYRAIL_CHECK_EVERY", default_value = "5m", value_parser = parse_interval)]
    pub check_every: Duration,

    /// Send the signals that volumes ask for. This needs the host's PID namespace
    #[arg(long, env = "KEYRAIL_RELOAD", value_parser = BoolishValueParser::new())]
    pub reload: bool,

    #[command(flatten)]
    pub secrets_store: SecretsStoreFlags,
    #[command(flatten)]
    pub bus: BusFlags,
    #[command(flatten)]
    pub server: ServerFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Outside stores")]
pub struct SecretsStoreFlags {
    /// Also serve the driver secrets-store.csi.k8s.io
    #[arg(long, env = "KEYRAIL_SECRETS_STORE", value_parser = BoolishValueParser::new())]
    pub secrets_store: bool,

    /// Where providers' sockets are looked for, in this order
    #[arg(
        long,
        env = "KEYRAIL_PROVIDER_DIRS",
        value_delimiter = ',',
        value_parser = parse_directory,
        default_value = keyrail_provider::DIRECTORIES
    )]
    pub provider_dirs: Vec<PathBuf>,

    /// How often volumes are fetched again, unless their class says otherwise
    #[arg(long, env = "KEYRAIL_ROTATION_INTERVAL", default_value = "never")]
    pub rotation_interval: Rotation,
}

impl Flags {
    pub fn backing(&self) -> Backing {
        if self.unprivileged {
            Backing::Disk
        } else {
            Backing::Tmpfs {
                size_limit: self.volume_size_limit,
            }
        }
    }
}

fn parse_directory(text: &str) -> Result<PathBuf, &'static str> {
    Some(PathBuf::from(text.trim()))
        .filter(|path| path.is_absolute())
        .ok_or("write absolute paths, with commas between")
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    let interval = duration::parse(text).map_err(|fix| fix.to_string())?;
    (Duration::from_secs(1)..=duration::DAY)
        .contains(&interval)
        .then_some(interval)
        .ok_or("write a time from `1s` to `1d`".to_owned())
}

fn parse_size(text: &str) -> Result<u64, &'static str> {
    const UNITS: [(&str, u64); 7] = [
        ("", 1),
        ("k", 1000),
        ("m", 1_000_000),
        ("g", 1_000_000_000),
        ("ki", 1 << 10),
        ("mi", 1 << 20),
        ("gi", 1 << 30),
    ];
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit())
            .unwrap_or(text.len()),
    );
    let unit = UNITS
        .iter()
        .find(|(name, _)| *name == unit.trim_start().trim_end_matches('b'));
    let bytes = unit.and_then(|(_, bytes)| number.parse::<u64>().ok()?.checked_mul(*bytes));
    // tmpfs takes a size of zero to mean no limit.
    bytes
        .filter(|bytes| *bytes >= 64 << 10)
        .ok_or("write a whole number with a unit, such as `256Mi`, from 64Ki up")
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for (text, bytes) in [
            ("256Mi", 256 << 20),
            (" 1 GiB\r\n", 1 << 30),
            ("5m", 5_000_000),
            ("65536", 65536),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text:?}");
        }
        for text in [
            "",
            "0",
            "1Ki",
            "Mi",
            "1.5Gi",
            "-1Gi",
            "10%",
            "99999999999999999Gi",
        ] {
            assert!(parse_size(text).is_err(), "{text:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::default() })]

        #[test]
        fn a_size_never_overflows_or_falls_below_the_least(text in "[0-9]{0,21} ?[kMGé]?i?B?") {
            let number = text.trim_end_matches(|c: char| !c.is_ascii_digit()).parse::<u64>().unwrap_or(u64::MAX);
            prop_assert!(parse_size(&text).ok().is_none_or(|bytes| bytes >= number.max(64 << 10)));
        }
    }
}
