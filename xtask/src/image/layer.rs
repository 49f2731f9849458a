//! A file tree whose tar form depends on its content alone: no times, owners or order of adding.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use tar::{EntryType, Header};

use crate::command::Run;
use crate::files;
use crate::tools::Tools;

/// Before 2.34, glibc loads these when it first looks up a name, so no program lists them.
pub const RESOLVER_MODULES: [&str; 2] = ["libnss_dns.so.2", "libnss_files.so.2"];

#[derive(Default)]
pub struct Layer {
    entries: BTreeMap<PathBuf, Entry>,
}

enum Entry {
    Dir { mode: u32 },
    File { mode: u32, content: Vec<u8> },
    Symlink { target: String },
}

impl Layer {
    pub fn add_file(&mut self, path: &str, content: &[u8]) {
        self.add(
            path,
            Entry::File {
                mode: 0o644,
                content: content.to_vec(),
            },
        );
    }

    pub fn add_executable(&mut self, path: &str, content: Vec<u8>) {
        let mode = 0o755;
        self.add(path, Entry::File { mode, content });
    }

    pub fn add_symlink(&mut self, path: &str, target: &str) {
        self.add(
            path,
            Entry::Symlink {
                target: target.to_owned(),
            },
        );
    }

    pub fn add_scratch_dir(&mut self, path: &str) {
        self.add(path, Entry::Dir { mode: 0o1777 });
    }

    /// Adds the files under `source`, at any depth, under `path`.
    pub fn add_tree(&mut self, source: &Path, path: &str) -> Result<()> {
        for entry in source
            .read_dir()
            .with_context(|| format!("cannot list {}", source.display()))?
        {
            let entry = entry?;
            let path = format!("{path}/{}", entry.file_name().display());
            if entry.file_type()?.is_dir() {
                self.add_tree(&entry.path(), &path)?;
            } else if entry.path().is_file() {
                self.add_file(&path, &files::read(&entry.path())?);
            }
        }
        Ok(())
    }

    /// Adds `program` as `path`, with the shared libraries that it loads.
    pub fn add_program(&mut self, tools: &Tools, program: &Path, path: &str) -> Result<()> {
        self.add_executable(path, files::read(program)?);
        // The status is no guide: ldd also fails for a static program, which needs nothing.
        let ldd = Command::new("ldd")
            .envs(tools.library_env())
            .arg(program)
            .output();
        let listing = ldd.context("cannot start `ldd`")?.stdout;
        let listing = String::from_utf8_lossy(&listing);
        for library in libraries(&listing).with_context(|| format!("cannot pack {path}"))? {
            let content = files::read(Path::new(library.source))?;
            self.add_executable(&library.destination, content);
        }
        Ok(())
    }

    /// Adds this machine's [`RESOLVER_MODULES`], if the layer has its glibc.
    pub fn add_resolver(&mut self, tools: &Tools) -> Result<()> {
        let Some(libc) = self.entries.keys().find(|path| path.ends_with("libc.so.6")) else {
            return Ok(());
        };
        let libc = Path::new("/").join(libc);
        for module in RESOLVER_MODULES.map(|name| libc.with_file_name(name)) {
            if module.exists() {
                self.add_program(tools, &module, &module.to_string_lossy())?;
            }
        }
        Ok(())
    }

    fn add(&mut self, path: &str, entry: Entry) {
        let path = Path::new(path.trim_start_matches('/'));
        for parent in path
            .ancestors()
            .skip(1)
            .filter(|parent| !parent.as_os_str().is_empty())
        {
            self.entries
                .entry(parent.to_owned())
                .or_insert(Entry::Dir { mode: 0o755 });
        }
        self.entries.insert(path.to_owned(), entry);
    }

    pub fn to_tar(&self) -> Result<Vec<u8>> {
        let mut tar = tar::Builder::new(Vec::new());
        for (path, entry) in &self.entries {
            match entry {
                Entry::Dir { mode } => {
                    tar.append_data(&mut header(EntryType::Directory, *mode, 0), path, &[][..])
                }
                Entry::File { mode, content } => {
                    let mut header = header(EntryType::Regular, *mode, content.len());
                    tar.append_data(&mut header, path, content.as_slice())
                }
                Entry::Symlink { target } => {
                    tar.append_link(&mut header(EntryType::Symlink, 0o777, 0), path, target)
                }
            }?;
        }
        Ok(tar.into_inner()?)
    }
}

/// Compresses without a time stamp, so that the same content gives the same bytes.
pub fn gzip(content: &[u8]) -> Result<Vec<u8>> {
    Command::new("gzip").arg("--no-name").pipe(content)
}

fn header(kind: EntryType, mode: u32, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

#[derive(Debug, PartialEq)]
struct Library<'a> {
    source: &'a str,
    destination: String,
}

/// Reads ldd's output. The image has no loader cache, so a library from an unusual place moves
/// next to libc, where the loader looks by itself.
fn libraries(listing: &str) -> Result<Vec<Library<'_>>> {
    let lines = listing
        .lines()
        .map(|line| line.split(" (0x").next().unwrap_or(line).trim());
    let pairs: Vec<_> = lines
        .map(|line| line.split_once(" => ").unwrap_or((line, line)))
        .collect();
    let libc = pairs.iter().find(|(name, _)| name.starts_with("libc.so"));
    let system_dir = libc
        .and_then(|(_, path)| path.rsplit_once('/'))
        .map_or("/lib", |(dir, _)| dir);
    let mut found = Vec::new();
    for (name, source) in pairs {
        if source == "not found" {
            bail!("it needs {name}, which is not installed");
        } else if name.starts_with('/') {
            found.push(Library {
                source,
                destination: name.to_owned(),
            });
        } else if source.starts_with('/') {
            found.push(Library {
                source,
                destination: format!("{system_dir}/{name}"),
            });
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_of_adding_does_not_change_the_archive() {
        let pack = |paths: [&str; 2]| {
            let mut layer = Layer::default();
            paths
                .iter()
                .for_each(|path| layer.add_file(path, b"content"));
            layer.to_tar().unwrap()
        };
        assert_eq!(pack(["/a/b", "/c"]), pack(["/c", "/a/b"]));
    }

    #[test]
    fn libraries_land_where_the_loader_looks() {
        let listing = "\tlinux-vdso.so.1 (0x01)\n\
                       \tlibssl.so.3 => /my tools/libssl.so.3 (0x02)\n\
                       \tlibc.so.6 => /lib/gnu/libc.so.6 (0x03)\n\
                       \t/lib64/ld.so.2 (0x04)\n";
        let library = |source, destination: &str| Library {
            source,
            destination: destination.into(),
        };
        assert_eq!(
            libraries(listing).unwrap(),
            [
                library("/my tools/libssl.so.3", "/lib/gnu/libssl.so.3"),
                library("/lib/gnu/libc.so.6", "/lib/gnu/libc.so.6"),
                library("/lib64/ld.so.2", "/lib64/ld.so.2"),
            ]
        );
    }

    #[test]
    fn static_program_needs_nothing_and_missing_library_is_an_error() {
        assert_eq!(libraries("\tstatically linked\n").unwrap(), []);
        assert!(libraries("\tlibx.so => not found\n").is_err());
    }
}
