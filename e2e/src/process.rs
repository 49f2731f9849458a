//! Programs that a test runs.

use std::{
    fs::{self, File},
    net::TcpListener,
    path::{Path, PathBuf},
    process::{Child, Command},
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{eventually, measure::series, until};

pub(crate) const LOG_LEVEL: &str = "KEYRAIL_LOG_LEVEL";

/// Runs `kubectl`, with `arguments` split at spaces.
pub fn kubectl(arguments: &str) -> Result<String> {
    output(Command::new("kubectl").args(arguments.split_whitespace()))
}

/// Pastes the command at the end of a message into a shell.
pub fn run_advice(message: &str) {
    let (_, command) = message.rsplit_once("run: ").unwrap();
    output(Command::new("sh").args(["-c", command])).unwrap();
}

pub fn output(command: &mut Command) -> Result<String> {
    let output = command
        .output()
        .with_context(|| format!("cannot run {command:?}"))?;
    let said = String::from_utf8_lossy(&output.stdout).into_owned();
    ensure!(
        output.status.success(),
        "{command:?} failed: {said}{}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(said)
}

/// The body of an HTTP answer, whatever its status.
pub async fn http_get(address: &str, path: &str) -> Result<String> {
    let (mut stream, mut answer) = (TcpStream::connect(address).await?, String::new());
    stream
        .write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())
        .await?;
    stream.read_to_string(&mut answer).await?;
    Ok(answer
        .split_once("\r\n\r\n")
        .context("the answer has no body")?
        .1
        .to_owned())
}

/// One of Keyrail's servers, which logs all that it can unless it is given a level. It is killed when
/// dropped.
pub struct Process {
    child: Child,
    log: PathBuf,
    admin: String,
}

impl Process {
    pub fn start(mut command: Command, log: &Path) -> Self {
        let admin = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap()
            .to_string();
        let lines = File::options().create(true).append(true).open(log).unwrap();
        if !command.get_envs().any(|(name, _)| name == LOG_LEVEL) {
            command.env(LOG_LEVEL, "trace");
        }
        command.args(["--admin-address", &admin]).stderr(lines);
        Self {
            child: command.spawn().unwrap(),
            log: log.to_owned(),
            admin,
        }
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    pub async fn get(&self, path: &str) -> String {
        eventually(path, async || {
            http_get(&self.admin, path)
                .await
                .with_context(|| self.log())
        })
        .await
    }

    /// Waits until the answer at `path` has `words`.
    pub async fn until_it_says(&self, path: &str, words: &str) {
        eventually(&format!("{path} to say {words:?}"), async || {
            let answer = self.get(path).await;
            ensure!(answer.contains(words), "it says {answer}");
            Ok(())
        })
        .await;
    }

    pub async fn until_ready(&self) {
        eventually("the process to be ready", async || {
            let answer = self.get("/readyz").await;
            ensure!(answer == "ok\n", "it says {answer}");
            Ok(())
        })
        .await;
    }

    pub async fn metric(&self, name: &str) -> f64 {
        series(&self.get("/metrics").await, name)
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    /// Sends SIGTERM, and says whether the process then ended well.
    pub async fn stop(&mut self) -> bool {
        self.signal(Signal::TERM);
        until("the process to end", async || {
            self.child.try_wait().unwrap().is_some()
        })
        .await;
        self.child.wait().unwrap().success()
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = fs::read_to_string(&self.log).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "The end of {}:\n{}",
                self.log.display(),
                lines[lines.len().saturating_sub(25)..].join("\n")
            );
        }
    }
}
