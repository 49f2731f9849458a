//! The tokens with which the issuer logs in. A Vault could show the one that it gets to another, so
//! each server has an audience of its own.

use std::path::PathBuf;

use k8s_openapi::api::{
    authentication::v1::{TokenRequest, TokenRequestSpec},
    core::v1::ServiceAccount,
};
use keyrail_kube::call;
use keyrail_volume::ObjectName;
use kube::{Api, Client, api::PostParams};
use secrecy::SecretString;

use super::{Vault, fault::Fault};

/// The least that Kubernetes allows.
const LIFETIME_SECONDS: i64 = 600;

#[derive(clap::Args)]
#[command(next_help_heading = "Vault")]
pub struct TokenFlags {
    /// The issuer's own ServiceAccount, as which it logs in to Vault
    #[arg(long, env = "KEYRAIL_SERVICE_ACCOUNT", default_value = "issuer", value_parser = ObjectName::typed)]
    service_account: ObjectName,

    /// A token for the audience vault.keyrail.dev. It is tried only while all classes name one server
    #[arg(
        long,
        env = "KEYRAIL_VAULT_TOKEN_FILE",
        default_value = "/var/run/keyrail/vault/token"
    )]
    vault_token_file: PathBuf,
}

pub struct Tokens {
    accounts: Api<ServiceAccount>,
    flags: TokenFlags,
}

impl Tokens {
    pub fn new(client: &Client, namespace: &str, flags: TokenFlags) -> Self {
        let accounts = Api::namespaced(client.clone(), namespace);
        Self { accounts, flags }
    }

    /// A token that only `vault` accepts.
    pub async fn own(&self, vault: &Vault) -> Result<SecretString, Fault> {
        let request = TokenRequest {
            spec: TokenRequestSpec {
                audiences: vec![vault.spec.audience()],
                expiration_seconds: Some(LIFETIME_SECONDS),
                ..TokenRequestSpec::default()
            },
            ..TokenRequest::default()
        };
        let (name, params) = (self.flags.service_account.as_str(), PostParams::default());
        let answer = call(self.accounts.create_token_request(name, &params, &request)).await;
        let answer = answer.map_err(|error| Fault::NoToken(error.to_string()))?;
        let token = answer.status.map(|it| it.token.into());
        token.ok_or_else(|| Fault::NoToken("the API server has sent none".to_owned()))
    }

    /// The token whose audience names no server.
    pub async fn common(&self) -> Option<SecretString> {
        let text = tokio::fs::read_to_string(&self.flags.vault_token_file).await;
        text.ok().map(|it| it.trim().into())
    }
}
