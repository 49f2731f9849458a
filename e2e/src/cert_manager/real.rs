//! cert-manager's own controller, for one namespace.

use std::{env, os::unix::net::UnixStream, path::Path, process::Command};

use serde_json::{Value, json};

use crate::{
    Sandbox, condition,
    kinds::ISSUER,
    openssl::Ca,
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

/// Its quickest form, with the CA issuer `ca`: no webhook, no limit on its API calls, as many workers as
/// Keyrail's issuer has for a namespace, and only the controllers that sign, and perhaps approve.
pub async fn quickest(sandbox: &Sandbox, program: &str, crds: &str, approves: bool) -> Server {
    define(sandbox, crds).await;
    let approver = if approves {
        ",certificaterequests-approver"
    } else {
        ""
    };
    let controllers = format!("--controllers=issuers,certificaterequests-issuer-ca{approver}");
    let flags = [
        "--kube-api-qps=100000",
        "--kube-api-burst=100000",
        "--concurrent-workers=8",
        &controllers,
    ];
    let (server, ca, issuers) = (
        controller(sandbox, program, None, &flags),
        Ca::new("peer", 365),
        sandbox.objects(ISSUER),
    );
    sandbox
        .put_secret(
            "ca",
            Value::Null,
            json!({"tls.crt": ca.certificate, "tls.key": ca.key}),
        )
        .await;
    issuers
        .create("ca", json!({"spec": {"ca": {"secretName": "ca"}}}))
        .await;
    issuers
        .until("ca", "to be ready", |it| {
            condition(it, "Ready")["status"] == "True"
        })
        .await;
    server
}

/// Its CSI driver, once that listens on `socket`.
pub async fn driver(program: &str, socket: &Path, data: &Path, flags: &[&str]) -> Server {
    let mut command = Command::new(program);
    command.args([
        "--node-id=node1",
        "--endpoint",
        &format!("unix://{}", socket.display()),
    ]);
    // It can list only a relative path, from the root.
    command
        .current_dir("/")
        .arg("--data-root")
        .arg(data.strip_prefix("/").unwrap());
    let server = Server::start("cert-manager-driver", command.args(flags));
    until("its socket", async || UnixStream::connect(socket).is_ok()).await;
    server
}
