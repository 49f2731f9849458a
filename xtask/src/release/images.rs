//! The release's images: for each server, an index of one image for each architecture.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::sysroot::{Package, Sysroot};
use super::{Platform, Release};
use crate::architecture::Architecture;
use crate::files;
use crate::image::index::Index;
use crate::image::layer::{Layer, RESOLVER_MODULES};
use crate::image::{PATH, SASL_PLUGINS, UNPRIVILEGED_USER, kerberos_client_path};
use crate::tools::Tools;
use crate::tools::catalog::{self, Source};

/// What every Rust program loads.
const RUNTIME_PACKAGES: [&str; 2] = ["libc6", "libgcc-s1"];

/// What went into an image.
pub struct Summary<'a> {
    pub name: String,
    pub digest: String,
    pub packages: Vec<(&'a Sysroot, &'a Package)>,
}

pub fn fetch_sysroot(tools: &Tools, architecture: Architecture, scratch: &Path) -> Result<Sysroot> {
    let mut packages = BTreeSet::from(RUNTIME_PACKAGES);
    for client in catalog::KERBEROS_CLIENTS {
        if let Source::Debian(package) = client.source {
            packages.insert(package);
        }
    }
    let dir = scratch.join(format!("sysroot-{architecture}"));
    Sysroot::fetch(tools, architecture, &packages, &dir)
}

pub fn write<'a>(
    release: &'a Release,
    platforms: &'a [Platform],
    license: &[u8],
) -> Result<Vec<Summary<'a>>> {
    let mut summaries = Vec::new();
    for name in &release.servers {
        eprintln!("Packing {name}");
        let mut index = Index::default();
        let mut packages = Vec::new();
        for platform in platforms {
            let mut root = RootFs::new(&platform.sysroot)?;
            let program = platform.binaries.dir.join(name);
            root.add_program(&program, &format!("/usr/local/bin/{name}"))?;
            let mut variables = vec![PATH.to_owned()];
            if name == "keytab-maker" {
                root.add_kerberos_clients()?;
                variables.push(format!("SASL_PATH={SASL_PLUGINS}"));
            }
            root.layer
                .add_file("/usr/share/doc/keyrail/LICENSE", license);
            let runtime = runtime(name, &release.version, &variables);
            index.add(platform.sysroot.architecture, &root.layer, &runtime)?;
            packages.extend(
                root.packages
                    .into_values()
                    .map(|it| (&platform.sysroot, it)),
            );
        }
        let archive = index.archive(&release.image(name))?;
        files::write(&release.image_archive(name), archive)?;
        summaries.push(Summary {
            name: name.clone(),
            digest: index.digest(),
            packages,
        });
    }
    Ok(summaries)
}

fn runtime(name: &str, version: &str, variables: &[String]) -> Value {
    json!({
        "Entrypoint": [format!("/usr/local/bin/{name}")],
        "User": UNPRIVILEGED_USER,
        "Env": variables,
        "Labels": {
            "org.opencontainers.image.title": format!("keyrail/{name}"),
            "org.opencontainers.image.version": version,
        },
    })
}

/// An image's files, and the packages that they came from.
struct RootFs<'a> {
    sysroot: &'a Sysroot,
    layer: Layer,
    libraries: BTreeSet<String>,
    packages: BTreeMap<&'a str, &'a Package>,
}

impl<'a> RootFs<'a> {
    /// Starts with the dynamic loader, and all that looking up a name takes.
    fn new(sysroot: &'a Sysroot) -> Result<Self> {
        let mut root = Self {
            sysroot,
            layer: Layer::default(),
            libraries: BTreeSet::new(),
            packages: BTreeMap::new(),
        };
        let loader = sysroot.architecture.loader();
        let name = loader.rsplit('/').next().unwrap_or(loader);
        root.add_library(name)?;
        root.layer
            .add_symlink(loader, &format!("..{}", root.library_path(name)));
        for module in RESOLVER_MODULES {
            root.add_library(module)?;
        }
        root.layer
            .add_file("/etc/nsswitch.conf", b"hosts: files dns\n");
        // Scanners need it to know whose advisories apply.
        root.layer
            .add_file("/etc/os-release", sysroot.os_release.as_bytes());
        Ok(root)
    }

    fn add_program(&mut self, program: &Path, path: &str) -> Result<()> {
        self.layer.add_executable(path, files::read(program)?);
        for library in self.sysroot.needed_by(program)? {
            self.add_library(&library)
                .with_context(|| format!("cannot pack {path}"))?;
        }
        Ok(())
    }

    fn add_library(&mut self, name: &str) -> Result<()> {
        if !self.libraries.insert(name.to_owned()) {
            return Ok(());
        }
        let found = self.sysroot.library(name);
        let (package, file) = found.with_context(|| format!("no fetched package has {name}"))?;
        self.record(package)?;
        self.add_program(&file, &self.library_path(name))
    }

    fn library_path(&self, name: &str) -> String {
        format!("/usr/lib/{}/{name}", self.sysroot.architecture.triplet())
    }

    fn add_kerberos_clients(&mut self) -> Result<()> {
        for name in catalog::KERBEROS_CLIENTS.iter().map(|client| client.name) {
            let path = kerberos_client_path(name);
            let found = if name == catalog::SASL_PLUGIN {
                self.sysroot.library(&format!("sasl2/{name}"))
            } else {
                self.sysroot.file(&path)
            };
            let (package, file) =
                found.with_context(|| format!("no fetched package has {name}"))?;
            self.record(package)?;
            self.add_program(&file, &path)?;
        }
        Ok(())
    }

    /// Adds a package's licence, and its version where scanners look in an image without dpkg.
    fn record(&mut self, package: &'a Package) -> Result<()> {
        let name = &package.name;
        if self.packages.insert(name, package).is_some() {
            return Ok(());
        }
        let status = format!("/var/lib/dpkg/status.d/{name}");
        self.layer.add_file(&status, package.control.as_bytes());
        let copyright = self.sysroot.copyright(package);
        let copyright = copyright.with_context(|| format!("{name} has no copyright file"))?;
        let path = format!("/usr/share/doc/{name}/copyright");
        self.layer.add_file(&path, &files::read(&copyright)?);
        Ok(())
    }
}
