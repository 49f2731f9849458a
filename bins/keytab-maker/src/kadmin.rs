//! Principals in an MIT realm.

use std::process::Output;

use keyrail_kerberos::{Keytab, Principal, Server};
use zeroize::Zeroizing;

use crate::tools::{Failure, MemoryFile, Tools};

const FIX: &str = "check the class's kadminServer, and that kadm5.acl gives adminPrincipal the rights `a` and `e`";

/// The principal's current keys, after creating it if need be. Keys are never changed, so the
/// keytabs of all Pods that share the principal stay valid.
pub async fn keys(
    tools: &Tools<'_>,
    server: &Server,
    principal: &Principal,
) -> Result<Keytab, Failure> {
    let stderr_has =
        |output: &Output, words| String::from_utf8_lossy(&output.stderr).contains(words);
    let failed = match extract(tools, server, principal).await? {
        Ok(keytab) => return Ok(keytab),
        Err(failed) => failed,
    };
    if !stderr_has(&failed, "does not exist") {
        return Err(tools.diagnose(&failed, FIX).await);
    }
    let added = kadmin(
        tools,
        server,
        &["add_principal", "-randkey", &principal.to_string()],
    )
    .await?;
    if added.status.success() {
        tracing::info!(%principal, "created a principal");
    } else if !stderr_has(&added, "already exists") {
        return Err(Failure::refused(&added, FIX));
    }
    extract(tools, server, principal)
        .await?
        .map_err(|failed| Failure::refused(&failed, FIX))
}

/// Exports the keys, or returns kadmin's output if that fails. kadmin exits with success after some
/// failures, so the file is checked too.
async fn extract(
    tools: &Tools<'_>,
    server: &Server,
    principal: &Principal,
) -> Result<Result<Keytab, Output>, Failure> {
    let file = MemoryFile::new(&Keytab::default().to_bytes())?;
    let output = kadmin(
        tools,
        server,
        &[
            "ktadd",
            "-k",
            &file.path(),
            "-norandkey",
            &principal.to_string(),
        ],
    )
    .await?;
    let written = Keytab::parse(&Zeroizing::new(std::fs::read(file.path())?)).ok();
    Ok(written
        .and_then(|keytab| keytab.of(principal))
        .filter(|_| output.status.success())
        .ok_or(output))
}

/// Each word is an argument of its own, so kadmin's command parser never sees it.
async fn kadmin(tools: &Tools<'_>, server: &Server, words: &[&str]) -> Result<Output, Failure> {
    let mut command = tools.command("kadmin");
    command.args([
        "-r",
        &tools.access.realm.to_string(),
        "-s",
        &server.to_string(),
    ]);
    command.args([
        "-p",
        &tools.access.admin.to_string(),
        "-k",
        "-t",
        &tools.admin_keytab.path(),
    ]);
    tools.run(command.args(words)).await
}
