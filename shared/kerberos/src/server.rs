use std::{fmt, net::Ipv6Addr, num::NonZeroU16, str::FromStr};

use serde::{Deserialize, Serialize};

/// A host with an optional port, spelt as `krb5.conf` and URLs want it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Server(String);

/// A text that is not a host with an optional port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "write a host name or IP address with an optional port, such as `kdc.example.com` or `[2001:db8::1]:88`"
)]
pub struct BadServer;

impl FromStr for Server {
    type Err = BadServer;

    fn from_str(text: &str) -> Result<Self, BadServer> {
        let text = crate::trim(text);
        if let Some(host) = ipv6(text) {
            return Ok(Self(host));
        }
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) => (
                host,
                format!(":{}", port.parse::<NonZeroU16>().map_err(|_| BadServer)?),
            ),
            None => (text, String::new()),
        };
        let name = host.strip_suffix('.').unwrap_or(host);
        let is_label = |label: &str| {
            label.starts_with(|c| c != '-')
                && label
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
        };
        let named = (name.len() <= 253 && name.split('.').all(is_label)).then(|| host.to_owned());
        named
            .or_else(|| ipv6(host).filter(|_| host.starts_with('[')))
            .map(|host| Self(host + &port))
            .ok_or(BadServer)
    }
}

fn ipv6(text: &str) -> Option<String> {
    let bare = text
        .strip_prefix('[')
        .and_then(|rest| rest.strip_suffix(']'))
        .unwrap_or(text);
    bare.parse::<Ipv6Addr>().ok().map(|ip| format!("[{ip}]"))
}

impl TryFrom<String> for Server {
    type Error = BadServer;

    fn try_from(text: String) -> Result<Self, BadServer> {
        text.parse()
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn hosts_and_ports_are_read_as_people_type_them() {
        for (typed, read) in [
            ("kdc.example.com", "kdc.example.com"),
            (" kdc.example.com.:88\n", "kdc.example.com.:88"),
            ("192.0.2.1:750", "192.0.2.1:750"),
            ("2001:db8::1", "[2001:db8::1]"),
            ("[2001:DB8::1]:88", "[2001:db8::1]:88"),
        ] {
            assert_eq!(typed.parse(), Ok(Server(read.to_owned())));
            assert_eq!(read.parse(), Ok(Server(read.to_owned())));
        }
        for typed in [
            "",
            ":88",
            "kdc:",
            "kdc:0",
            "kdc:65536",
            "-s",
            "a b",
            "a,b",
            "a..b",
            "ldaps://dc",
            "a\nb = c",
        ] {
            assert_eq!(typed.parse::<Server>(), Err(BadServer), "{typed:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::default() })]

        #[test]
        fn a_server_is_one_word_that_reads_back_the_same(text in r"[a1:.\[\] \n=é-]{0,8}") {
            if let Ok(server) = text.parse::<Server>() {
                prop_assert!(!server.0.contains([' ', '\n', '=']));
                prop_assert_eq!(server.0.parse(), Ok(server.clone()));
            }
        }
    }
}
