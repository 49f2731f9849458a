use std::{path::PathBuf, time::Duration};

use clap::builder::BoolishValueParser;
use keyrail_bus::BusFlags;
use keyrail_runtime::ServerFlags;
use keyrail_volume::{ObjectName, duration};

use crate::{store::Backing, target::KubeletDir};

#[derive(clap::Parser)]
#[command(version, about)]
pub struct Flags {
    /// This node's name [default: that of the Node labelled with the host name]
    #[arg(long, env = "KEYRAIL_NODE_NAME", value_parser = ObjectName::typed)]
    pub node_name: Option<ObjectName>,

    /// The `kubernetes.io/hostname` to look for when there is no --node-name [default: the system's host name]
    #[arg(long, env = "KEYRAIL_HOST_NAME", value_parser = ObjectName::typed)]
    pub host_name: Option<ObjectName>,

    /// The kubelet's root directory, which must have the same path here as on the host
    #[arg(long, env = "KEYRAIL_KUBELET_DIR", default_value = "/var/lib/kubelet")]
    pub kubelet_dir: KubeletDir,

    /// Mount nothing, and write volumes to the node's disk
    #[arg(long, env = "KEYRAIL_UNPRIVILEGED", value_parser = BoolishValueParser::new())]
    unprivileged: bool,

    /// The most that one volume may hold, with what its Pod adds
    #[arg(long, env = "KEYRAIL_VOLUME_SIZE_LIMIT", default_value = "256Mi", value_parser = parse_size)]
    volume_size_limit: u64,

    /// The ServiceAccount token that proves this node's name to the issuer
    #[arg(
        long,
        env = "KEYRAIL_TOKEN_FILE",
        default_value = "/var/run/keyrail/token/token"
    )]
    pub token_file: PathBuf,

    /// How many RSA keys of each length in use to make ahead of need, at the lowest priority. With 0, no certificate is fetched ahead either
    #[arg(long, env = "KEYRAIL_READY_KEYS", default_value_t = 128, value_parser = clap::value_parser!(u16).range(..=4096))]
    pub ready_keys: u16,

    /// How often each volume is compared with its source, in case news of a change was lost
    #[arg(long, env = "KEYRAIL_CHECK_EVERY", default_value = "5m", value_parser = parse_interval)]
    pub check_every: Duration,

    #[command(flatten)]
    pub outside: crate::outside::OutsideFlags,
    #[command(flatten)]
    pub bus: BusFlags,
    #[command(flatten)]
    pub server: ServerFlags,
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
