//! The ServiceAccount token that proves a node's name to Keyrail's servers.

use std::path::PathBuf;

use keyrail_volume::{Notice, Reason};
use secrecy::SecretString;

/// Where the kubelet keeps that token.
#[derive(Clone)]
pub struct TokenFile(pub PathBuf);

impl TokenFile {
    /// Reads the token. Do so for each question, because the kubelet replaces it. It is a small
    /// file in memory.
    pub fn read(&self) -> Result<SecretString, Notice> {
        std::fs::read_to_string(&self.0)
            .map(|token| token.trim().into())
            .map_err(|error| {
                let file = self.0.display();
                Notice::new(
                    Reason::NodeNotAuthenticated,
                    format_args!("the driver cannot read {file} ({error}): check --token-file"),
                )
            })
    }
}
