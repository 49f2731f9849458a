//! Fetches the Python libraries that the tests use as clients.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::{Tools, catalog};
use crate::command::Run;
use crate::files;

impl Tools {
    /// Not on `PYTHONPATH`, where it would shadow the libraries of the machine's other programs.
    pub fn python_libraries(&self) -> PathBuf {
        self.dir.join("python")
    }

    /// Puts [`catalog::PYTHON_LIBRARIES`] there, unless this Python has done so already.
    pub fn provide_python_libraries(&self) -> Result<()> {
        self.provide(&[catalog::JUDGES])?;
        let _lock = files::lock(&self.dir)?;
        let (dir, names) = (self.python_libraries(), catalog::PYTHON_LIBRARIES.join(" "));
        let version = self.command("python3").arg("--version").read()?;
        let (stamp, wanted) = (dir.join("installed"), version + &names);
        if fs::read_to_string(&stamp).is_ok_and(|installed| installed == wanted) {
            return Ok(());
        }
        eprintln!("Fetching from PyPI: {names}");
        files::remove_dir(&dir)?;
        self.command("python3")
            .args([
                "-m",
                "pip",
                "install",
                "--no-compile",
                "--only-binary=:all:",
                "--target",
            ])
            .arg(&dir)
            .args(catalog::PYTHON_LIBRARIES)
            .read()
            .context("cannot fetch Python libraries; the python3 on PATH needs pip")?;
        files::write(&stamp, wanted)
    }
}
