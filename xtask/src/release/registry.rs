//! The name of a registry, as people type it.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};

#[derive(Clone, Debug)]
pub struct Registry {
    /// A host, perhaps with a port and a path.
    prefix: String,
    pub is_plain_http: bool,
}

impl Registry {
    /// With its port, as `docker login` takes it.
    pub fn host(&self) -> &str {
        self.prefix.split('/').next().unwrap_or_default()
    }
}

impl FromStr for Registry {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let (scheme, rest) = text.split_once("://").unwrap_or(("", text));
        let mut parts = rest.trim_end_matches('/').split('/');
        let authority = parts.next().unwrap_or_default().to_ascii_lowercase();
        let host = parse_host(&authority)?;
        let mut prefix = authority.clone();
        for part in parts {
            ensure!(
                is_path_component(part),
                "`{part}` cannot be part of an image's name: use lowercase letters and digits, \
                 joined by `.`, `_` or `-`, and no tag"
            );
            prefix = format!("{prefix}/{part}");
        }
        let is_loopback =
            host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback());
        let is_plain_http = match scheme.to_ascii_lowercase().as_str() {
            "http" => true,
            "https" => false,
            // As Docker and containerd assume.
            "" | "docker" | "oci" => is_loopback,
            _ => bail!("a registry is not reached by {scheme}://; leave that out"),
        };
        Ok(Self {
            prefix,
            is_plain_http,
        })
    }
}

impl fmt::Display for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.prefix)
    }
}

/// Returns the host without its port.
fn parse_host(authority: &str) -> Result<&str> {
    ensure!(
        !authority.contains('@'),
        "leave out the user, and log in with `docker login`"
    );
    let (host, port) = match authority.split_once(':') {
        Some((host, port)) => (host, Some(port)),
        None => (authority, None),
    };
    let is_label = |label: &str| {
        !label.is_empty() && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    };
    ensure!(
        host.split('.').all(is_label),
        "start with a host name or an IPv4 address, as in registry.example:5000/team"
    );
    if let Some(port) = port {
        let number = port.parse::<u16>().ok().filter(|_| !port.starts_with('+'));
        number.with_context(|| format!("`{port}` is not a port; a registry has no tag"))?;
    }
    ensure!(
        port.is_some() || host.contains('.') || host == "localhost",
        "nodes would take `{host}` for an account on Docker Hub: give the registry's full host \
         name, or its port"
    );
    Ok(host)
}

fn is_path_component(part: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    part.starts_with(is_plain)
        && part.ends_with(is_plain)
        && part.chars().all(|c| is_plain(c) || "._-".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_a_registry_give_the_clean_form() {
        for (text, prefix, is_plain_http) in [
            ("r.example", "r.example", false),
            (" https://R.Example/ ", "r.example", false),
            ("oci://r.example/a/b-c//", "r.example/a/b-c", false),
            ("http://r.example:5000", "r.example:5000", true),
            ("registry:5000", "registry:5000", false),
            ("localhost", "localhost", true),
            ("127.0.0.1:5000/team", "127.0.0.1:5000/team", true),
            ("https://localhost:5000", "localhost:5000", false),
            ("localhost.example", "localhost.example", false),
        ] {
            let registry: Registry = text.parse().unwrap();
            assert_eq!(registry.to_string(), prefix);
            assert_eq!(registry.is_plain_http, is_plain_http, "{text}");
        }
    }

    #[test]
    fn a_name_that_nodes_could_not_pull_from_says_why() {
        for (text, cause) in [
            ("", "host name"),
            ("r example", "host name"),
            ("team", "Docker Hub"),
            ("r.example:latest", "not a port"),
            ("r.example/Team", "lowercase"),
            ("r.example/team:1", "no tag"),
            ("me@r.example", "docker login"),
            ("ftp://r.example", "ftp://"),
        ] {
            let error = text.parse::<Registry>().unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
