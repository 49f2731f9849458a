//! Runs `client.py`, which answers each line with one of JSON.

use std::{env, process::Stdio};

use keyrail_e2e::soon;
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

pub struct Python {
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Python {
    pub fn start(arguments: &[&str]) -> Self {
        let mut child = Command::new("python3")
            .args(["-W", "ignore", "tests/spiffe/client.py"])
            .args(arguments)
            .env("PYTHONPATH", env::var("KEYRAIL_E2E_PYTHONPATH").unwrap())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap()).lines();
        Self { child, answers }
    }

    /// The answer has `error` if the library raised one.
    pub async fn ask(&mut self, line: &str) -> Value {
        let input = self.child.stdin.as_mut().unwrap();
        input
            .write_all(format!("{line}\n").as_bytes())
            .await
            .unwrap();
        let answer = soon("client.py", self.answers.next_line()).await.unwrap();
        serde_json::from_str(&answer.expect("client.py has ended")).unwrap()
    }
}
