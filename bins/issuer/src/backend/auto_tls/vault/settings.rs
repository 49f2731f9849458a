//! A class's `ca.vault`, parsed.

use std::{fmt, time::Duration};

use http::{HeaderValue, Uri, uri::Authority};
use ipnet::IpNet;
use keyrail_api::secret_class as api;
use keyrail_volume::duration::DAY;

use crate::{
    backend::fields::{self, BadClass},
    digest::digest,
    watches::ObjectRef,
};

const LONGEST_INTERMEDIATE: Duration = DAY.saturating_mul(3650);

#[derive(Debug)]
pub struct Vault {
    pub spec: api::Vault,
    /// Stands for the server and mount in the CA Secret. Whoever can write that Secret must not
    /// be able to say where the issuer's token goes.
    pub id: String,
    pub server: Authority,
    pub server_ca: ObjectRef,
    pub namespace: Option<HeaderValue>,
    pub auth_mount: Path,
    pub pki_mount: Path,
    pub issuer: Path,
    pub lifetime: Duration,
    pub ip_ranges: Vec<String>,
}

/// A part of a URL's path that cannot lead anywhere else.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Path(String);

impl TryFrom<String> for Path {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let path = text.trim().trim_matches('/');
        let is_plain = |segment: &str| {
            let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
            !segment.trim_matches('.').is_empty() && segment.chars().all(is_allowed)
        };
        match path.split('/').all(is_plain) {
            true => Ok(Self(path.to_owned())),
            false => Err("use letters, digits, `-`, `_`, `.` and `/`"),
        }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Vault {
    pub fn parse(spec: &api::Vault) -> Result<Self, BadClass> {
        let path = |field, text: &str| {
            Path::try_from(text.to_owned()).map_err(|fix| BadClass::field(field, text, fix))
        };
        let namespace = spec.namespace.as_deref().filter(|it| !it.trim().is_empty());
        let namespace = namespace
            .map(|text| path("ca.vault.namespace", text))
            .transpose()?;
        let (server, pki_mount) = (
            server(&spec.address)?,
            path("ca.vault.pkiMount", &spec.pki_mount)?,
        );
        // `vault auth list` shows the path without this, policies show it with, and cert-manager's
        // `mountPath` has the API's version too.
        let auth_mount = spec.auth_mount.trim().trim_start_matches('/');
        let short = ["auth/", "v1/auth/"]
            .iter()
            .find_map(|it| auth_mount.strip_prefix(it));
        let auth_mount = short.unwrap_or(auth_mount);
        let range = |text: &String| {
            let fix = "write a range such as 10.0.0.0/8";
            let range = text
                .trim()
                .parse::<IpNet>()
                .map(|it| it.trunc().to_string());
            range.map_err(|_| BadClass::field("ca.vault.permittedIpRanges", text, fix))
        };
        Ok(Self {
            id: digest([
                server.as_str(),
                namespace.as_ref().map_or("", |it| &it.0),
                &pki_mount.0,
            ]),
            server,
            server_ca: fields::trust_root("ca.vault.serverCa", &spec.server_ca)?,
            namespace: namespace.and_then(|it| it.0.parse().ok()),
            auth_mount: path("ca.vault.authMount", auth_mount)?,
            pki_mount,
            issuer: path("ca.vault.issuer", &spec.issuer)?,
            lifetime: lifetime(spec)?,
            ip_ranges: spec
                .permitted_ip_ranges
                .iter()
                .map(range)
                .collect::<Result<_, _>>()?,
            spec: spec.clone(),
        })
    }
}

impl fmt::Display for Vault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Vault at https://{}", self.server)
    }
}

fn server(address: &str) -> Result<Authority, BadClass> {
    const FIELD: &str = "ca.vault.address";
    if address.contains('@') {
        // It is not quoted, since it may hold a password.
        return Err(BadClass::field(FIELD, "…", "leave out the user name"));
    }
    let uri = address.trim().to_ascii_lowercase().parse::<Uri>().ok();
    uri.filter(|uri| uri.scheme_str() == Some("https") && uri.query().is_none())
        .filter(|uri| ["", "/v1"].contains(&uri.path().trim_end_matches('/')))
        .and_then(|uri| uri.authority().cloned())
        .ok_or_else(|| BadClass::field(FIELD, address, "write it as https://HOST:PORT"))
}

fn lifetime(spec: &api::Vault) -> Result<Duration, BadClass> {
    const FIELD: &str = "ca.vault.intermediateLifetime";
    let text = &spec.intermediate_lifetime;
    Some(fields::duration(FIELD, text)?)
        .filter(|it| (api::Vault::SHORTEST_INTERMEDIATE..=LONGEST_INTERMEDIATE).contains(it))
        .ok_or_else(|| BadClass::field(FIELD, text, "allow from 1m to 3650d"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse(field: &str, value: &str) -> Result<Vault, BadClass> {
        let server_ca = json!({"configMap": {"namespace": "ns", "name": "ca"}});
        let mut spec =
            json!({"address": "https://vault:8200", "role": "keyrail", "serverCa": server_ca});
        spec[field] = value.into();
        Vault::parse(&serde_json::from_value(spec).unwrap())
    }

    #[test]
    fn a_mount_is_the_same_however_it_is_typed() {
        let usual = parse("role", "keyrail").unwrap();
        for (field, value) in [
            ("address", " HTTPS://Vault:8200/\n"),
            ("address", "https://vault:8200/v1/"),
            ("pkiMount", "/pki/"),
            ("authMount", "auth/kubernetes/"),
            ("authMount", "/v1/auth/kubernetes"),
            ("namespace", " "),
        ] {
            let typed = parse(field, value).unwrap();
            assert_eq!(typed.spec.audience(), "vault.keyrail.dev/vault:8200");
            assert_eq!(
                (&typed.id, &typed.auth_mount),
                (&usual.id, &usual.auth_mount),
                "{value}"
            );
        }
        assert_ne!(parse("pkiMount", "team/pki").unwrap().id, usual.id);
        assert_ne!(parse("namespace", "team").unwrap().id, usual.id);
    }

    #[test]
    fn no_field_can_lead_to_another_path_or_to_plain_http() {
        for (field, value) in [
            ("address", "http://vault:8200"),
            ("address", "vault:8200"),
            ("address", "https://vault:8200/ui/vault"),
            ("address", "https://root:hunter2@vault"),
            ("pkiMount", "pki/../sys"),
            ("pkiMount", ""),
            ("issuer", "default?help=1"),
            ("authMount", "a%2fb"),
            ("namespace", "a\r\nX-Vault-Token: b"),
            ("intermediateLifetime", "30s"),
        ] {
            let fault = parse(field, value).unwrap_err().to_string();
            assert!(
                fault.starts_with(&format!("ca.vault.{field} is")),
                "{fault}"
            );
            assert!(!fault.contains("hunter2"));
        }
    }
}
