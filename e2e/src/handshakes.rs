//! OpenSSL Pods that make one mutual TLS connection after another, and log how each went.

use std::fs;

use serde_json::Value;

use crate::{Options, PodSpec, Sandbox, Starts, text, until};

const TLS: &str =
    "-cert tls.crt -cert_chain tls.crt -key tls.key -CAfile ca.crt -verify_return_error";

pub struct Handshakes {
    pub server: Value,
    logs: Starts,
}

impl Handshakes {
    /// The name of the client that `start` runs.
    pub const RELOADING: &str = "reloading";

    /// Starts the server, and a client that reads its files anew for each connection.
    pub async fn start(sandbox: &Sandbox, options: Options<'_>) -> Self {
        Self::between(sandbox, |server| server.inline("tls", options), options).await
    }

    /// The same, where `with_volume` gives the server another volume `tls` than the client's.
    pub async fn between(
        sandbox: &Sandbox,
        with_volume: impl Fn(PodSpec) -> PodSpec,
        options: Options<'_>,
    ) -> Self {
        // A new process, and so the files of the moment, for each connection. Two that shared a log
        // would tear its lines.
        let serve = format!(
            "cd -P /tls/..data; timeout 3 openssl s_server -accept $1 -naccept 1 -www -Verify 2 {TLS}"
        );
        let script = format!(
            "serve() {{ while :; do ({serve} || :) >/dev/null 2>>/host/server-$1; done; }}; serve 8001 & serve 8002"
        );
        let logs = Starts::new();
        let server = PodSpec::new("server").sharing(logs.directory());
        let server = sandbox.create(with_volume(server.running(&script))).await;
        let server = sandbox.until_ready(&server).await;
        let handshakes = Self { server, logs };
        let client = handshakes.client(Self::RELOADING, "/tls/..data", 8001, Self::RELOADING);
        sandbox.create(client.inline("tls", options)).await;
        handshakes
    }

    /// A client that keeps the files that it had at its start. It lacks its volume `tls`.
    pub fn client_that_copies(&self, name: &str, log: &str) -> PodSpec {
        self.client(name, "/tmp/at-start", 8002, log)
    }

    fn client(&self, name: &str, files: &str, port: u16, log: &str) -> PodSpec {
        let address = text(&self.server["status"]["podIP"]);
        let call = format!(
            "printf 'GET / HTTP/1.0\\r\\n\\r\\n' | timeout 5 openssl s_client -quiet -connect {address}:{port} {TLS} 2>&1"
        );
        PodSpec::new(name).sharing(self.logs.directory()).running(&format!(
            "cp -rL /tls/ /tmp/at-start; while :; do cd -P {files}; {call} | grep -E '^HTTP|error' >>/host/{log} || :; sleep 0.4; done"
        ))
    }

    fn log(&self, name: &str) -> String {
        fs::read_to_string(self.logs.directory().join(name)).unwrap_or_default()
    }

    pub fn answers(&self, log: &str) -> usize {
        self.log(log).matches("HTTP/1.0 200").count()
    }

    pub async fn until_more_succeed(&self, log: &str) {
        let before = self.answers(log);
        until("more connections", async || self.answers(log) > before + 3).await;
    }

    pub fn assert_none_failed(&self) {
        // Between two server processes a connection is refused or reset, which says nothing of
        // certificates.
        let is_fault = |line: &&str| {
            let words = [
                "verify error",
                "certificate",
                "alert",
                "key values",
                "Could not",
            ];
            words.iter().any(|word| line.contains(word))
                && !line.starts_with("depth")
                && !line.contains("must return a certificate")
        };
        let logs: String = self.logs.so_far().iter().map(|it| self.log(it)).collect();
        assert_eq!(Vec::from_iter(logs.lines().filter(is_fault)), [""; 0]);
    }
}
