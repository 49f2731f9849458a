//! Builds and strips the binaries for one architecture, with a cross compiler if need be.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::architecture::Architecture;
use crate::command::Run;
use crate::files;
use crate::tools::{Tools, catalog};
use crate::workspace::{Profile, Workspace};

pub struct Toolchain<'a> {
    workspace: &'a Workspace,
    tools: Tools,
    architecture: Architecture,
}

/// A directory of stripped binaries.
pub struct Binaries {
    pub architecture: Architecture,
    pub dir: PathBuf,
}

impl<'a> Toolchain<'a> {
    /// Fetches what is missing, or says how to get it.
    pub fn provide(workspace: &'a Workspace, architecture: Architecture) -> Result<Self> {
        let toolchain = Self {
            workspace,
            tools: Tools::of(workspace),
            architecture,
        };
        if !architecture.is_native() {
            toolchain.check_rust_target()?;
            toolchain.provide_compiler()?;
        }
        Ok(toolchain)
    }

    pub fn build(&self, profile: Profile, names: &[String], scratch: &Path) -> Result<Binaries> {
        let architecture = self.architecture;
        eprintln!("Building for {architecture}");
        let (built, strip) = if architecture.is_native() {
            let built = self.workspace.build_only(profile, names)?;
            (built, "strip".to_owned())
        } else {
            let built = self.cross_build(profile, names)?;
            (built, format!("{}-strip", architecture.triplet()))
        };
        let dir = scratch.join(format!("binaries-{architecture}"));
        files::create_dir(&dir)?;
        for name in names {
            let mut strip = self.tools.command(&strip);
            strip.arg("-o").arg(dir.join(name));
            strip.arg(built.join(name)).read()?;
        }
        Ok(Binaries { architecture, dir })
    }

    fn cross_build(&self, profile: Profile, names: &[String]) -> Result<PathBuf> {
        let target = self.architecture.rust_target();
        let key = target.replace('-', "_");
        let linker = format!("CARGO_TARGET_{}_LINKER", key.to_uppercase());
        self.workspace
            .build_command(profile)
            .args(["--target", &target])
            .args(names.iter().map(|name| format!("--bin={name}")))
            .env(linker, self.wrapper("gcc"))
            .env(format!("CC_{key}"), self.wrapper("gcc"))
            .env(format!("AR_{key}"), self.wrapper("ar"))
            .run()?;
        Ok(self.workspace.target.join(target).join(profile.directory()))
    }

    fn check_rust_target(&self) -> Result<()> {
        let target = self.architecture.rust_target();
        let libraries = Command::new("rustc")
            .current_dir(&self.workspace.root)
            .args(["--print=target-libdir", "--target", &target])
            .read()?;
        ensure!(
            Path::new(libraries.trim_end()).exists(),
            "Rust's standard library for {} is missing: run `rustup target add {target}`, or leave \
             that architecture out with --arch",
            self.architecture
        );
        Ok(())
    }

    fn provide_compiler(&self) -> Result<()> {
        self.tools.provide(&[match self.architecture {
            Architecture::Amd64 => catalog::CROSS_TO_AMD64,
            Architecture::Arm64 => catalog::CROSS_TO_ARM64,
        }])?;
        // libc.so is ROOT/usr/TRIPLET/lib/libc.so, and names its parts as if ROOT were `/`.
        let libc = self.tools.path("libc.so").canonicalize()?;
        let root = libc.ancestors().nth(4).unwrap_or(Path::new("/"));
        self.write_wrapper("gcc", &quote(&format!("--sysroot={}", root.display())))?;
        self.write_wrapper("ar", "")?;

        let mut probe = Command::new(self.wrapper("gcc"));
        probe.args(["-xc", "-", "-o"]).arg(self.wrapper("probe"));
        let program = b"#include <stdio.h>\nint main(void) { return puts(\"\"); }\n";
        probe.feed(program).map(drop).with_context(|| {
            let architecture = self.architecture;
            format!(
                "the C compiler for {architecture} does not work: install Debian's \
                 crossbuild-essential-{architecture}, and delete {}",
                self.tools.dir.display()
            )
        })
    }

    /// A script, so that the unpacked libraries reach the compiler and not all that Cargo runs.
    fn write_wrapper(&self, name: &str, arguments: &str) -> Result<()> {
        let program = format!("{}-{name}", self.architecture.triplet());
        let program = self.tools.path(&program).canonicalize()?;
        let mut script = "#!/bin/sh\n".to_owned();
        for (variable, value) in self.tools.library_env() {
            let value = quote(&value.to_string_lossy());
            script.push_str(&format!("export {variable}={value}\n"));
        }
        let program = quote(&program.to_string_lossy());
        script.push_str(&format!("exec {program} {arguments} \"$@\"\n"));
        let path = self.wrapper(name);
        files::write(&path, script)?;
        Ok(fs::set_permissions(path, Permissions::from_mode(0o755))?)
    }

    fn wrapper(&self, name: &str) -> PathBuf {
        let dir = self.workspace.scratch("cross");
        dir.join(self.architecture.name()).join(name)
    }
}

fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shell_reads_a_quoted_path_as_it_was() {
        let path = "/it's a $HOME/`dir`";
        let script = format!("printf %s {}", quote(path));
        assert_eq!(
            Command::new("sh").args(["-c", &script]).read().unwrap(),
            path
        );
    }
}
