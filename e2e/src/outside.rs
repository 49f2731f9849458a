//! Outside programs, run on the node that the tests run on.

use std::{
    env,
    fs::{self, File},
    net::{TcpListener, TcpStream},
    path::PathBuf,
    process::{Child, Command},
};

use crate::{NODE1_IP, state_file, unique, until};

/// What `cargo xtask interop` was given as this flag.
pub fn given(flag: &str) -> String {
    let variable = format!("KEYRAIL_INTEROP_{}", flag.to_uppercase().replace('-', "_"));
    env::var(variable)
        .unwrap_or_else(|_| panic!("run this through `cargo xtask interop --{flag} ...`"))
}

/// One that Pods can reach.
pub fn free_address() -> String {
    TcpListener::bind((NODE1_IP, 0))
        .unwrap()
        .local_addr()
        .unwrap()
        .to_string()
}

pub fn free_port() -> String {
    free_address().rsplit(':').next().unwrap().to_owned()
}

/// It is killed when dropped.
pub struct Server {
    child: Child,
    log: PathBuf,
}

impl Server {
    pub fn start(name: &str, command: &mut Command) -> Self {
        let log = state_file(&format!("logs/{}.log", unique(name)));
        let lines = File::create(&log).unwrap();
        Self {
            child: command
                .stdout(lines.try_clone().unwrap())
                .stderr(lines)
                .spawn()
                .unwrap(),
            log,
        }
    }

    pub async fn listening(self, address: &str) -> Self {
        until(&format!("{address} to be served"), async || {
            TcpStream::connect(address).is_ok()
        })
        .await;
        self
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("See also {}", self.log.display());
        }
    }
}
