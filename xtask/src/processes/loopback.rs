//! Ports and probes on 127.0.0.1.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

/// Ports that are free now. They differ, because each is held until all are chosen.
pub fn free_ports<const N: usize>() -> Result<[u16; N]> {
    let mut held = Vec::new();
    let mut ports = [0; N];
    for port in &mut ports {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("found no free port")?;
        *port = listener.local_addr()?.port();
        held.push(listener);
    }
    Ok(ports)
}

/// Asks a server's `/readyz`. The error says what it is waiting for.
pub fn check_ready(port: u16) -> Result<()> {
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    stream.set_read_timeout(Some(Duration::from_secs(10)))?;
    stream.write_all(b"GET /readyz HTTP/1.0\r\nHost: localhost\r\n\r\n")?;
    let mut response = String::new();
    stream.read_to_string(&mut response)?;
    verdict(&response)
}

fn verdict(response: &str) -> Result<()> {
    let (head, body) = response
        .split_once("\r\n\r\n")
        .context("the answer is not HTTP")?;
    ensure!(
        head.split(' ').nth(1) == Some("200"),
        "/readyz says: {}",
        body.trim()
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pending_reasons_become_the_error() {
        assert!(verdict("HTTP/1.0 200 OK\r\n\r\nok").is_ok());
        let error = verdict("HTTP/1.0 503 Unavailable\r\nA: b\r\n\r\nno bus\n").unwrap_err();
        assert_eq!(error.to_string(), "/readyz says: no bus");
    }
}
