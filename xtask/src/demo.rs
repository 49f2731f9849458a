//! `cargo xtask demo`: two Pods talk mutual TLS with the certificates in their volumes.

use anyhow::{Result, bail, ensure};

use crate::cluster::Cluster;
use crate::command::Run;
use crate::kubectl::{Kubectl, is_ready};
use crate::processes::Processes;
use crate::workspace::{Profile, Workspace};
use crate::{deploy, wait};

const NAMESPACE: &str = "keyrail-demo";
const SERVER: &str = "server.keyrail-demo.svc.cluster.local";

pub fn run(workspace: &Workspace) -> Result<()> {
    let cluster = Cluster::of(workspace)?;
    if let Err(reason) = cluster.check_possible() {
        let processes = Processes::start(workspace)?;
        processes
            .command(&workspace.root, processes.binary("process-demo"))?
            .run()?;
        println!(
            "\nLeft out: the kubelet, real Pods and tmpfs mounts.\n\
             They need the dev cluster, and it cannot run here: {reason:#}."
        );
        return Ok(());
    }

    cluster.up(Profile::Debug)?;
    let kubectl = cluster.kubectl()?;
    start_pods(workspace, &kubectl)
        .and_then(|()| show_mutual_tls(&kubectl))
        .and_then(|()| show_refusal(&kubectl))
        .inspect_err(|_| deploy::report(&kubectl, NAMESPACE))?;
    println!(
        "\nThe cluster is still running. Look around, and then stop it:\n  \
         cargo xtask exec -- kubectl get pods -A\n  \
         cargo xtask exec -- kubectl -n {NAMESPACE} exec client -- ls -lL /tls\n  \
         cargo xtask down"
    );
    Ok(())
}

fn start_pods(workspace: &Workspace, kubectl: &Kubectl) -> Result<()> {
    println!("\n1. Starting a server and a client from deploy/demo");
    // Pods of an earlier run would show what an earlier build issued.
    kubectl.read(&[
        "delete",
        "namespace",
        NAMESPACE,
        "--ignore-not-found",
        "--timeout=3m",
    ])?;
    kubectl
        .command(&["apply", "--kustomize"])
        .arg(workspace.root.join("deploy/demo"))
        .read()?;
    for name in ["server", "client"] {
        let pod = wait::until(&format!("the Pod {name}"), || {
            let pod = kubectl.get(&["pod", name, "-n", NAMESPACE])?;
            ensure!(is_ready(&pod), "it is not ready");
            Ok(pod)
        })?;
        let node = pod["spec"]["nodeName"].as_str().unwrap_or_default();
        println!("\n   The {name} runs on {node}. Its volume holds this certificate:");
        let inspect = "openssl x509 -in /tls/tls.crt -noout -issuer -enddate -ext subjectAltName";
        let certificate = kubectl
            .command(&["exec", name, "-n", NAMESPACE, "--"])
            .args(inspect.split(' '))
            .read()?;
        certificate.lines().for_each(|line| println!("     {line}"));
    }
    Ok(())
}

fn show_mutual_tls(kubectl: &Kubectl) -> Result<()> {
    println!("\n2. The client calls {SERVER} with its certificate");
    // A Service starts to work a moment after its Pod is ready.
    let page = wait::until("the server to answer", || {
        match call(kubectl, &["-cert", "/tls/tls.crt", "-key", "/tls/tls.key"]) {
            Err(error) if !is_tls_failure(&error.to_string()) => Err(error),
            answer => Ok(answer),
        }
    })??;
    let Some(names) = verified_client(&page) else {
        bail!("the server did not verify a client certificate; it said:\n{page}");
    };
    println!("   The client verified the server's certificate and its host name.");
    println!("   The server verified the client's certificate, for {names}.");
    Ok(())
}

fn show_refusal(kubectl: &Kubectl) -> Result<()> {
    const ALERT: &str = "alert certificate required";
    println!("\n3. The client calls again, without a certificate");
    match call(kubectl, &[]) {
        Ok(_) => bail!("the server answered a client that has no certificate"),
        Err(error) if error.to_string().contains(ALERT) => {
            println!("   The server refused: {ALERT}.")
        }
        Err(error) => {
            return Err(error.context("the call failed, but not for want of a certificate"));
        }
    }
    Ok(())
}

/// Fetches the server's status page from the client's Pod. Fails unless the server is verified.
fn call(kubectl: &Kubectl, identity: &[&str]) -> Result<String> {
    kubectl
        .command(&[
            "exec", "--stdin", "client", "-n", NAMESPACE, "--", "timeout", "30",
        ])
        .args([
            "openssl",
            "s_client",
            "-quiet",
            "-connect",
            &format!("{SERVER}:8443"),
        ])
        .args([
            "-CAfile",
            "/tls/ca.crt",
            "-verify_return_error",
            "-verify_hostname",
            SERVER,
        ])
        .args(identity)
        .feed(b"GET / HTTP/1.0\r\n\r\n")
}

fn is_tls_failure(message: &str) -> bool {
    message.contains("SSL routines")
}

/// The client's names, if the status page of `openssl s_server -www` says that it was verified.
fn verified_client(page: &str) -> Option<&str> {
    let (session, certificate) = page.split_once("\nClient certificate\n")?;
    let (_, names) = certificate.split_once("Subject Alternative Name:")?;
    names
        .lines()
        .nth(1)
        .map(str::trim)
        .filter(|_| session.contains("Verify return code: 0 (ok)"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn client_counts_only_when_present_and_verified() {
        let certificate =
            "Client certificate\n X509v3 Subject Alternative Name: critical\n  DNS:c\n";
        let page = |code, rest| format!("Verify return code: {code}\n---\n{rest}");
        assert_eq!(verified_client(&page("0 (ok)", certificate)), Some("DNS:c"));
        assert_eq!(
            verified_client(&page("18 (self-signed)", certificate)),
            None
        );
        assert_eq!(
            verified_client(&page("0 (ok)", "no client certificate available\n")),
            None
        );
    }
}
