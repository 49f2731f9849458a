//! What can go wrong with Vault, each with its fix.

use std::time::Duration;

use http::StatusCode;
use jiff::Timestamp;
use keyrail_volume::{Notice, Reason, duration::Spelled};

use super::{Intermediate, Vault};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    ReadIssuer,
    LogIn,
    Sign,
}

#[derive(Debug, PartialEq)]
pub enum Fault {
    Unreachable(String),
    Sealed,
    Standby,
    /// With Vault's own words.
    Refused(Step, StatusCode, String),
    /// It answered, with something that cannot be used.
    Unusable(String),
    /// It has ignored a parameter, with this warning.
    Unsupported(String),
    NoToken(String),
    /// The intermediate is good, but lasts only this long.
    Capped(Duration),
    /// The intermediate is good, but no successor can outlast this time.
    SignerEnding(Timestamp),
}

impl Fault {
    /// What an error means, given the status of `sys/health`. A standby with no leader answers
    /// 500, as a missing issuer does.
    pub fn of(step: Step, status: StatusCode, said: String, health: Option<StatusCode>) -> Self {
        let is_servers = status.is_server_error();
        match health.map(|it| it.as_u16()) {
            _ if status.is_redirection() => Self::Standby,
            Some(501 | 503) if is_servers => Self::Sealed,
            Some(429 | 472..=474) if is_servers && !said.contains("issuer") => Self::Standby,
            _ => Self::Refused(step, status, said),
        }
    }

    /// Whether another token might have got further.
    pub fn is_about_the_token(&self) -> bool {
        match self {
            Self::Refused(Step::LogIn, status, _) => is_denial(*status),
            other => matches!(other, Self::NoToken(_)),
        }
    }

    /// Why an intermediate is shorter than the class wants, if it is.
    pub fn of_short(intermediate: &Intermediate) -> Option<Self> {
        match (intermediate.is_capped, intermediate.is_signer_ending) {
            (true, _) => Some(Self::Capped(intermediate.lifetime)),
            (_, true) => Some(Self::SignerEnding(intermediate.authority.expiry())),
            _ => None,
        }
    }

    pub fn explain(&self, vault: &Vault) -> Notice {
        let Vault {
            auth_mount,
            pki_mount,
            issuer,
            ..
        } = vault;
        let (role, audience) = (&vault.spec.role, vault.spec.audience());
        let (reason, what) = match self {
            Self::Unreachable(cause) => (
                Reason::VaultUnreachable,
                format!("cannot be reached ({cause}): check ca.vault.address, ca.vault.serverCa and the network"),
            ),
            Self::Sealed => (
                Reason::VaultSealed,
                "is sealed: unseal it, with `vault operator unseal`".to_owned(),
            ),
            Self::Standby => (
                Reason::VaultStandby,
                "is a standby that does not pass requests on: give ca.vault.address the active node's Service, or restore Vault's quorum".to_owned(),
            ),
            Self::Refused(Step::LogIn, status, said) if is_denial(*status) => (
                Reason::VaultForbidden,
                format!(
                    "refuses the login as role {role:?} at auth/{auth_mount} ({said}): bind that role to the issuer's ServiceAccount \
                     and the audience {audience}, and give the auth method a token with which to review others. If the method is mounted elsewhere, correct ca.vault.authMount"
                ),
            ),
            Self::Refused(Step::Sign, StatusCode::FORBIDDEN, said) => (
                Reason::VaultForbidden,
                format!("does not let role {role:?} sign ({said}): give it `update` on {pki_mount}/issuer/+/sign-intermediate, with the parameters that Keyrail's manual lists"),
            ),
            Self::Refused(Step::ReadIssuer, status, said) if *status != StatusCode::TOO_MANY_REQUESTS => (
                Reason::VaultRefused,
                format!("has no issuer {issuer} at {pki_mount} ({said}): make a root there, or correct ca.vault.pkiMount and ca.vault.issuer. The first is only the mount, with no /sign/<role>"),
            ),
            Self::Refused(_, status, said) => (
                Reason::VaultRefused,
                format!("answers {status} ({said}): see its log"),
            ),
            Self::Unusable(what) => (Reason::VaultRefused, what.clone()),
            Self::Unsupported(warning) => (
                Reason::VaultUnsupported,
                format!("lacks a feature ({warning}): remove that constraint from the class, or upgrade it. OpenBao has only permittedDnsDomains"),
            ),
            Self::NoToken(cause) => (
                Reason::VaultForbidden,
                format!("gets no token from the issuer ({cause}): apply Keyrail's manifests again"),
            ),
            Self::SignerEnding(end) => (
                Reason::VaultIssuerExpiring,
                format!("signs with an issuer that expires at {end:.0}: make its successor the issuer {issuer} at {pki_mount}"),
            ),
            Self::Capped(lifetime) => (
                Reason::VaultLifetimeCapped,
                format!(
                    "cuts intermediates to {}: run `vault secrets tune -max-lease-ttl={}s {pki_mount}`, or lower ca.vault.intermediateLifetime",
                    Spelled(*lifetime),
                    vault.lifetime.as_secs()
                ),
            ),
        };
        Notice::new(reason, format_args!("{vault} {what}"))
    }
}

/// An unknown role is a 400.
fn is_denial(status: StatusCode) -> bool {
    [
        StatusCode::BAD_REQUEST,
        StatusCode::UNAUTHORIZED,
        StatusCode::FORBIDDEN,
    ]
    .contains(&status)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The texts are those of Vault 2.0.
    #[test]
    fn health_tells_a_server_that_is_out_from_a_request_that_is_wrong() {
        let code = |code| StatusCode::from_u16(code).unwrap();
        for (status, said, health, expected) in [
            (503, "Vault is sealed", Some(503), "Sealed"),
            (503, "Vault is sealed", Some(501), "Sealed"),
            (
                500,
                "local node not active but active cluster node not found",
                Some(429),
                "Standby",
            ),
            (307, "", None, "Standby"),
            (
                500,
                "no default issuer currently configured",
                Some(200),
                "Refused",
            ),
            // A standby that passes requests on.
            (
                500,
                "unable to find PKI issuer for reference: x",
                Some(429),
                "Refused",
            ),
            (403, "permission denied", Some(429), "Refused"),
            (502, "", Some(502), "Refused"),
        ] {
            let fault = Fault::of(
                Step::ReadIssuer,
                code(status),
                said.to_owned(),
                health.map(code),
            );
            assert!(
                format!("{fault:?}").starts_with(expected),
                "{fault:?} for {status} {said}"
            );
        }
    }
}
