//! Talks to the API server as its administrator.

use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::command::Run;
use crate::state::{State, without_proxies};

pub struct Kubectl {
    state: State,
    launcher: Vec<OsString>,
}

impl Kubectl {
    /// `launcher` is the command line, if one is needed, that enters the API server's network.
    pub fn new(state: &State, launcher: Vec<OsString>) -> Self {
        Self {
            state: state.clone(),
            launcher,
        }
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let kubectl = self.state.tools.path("kubectl");
        let mut command = match self.launcher.split_first() {
            Some((launcher, options)) => {
                let mut command = Command::new(launcher);
                command.args(options).arg(kubectl);
                command
            }
            None => Command::new(kubectl),
        };
        without_proxies(&mut command)
            .env("KUBECONFIG", self.state.kubeconfig("admin"))
            .env("KUBECACHEDIR", self.state.path("kubectl-cache"))
            .args(args);
        command
    }

    pub fn read(&self, args: &[&str]) -> Result<String> {
        self.command(args).read()
    }

    pub fn get(&self, args: &[&str]) -> Result<Value> {
        let json = self
            .command(&["get", "--output=json", "--request-timeout=30s"])
            .args(args)
            .read()?;
        serde_json::from_str(&json).context("kubectl did not print JSON")
    }

    pub fn list(&self, args: &[&str]) -> Result<Vec<Value>> {
        serde_json::from_value(self.get(args)?["items"].take()).context("kubectl printed no list")
    }

    pub fn check_ready(&self) -> Result<()> {
        self.read(&["get", "--raw=/readyz", "--request-timeout=10s"])
            .map(drop)
    }
}

pub fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

pub fn is_ready(object: &Value) -> bool {
    let mut conditions = object["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten();
    conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}
