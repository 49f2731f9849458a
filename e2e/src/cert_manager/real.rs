//! cert-manager's own controller, for one namespace.

use std::{env, path::Path, process::Command};

use crate::{
    Sandbox,
    kinds::ISSUER,
    output,
    outside::{Server, free_address},
    until,
};

/// `crds` is a file or a folder.
pub async fn define(sandbox: &Sandbox, crds: &str) {
    let apply = ["apply", "--server-side", "--force-conflicts", "-f", crds];
    output(Command::new("kubectl").args(apply)).unwrap();
    let issuers = sandbox.objects(ISSUER);
    until("the CRDs", async || {
        issuers.try_list(&Default::default()).await.is_ok()
    })
    .await;
}

/// Without a `kubeconfig`, it may do everything.
pub fn controller(
    sandbox: &Sandbox,
    program: &str,
    kubeconfig: Option<&Path>,
    flags: &[&str],
) -> Server {
    let mut command = Command::new(program);
    command
        .arg("--kubeconfig")
        .arg(kubeconfig.map_or(env::var_os("KUBECONFIG").unwrap(), Into::into))
        .args(["--leader-elect=false", "--namespace", &sandbox.namespace])
        .args(["--metrics-listen-address", &free_address()])
        .args(["--internal-healthz-listen-address", &free_address()])
        .args(flags);
    Server::start("cert-manager", &mut command)
}
