//! An admission webhook for the `trust` tests, on port 8443, with its certificate in `/tls`.
//!
//! It refuses everything, and says which CA signed the certificate that it showed. Each call has a
//! connection of its own, so the API server verifies every time.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::Arc,
    thread,
};

use anyhow::{Context, Result};
use keyrail_pki::Certificate;
use rustls::{
    ServerConfig, ServerConnection, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde_json::{Value, json};

fn main() -> Result<()> {
    for stream in TcpListener::bind("0.0.0.0:8443")?.incoming() {
        let stream = stream?;
        thread::spawn(|| answer(stream).inspect_err(|error| eprintln!("{error:#}")));
    }
    Ok(())
}

/// The chain and its key, from one version of the volume.
fn files() -> std::io::Result<(Vec<u8>, Vec<u8>)> {
    let directory = fs::canonicalize("/tls/..data")?;
    Ok((
        fs::read(directory.join("tls.crt"))?,
        fs::read(directory.join("tls.key"))?,
    ))
}

fn answer(stream: TcpStream) -> Result<()> {
    // A renewal may remove that version meanwhile.
    let (chain, key) = files().or_else(|_| files())?;
    let provider = rustls::crypto::aws_lc_rs::default_provider();
    let config = ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(
            CertificateDer::pem_slice_iter(&chain).collect::<Result<_, _>>()?,
            PrivateKeyDer::from_pem_slice(&key)?,
        )?;
    let mut tls = StreamOwned::new(ServerConnection::new(Arc::new(config))?, stream);
    let review = read_body(BufReader::new(&mut tls))?;

    let signer = Certificate::from_pem(&chain)?
        .authority_key_id()
        .context("it names no CA")?;
    let status = json!({"message": format!("signed by {signer}")});
    let response = json!({"uid": review["request"]["uid"], "allowed": false, "status": status});
    let body =
        json!({"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response})
            .to_string();
    let head = "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nConnection: close";
    write!(
        tls,
        "{head}\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )?;
    tls.conn.send_close_notify();
    Ok(tls.flush()?)
}

fn read_body(mut request: impl BufRead) -> Result<Value> {
    let mut length = 0;
    for line in request.by_ref().lines() {
        let line = line?.to_ascii_lowercase();
        match line.strip_prefix("content-length:") {
            Some(number) => length = number.trim().parse()?,
            None if line.is_empty() => break,
            None => {}
        }
    }
    Ok(serde_json::from_reader(request.take(length))?)
}
