//! The cluster's own certificates and kubeconfigs.
//!
//! The openssl program makes them: a crypto library would add minutes to xtask's first build.

use std::net::SocketAddrV4;
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};

use crate::command::Run;
use crate::files;
use crate::state::State;

pub struct Credentials<'a> {
    pub state: &'a State,
    pub api: SocketAddrV4,
}

impl Credentials<'_> {
    /// Makes the CA, and the key that signs ServiceAccount tokens.
    pub fn create_authority(&self) -> Result<()> {
        files::create_dir(&self.state.path("pki"))?;
        self.new_certificate("ca", "/CN=keyrail-dev-cluster")
            .args(["-addext", "basicConstraints=critical,CA:TRUE"])
            .args(["-addext", "keyUsage=critical,keyCertSign"])
            .read()?;
        self.openssl()
            .args(["ecparam", "-genkey", "-noout", "-name", "prime256v1"])
            .args(["-out", "service-accounts.key"])
            .read()?;
        Ok(())
    }

    /// Writes `pki/<name>.crt` and `.key`. With `server_names`, they can also serve.
    pub fn issue(&self, name: &str, subject: &str, server_names: Option<&str>) -> Result<()> {
        let mut openssl = self.new_certificate(name, subject);
        openssl.args(["-CA", "ca.crt", "-CAkey", "ca.key"]);
        match server_names {
            Some(names) => openssl
                .args(["-addext", "extendedKeyUsage=clientAuth,serverAuth"])
                .args(["-addext", &format!("subjectAltName={names}")]),
            None => openssl.args(["-addext", "extendedKeyUsage=clientAuth"]),
        };
        openssl.read().map(drop)
    }

    /// Issues a certificate, and writes a kubeconfig that uses it.
    pub fn add_user(&self, name: &str, subject: &str, server_names: Option<&str>) -> Result<()> {
        self.issue(name, subject, server_names)?;
        let user = json!({
            "client-certificate": self.state.text(&format!("pki/{name}.crt")),
            "client-key": self.state.text(&format!("pki/{name}.key")),
        });
        self.write_kubeconfig(name, "default", &user)
    }

    pub fn write_kubeconfig(&self, name: &str, namespace: &str, user: &Value) -> Result<()> {
        let cluster = json!({
            "server": format!("https://{}", self.api),
            "certificate-authority": self.state.text("pki/ca.crt"),
        });
        let context = json!({ "cluster": "dev", "user": name, "namespace": namespace });
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{ "name": "dev", "cluster": cluster }],
            "users": [{ "name": name, "user": user }],
            "contexts": [{ "name": "dev", "context": context }],
            "current-context": "dev",
        });
        files::write(&self.state.kubeconfig(name), format!("{kubeconfig:#}"))
    }

    fn new_certificate(&self, name: &str, subject: &str) -> Command {
        let mut openssl = self.openssl();
        openssl
            .args(["req", "-x509", "-noenc", "-days", "3650", "-subj", subject])
            .args(["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"])
            .args([
                "-keyout",
                &format!("{name}.key"),
                "-out",
                &format!("{name}.crt"),
            ]);
        openssl
    }

    fn openssl(&self) -> Command {
        let mut openssl = self.state.tools.command("openssl");
        // The usual configuration file would make every certificate a CA.
        openssl
            .env("OPENSSL_CONF", "/dev/null")
            .current_dir(self.state.path("pki"));
        openssl
    }
}
