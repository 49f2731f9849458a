//! The four calls that Keyrail makes to Vault.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, StatusCode};
use keyrail_pki::Certificate;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    Vault,
    fault::{Fault, Step},
    settings::Path,
};
use crate::https::{self, Peer, Unreachable, quote};

/// Room for a chain of a hundred certificates.
const LARGEST_ANSWER: usize = 256 << 10;
/// The pauses, in milliseconds, for a standby that lags.
const CATCH_UP: [u64; 4] = [100, 250, 500, 1000];

/// It follows no redirect, so a token goes only to the address that the class names.
pub struct Client<'a> {
    vault: &'a Vault,
    http: https::Client,
}

/// One of a PKI mount's CAs.
#[derive(Deserialize)]
pub struct Issuer {
    pub issuer_id: Path,
    pub certificate: Certificate,
    /// That certificate, and those above it that Vault knows.
    pub ca_chain: Vec<Certificate>,
}

#[derive(Deserialize)]
struct Answer<T> {
    data: T,
    warnings: Option<Vec<String>>,
}

impl<'a> Client<'a> {
    pub fn new(vault: &'a Vault, server_cas: &[Certificate]) -> Result<Self, Fault> {
        let http = https::Client::new(&Peer::named(Some(server_cas)))?;
        Ok(Self { vault, http })
    }

    /// Vault tells this to anyone, so the issuer logs in only when it needs a signature.
    pub async fn issuer(&self, name: &Path) -> Result<Issuer, Fault> {
        let path = format!("{}/issuer/{name}/json", self.vault.pki_mount);
        let answer: Answer<_> = self.call(Step::ReadIssuer, &path, None, None).await?;
        Ok(answer.data)
    }

    /// Logs in with `jwt`, has `issuer` sign, and logs out.
    pub async fn sign_intermediate(
        &self,
        jwt: &SecretString,
        issuer: &Path,
        request: Value,
    ) -> Result<Certificate, Fault> {
        #[derive(Deserialize)]
        struct Login {
            auth: Auth,
        }
        #[derive(Deserialize)]
        struct Auth {
            client_token: SecretString,
        }
        #[derive(Deserialize)]
        struct Signed {
            certificate: Certificate,
        }

        let path = format!("auth/{}/login", self.vault.auth_mount);
        let login = json!({"role": self.vault.spec.role.trim(), "jwt": jwt.expose_secret()});
        let Login { auth } = self.call(Step::LogIn, &path, None, Some(login)).await?;
        let token = Some(&auth.client_token);
        let path = format!("{}/issuer/{issuer}/sign-intermediate", self.vault.pki_mount);
        let signed = self.call(Step::Sign, &path, token, Some(request)).await;
        // If this fails, the token expires by itself.
        let _ = self
            .send("auth/token/revoke-self", token, Some(json!({})))
            .await;

        let Answer::<Signed> { data, warnings } = signed?;
        // An older server would leave out a name constraint, and only warn.
        match warnings
            .iter()
            .flatten()
            .find(|it| it.contains("unrecognized parameters"))
        {
            None => Ok(data.certificate),
            Some(warning) => Err(Fault::Unsupported(quote(warning))),
        }
    }

    async fn call<T: DeserializeOwned>(
        &self,
        step: Step,
        path: &str,
        token: Option<&SecretString>,
        body: Option<Value>,
    ) -> Result<T, Fault> {
        #[derive(Default, Deserialize)]
        struct Failure {
            errors: Vec<String>,
        }

        let (status, answer) = when_caught_up(|| self.send(path, token, body.clone())).await?;
        if status.is_success() {
            // The parser's error could quote a token.
            return serde_json::from_slice(&answer).map_err(|_| {
                Fault::Unusable(format!(
                    "gives no answer of Vault's to {path}: check ca.vault.address"
                ))
            });
        }
        let Failure { errors } = serde_json::from_slice(&answer).unwrap_or_default();
        let health = self.send("sys/health", None, None).await.ok();
        Err(Fault::of(
            step,
            status,
            quote(&errors.join(" ")),
            health.map(|(status, _)| status),
        ))
    }

    async fn send(
        &self,
        path: &str,
        token: Option<&SecretString>,
        body: Option<Value>,
    ) -> Result<(StatusCode, Bytes), Fault> {
        let mut request = Request::builder()
            .method(if body.is_some() {
                Method::POST
            } else {
                Method::GET
            })
            .uri(format!("https://{}/v1/{path}", self.vault.server))
            // Vault's proxies can be set to ask for this.
            .header("X-Vault-Request", "true");
        if let Some(token) = token {
            request = request.header("X-Vault-Token", token.expose_secret());
        }
        // Only the root namespace has `sys/health`.
        if let Some(namespace) = self
            .vault
            .namespace
            .as_ref()
            .filter(|_| !path.starts_with("sys/"))
        {
            request = request.header("X-Vault-Namespace", namespace);
        }
        let body = body.map(|it| it.to_string()).unwrap_or_default();
        let answer = self.http.send(request, body, LARGEST_ANSWER).await?;
        Ok((answer.status(), answer.into_body()))
    }
}

impl From<Unreachable> for Fault {
    fn from(Unreachable(cause): Unreachable) -> Self {
        Self::Unreachable(cause)
    }
}

/// A standby answers 412 until it has heard of a new token.
async fn when_caught_up<F: Future<Output = Result<(StatusCode, Bytes), Fault>>>(
    send: impl Fn() -> F,
) -> Result<(StatusCode, Bytes), Fault> {
    for pause in CATCH_UP {
        match send().await? {
            (StatusCode::PRECONDITION_FAILED, _) => sleep(Duration::from_millis(pause)).await,
            answer => return Ok(answer),
        }
    }
    send().await
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_standby_that_lags_is_asked_again_and_not_for_ever() {
        for (statuses, expected) in [
            (&[412, 412, 200][..], (200, 3)),
            (&[403, 200], (403, 1)),
            (&[412; 9], (412, 5)),
        ] {
            let calls = Cell::new(0);
            let send = || async {
                let status = statuses[calls.replace(calls.get() + 1)];
                Ok((StatusCode::from_u16(status).unwrap(), Bytes::new()))
            };
            let (status, _) = when_caught_up(send).await.unwrap();
            assert_eq!((status.as_u16(), calls.get()), expected);
        }
    }
}
