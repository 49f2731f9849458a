//! A real SPIRE, in its quickest form: SQLite, keys in memory, and the `unix` attestor.

use std::{fs, path::PathBuf, process::Command};

use anyhow::Result;
use tempfile::TempDir;

use crate::{
    eventually, output,
    outside::{Server, free_port},
};

pub const DOMAIN: &str = "spire.example";

pub struct Spire {
    _server: Server,
    program: String,
    port: String,
    /// Its commands run here.
    pub directory: TempDir,
}

impl Spire {
    /// `more` goes into the server's settings.
    pub async fn start(program: &str, more: &str) -> Self {
        let (directory, port) = (tempfile::tempdir().unwrap(), free_port());
        let home = directory.path().display();
        let config = format!(
            r#"server {{
                bind_address = "127.0.0.1"
                bind_port = {port}
                socket_path = "{home}/api.sock"
                data_dir = "{home}"
                trust_domain = "{DOMAIN}"
                {more}
            }}
            plugins {{
                DataStore "sql" {{ plugin_data {{ database_type = "sqlite3" connection_string = "{home}/db" }} }}
                KeyManager "memory" {{}}
                NodeAttestor "join_token" {{}}
            }}"#
        );
        fs::write(directory.path().join("server.conf"), config).unwrap();
        let mut command = Command::new(program);
        command
            .current_dir(&directory)
            .args(["run", "-config", "server.conf"]);
        let spire = Self {
            _server: Server::start("spire-server", &mut command),
            program: program.to_owned(),
            port,
            directory,
        };
        eventually("SPIRE's API", async || spire.try_run("healthcheck")).await;
        spire
    }

    /// Starts an agent that gives this user an identity, and returns it with its socket's directory.
    pub fn agent(&self, program: &str) -> (Server, PathBuf) {
        let (home, port) = (self.directory.path().join("agent"), &self.port);
        let (token, user) = (
            self.run("token generate"),
            rustix::process::getuid().as_raw(),
        );
        let token = token.split_whitespace().nth(1).unwrap();
        let parent = format!("spiffe://{DOMAIN}/spire/agent/join_token/{token}");
        self.run(&format!("entry create -parentID {parent} -spiffeID spiffe://{DOMAIN}/web -selector unix:uid:{user}"));
        fs::create_dir(&home).unwrap();
        fs::write(home.join("ca.crt"), self.run("bundle show")).unwrap();
        let config = format!(
            r#"agent {{
                server_address = "127.0.0.1"
                server_port = {port}
                socket_path = "{}/spire-agent.sock"
                data_dir = "."
                trust_bundle_path = "ca.crt"
                trust_domain = "{DOMAIN}"
            }}
            plugins {{
                KeyManager "memory" {{}}
                NodeAttestor "join_token" {{}}
                WorkloadAttestor "unix" {{}}
            }}"#,
            home.display()
        );
        fs::write(home.join("agent.conf"), config).unwrap();
        let mut command = Command::new(program);
        command
            .current_dir(&home)
            .args(["run", "-config", "agent.conf", "-joinToken", token]);
        (Server::start("spire-agent", &mut command), home)
    }

    fn try_run(&self, arguments: &str) -> Result<String> {
        let mut command = Command::new(&self.program);
        command
            .current_dir(&self.directory)
            .args(arguments.split_whitespace());
        output(
            command
                .arg("-socketPath")
                .arg(self.directory.path().join("api.sock")),
        )
    }

    pub fn run(&self, arguments: &str) -> String {
        self.try_run(arguments).unwrap()
    }
}
