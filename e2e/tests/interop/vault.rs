//! A Vault in development mode.

use std::process::Command;

use keyrail_e2e::{
    eventually, output,
    outside::{Server, free_address, given},
};

pub const ROOT_TOKEN: &str = "root";

pub struct Vault {
    pub url: String,
    _server: Server,
}

impl Vault {
    pub async fn start() -> Self {
        let (address, mut command) = (free_address(), Command::new(given("vault")));
        command.args([
            "server",
            "-dev",
            "-dev-no-store-token",
            "-dev-root-token-id",
            ROOT_TOKEN,
        ]);
        let server = Server::start("vault", command.args(["-dev-listen-address", &address]));
        let vault = Self {
            url: format!("http://{address}"),
            _server: server.listening(&address).await,
        };
        eventually("Vault", async || {
            output(&mut vault.command(&["read", "secret/config"]))
        })
        .await;
        vault
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(given("vault"));
        command
            .args(arguments)
            .env("VAULT_ADDR", &self.url)
            .env("VAULT_TOKEN", ROOT_TOKEN);
        command
    }

    /// Runs the client with `words` split at spaces, and then `more` as they are.
    pub fn run(&self, words: &str, more: &[&str]) {
        output(
            &mut self.command(
                &words
                    .split(' ')
                    .chain(more.iter().copied())
                    .collect::<Vec<_>>(),
            ),
        )
        .unwrap();
    }
}
