//! The directory in which a running cluster keeps its configuration, credentials and logs.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::files;
use crate::kubectl::Kubectl;
use crate::tools::Tools;

const PROXY_VARIABLES: [&str; 3] = ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"];

#[derive(Clone)]
pub struct State {
    pub dir: PathBuf,
    pub tools: Tools,
}

impl State {
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    /// A path as text, for a flag or a configuration file.
    pub fn text(&self, name: &str) -> String {
        self.path(name).display().to_string()
    }

    /// Writes a file, and returns its path as text.
    pub fn write(&self, name: &str, content: impl ToString) -> Result<String> {
        files::write(&self.path(name), content.to_string())?;
        Ok(self.text(name))
    }

    pub fn log(&self, process: &str) -> PathBuf {
        self.path(&format!("logs/{process}.log"))
    }

    /// The end of a process's log, for an error message.
    pub fn log_tail(&self, process: &str) -> String {
        let path = self.log(process);
        let log = files::read_text(&path).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        format!(
            "{} ends:\n{}",
            path.display(),
            lines[lines.len().saturating_sub(15)..].join("\n")
        )
    }

    pub fn pid_file(&self, process: &str) -> PathBuf {
        self.path(&format!("pids/{process}.pid"))
    }

    pub fn kubeconfig(&self, user: &str) -> PathBuf {
        self.path(&format!("kubeconfigs/{user}.json"))
    }

    /// kubectl as the administrator, for a caller that is on the API server's network.
    pub fn kubectl(&self) -> Kubectl {
        Kubectl::new(self, Vec::new())
    }

    /// Gives `command` what users and tests are promised: tools, our binaries and admin rights.
    pub fn equip(&self, command: &mut Command, binaries: &Path, mode: &str) -> Result<()> {
        without_proxies(command)
            .envs(self.tools.library_env())
            .env("PATH", self.tools.search_path(Some(binaries))?)
            .env("KUBECONFIG", self.kubeconfig("admin"))
            .env("KUBECACHEDIR", self.path("kubectl-cache"))
            .env("KEYRAIL_E2E_UNPACKED", self.tools.unpacked())
            .env("KEYRAIL_E2E_PYTHONPATH", self.tools.python_libraries())
            .env("KEYRAIL_E2E_MODE", mode)
            .env("KEYRAIL_E2E_STATE", &self.dir);
        Ok(())
    }
}

/// No proxy can reach a dev cluster, nor be reached from one.
pub fn without_proxies(command: &mut Command) -> &mut Command {
    for name in PROXY_VARIABLES {
        command.env_remove(name).env_remove(name.to_lowercase());
    }
    command
}
