//! OpenSSL, as a judge and a source of CAs that owes nothing to Keyrail's code.

use std::{fs, path::Path, process::Command};

use anyhow::Result;

use crate::process::output;

/// Runs `openssl` in `directory`, with `arguments` split at spaces.
pub fn run(directory: &Path, arguments: &str) -> Result<String> {
    output(
        Command::new("openssl")
            .current_dir(directory)
            .args(arguments.split_whitespace()),
    )
}

/// Whether a client that trusts `cas` would accept `chain`. Both are PEM.
pub fn verify(chain: &str, cas: &str) -> Result<()> {
    let directory = tempfile::tempdir()?;
    fs::write(directory.path().join("chain"), chain)?;
    fs::write(directory.path().join("cas"), cas)?;
    run(
        directory.path(),
        "verify -CAfile cas -untrusted chain chain",
    )
    .map(drop)
}

/// A CA as a user would bring it.
#[derive(Clone)]
pub struct Ca {
    pub certificate: String,
    pub key: String,
}

impl Ca {
    pub fn new(name: &str, days: u32) -> Self {
        Self::with(
            &format!("-newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN={name} -days {days}"),
            None,
        )
    }

    /// From arguments of `openssl req`. It is self-signed, unless it has a `parent`.
    pub fn with(arguments: &str, parent: Option<&Self>) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let file = |name| directory.path().join(name);
        let signed_by = parent.map_or("", |parent| {
            fs::write(file("parent.crt"), &parent.certificate).unwrap();
            fs::write(file("parent.key"), &parent.key).unwrap();
            "-CA parent.crt -CAkey parent.key"
        });
        let request = "req -x509 -config /dev/null -nodes -keyout key -out crt -addext basicConstraints=critical,CA:TRUE";
        run(
            directory.path(),
            &format!("{request} -addext keyUsage=keyCertSign {signed_by} {arguments}"),
        )
        .unwrap();
        Self {
            certificate: fs::read_to_string(file("crt")).unwrap(),
            key: fs::read_to_string(file("key")).unwrap(),
        }
    }
}
