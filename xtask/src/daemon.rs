//! A long-running process, with its log and pid file in the state directory.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};

use crate::files;
use crate::state::State;

pub struct Daemon {
    pub name: String,
    program: OsString,
    args: Vec<OsString>,
    env: Vec<(&'static str, OsString)>,
    dir: Option<PathBuf>,
}

impl Daemon {
    pub fn new(name: &str, program: impl Into<OsString>) -> Self {
        Self {
            name: name.to_owned(),
            program: program.into(),
            args: Vec::new(),
            env: Vec::new(),
            dir: None,
        }
    }

    pub fn tool(state: &State, name: &str) -> Self {
        Self::new(name, state.tools.path(name))
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.args
            .extend(args.into_iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    pub fn env(mut self, name: &'static str, value: impl Into<OsString>) -> Self {
        self.env.push((name, value.into()));
        self
    }

    pub fn in_dir(self, dir: PathBuf) -> Self {
        Self {
            dir: Some(dir),
            ..self
        }
    }

    /// Starts through `launcher`, which must `exec` its last arguments for the pid to be right.
    pub fn through(self, launcher: impl Into<OsString>, options: &[&str]) -> Self {
        let options = options.iter().map(OsString::from);
        let args = options.chain([self.program]).chain(self.args).collect();
        Self {
            program: launcher.into(),
            args,
            ..self
        }
    }

    pub fn spawn(&self, state: &State) -> Result<Child> {
        let log = files::append_to(&state.log(&self.name))?;
        let child = Command::new(&self.program)
            .args(&self.args)
            .current_dir(self.dir.as_ref().unwrap_or(&state.dir))
            // Most of these programs take settings from variables, and the user's must not leak
            // in.
            .env_clear()
            .env("PATH", state.tools.search_path(None)?)
            .envs(state.tools.library_env())
            .envs(self.env.iter().cloned())
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .spawn()
            .with_context(|| format!("cannot start {}", self.name))?;
        files::write(&state.pid_file(&self.name), child.id().to_string())?;
        Ok(child)
    }
}
