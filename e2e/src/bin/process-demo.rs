//! The demo for machines that cannot run a kubelet: it makes the kubelet's calls to csi-node
//! itself.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use keyrail_e2e::{FakeNode, PodSpec, Sandbox, Volume};

#[tokio::main]
async fn main() -> Result<()> {
    let sandbox = Sandbox::new().await;
    let node = FakeNode::start(&sandbox.cluster).await;
    println!("\n1. Asking csi-node for the volumes of two Pods");
    let mount = async |name: &str| {
        let pod = PodSpec::new(name)
            .on(&node.name)
            .inline("tls", &[("scope", &format!("service={name}"))]);
        let volume = node
            .mount(&sandbox.create(pod).await, "tls")
            .publish()
            .await;
        println!(
            "   The {name}'s volume holds a certificate for {}.",
            volume.names().join(", ")
        );
        volume
    };
    let (server, client) = (mount("server").await, mount("client").await);

    println!("\n2. Two OpenSSL processes talk mutual TLS with those files");
    let page = talk(
        &server,
        &client,
        &format!("server.{}.svc.cluster.local", sandbox.namespace),
    )?;
    ensure!(
        page.contains(&sandbox.service_name("client")),
        "the server saw no client certificate; it said:\n{page}"
    );
    println!(
        "   The client verified the server's certificate and its host name, and the server the client's."
    );
    Ok(())
}

fn talk(server: &Volume, client: &Volume, server_name: &str) -> Result<String> {
    let openssl = |volume: &Volume, arguments: &str| {
        let mut command = Command::new("openssl");
        command.current_dir(&volume.0).args(arguments.split(' '));
        command.args([
            "-cert=tls.crt",
            "-key=tls.key",
            "-CAfile=ca.crt",
            "-verify_return_error",
        ]);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
    };
    let mut serving = openssl(
        server,
        "s_server -accept=127.0.0.1:0 -naccept=1 -www -Verify=2",
    )?;
    let mut said = BufReader::new(serving.stdout.take().context("no output")?)
        .lines()
        .map_while(Result::ok);
    let page = said
        .find_map(|line| line.strip_prefix("ACCEPT ").map(str::to_owned))
        .context("no server")
        .and_then(|address| {
            let mut calling = openssl(
                client,
                &format!("s_client -quiet -connect={address} -verify_hostname={server_name}"),
            )?;
            calling
                .stdin
                .take()
                .context("no input")?
                .write_all(b"GET / HTTP/1.0\r\n\r\n")?;
            Ok(String::from_utf8(calling.wait_with_output()?.stdout)?)
        });
    serving.kill()?;
    serving.wait()?;
    page
}
