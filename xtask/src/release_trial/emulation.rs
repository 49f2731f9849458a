//! Runs the other architecture's images and plugin under QEMU. Each is started through the emulator
//! by name, so the machine's binfmt settings stay as they are.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::site::Site;
use super::{Trial, kustomize};
use crate::architecture::Architecture;
use crate::cluster::node::Node;
use crate::command::Run;
use crate::deploy::{self, NAMESPACE};
use crate::package::PLUGIN;
use crate::release::push::skopeo;
use crate::tools::catalog;
use crate::{files, image, wait};

/// The emulator's path in a container.
const QEMU: &str = "/qemu";

pub fn run(trial: &Trial, site: &Site) -> Result<()> {
    let release = &trial.release;
    let foreign = release.architectures.iter().find(|it| !it.is_native());
    let architecture = *foreign.context("the release has no other architecture")?;
    let emulator = format!("qemu-{}-static", architecture.machine());
    let emulation = Emulation {
        trial,
        architecture,
        emulator: trial.state.tools.path(&emulator).canonicalize()?,
    };
    for name in &release.servers {
        emulation.pull(name)?.check_programs()?;
    }

    // It makes the bus's credentials and the CA, finds NATS by name, and signs.
    let issuer = emulation.pull("issuer")?;
    let overlay = kustomize::written_overlay(release)? + &emulation.patch_for(&issuer);
    site.apply(&kustomize::render(site, release, &overlay)?)?;
    deploy::await_rollout(&site.kubectl, NAMESPACE)?;
    let pods = site.kubectl.list(&[
        "-n",
        NAMESPACE,
        "pods",
        "-l",
        "app.kubernetes.io/name=issuer",
    ])?;
    let runs_it = |pod: &Value| pod["spec"]["containers"][0]["image"] == issuer.reference.as_str();
    ensure!(
        !pods.is_empty() && pods.iter().all(runs_it),
        "the issuer is not emulated"
    );
    site.mount("web", "tls")?;

    let dir = trial.state.path("plugin");
    files::create_dir(&dir)?;
    let archive = release.dir.join(release.plugin_archive(architecture));
    untar(&archive, &dir)?;
    let report = wait::until("the emulated `doctor` to find all well", || {
        let mut qemu = site
            .cluster
            .command(Node::Node1, &dir, &emulation.emulator)?;
        qemu.arg("-L").arg(&issuer.root).arg(dir.join(PLUGIN));
        qemu.arg("doctor").read()
    })?;
    eprintln!("The {architecture} plugin says:\n{report}");
    Ok(())
}

struct Emulation<'a> {
    trial: &'a Trial,
    architecture: Architecture,
    emulator: PathBuf,
}

/// One architecture's image from the registry, unpacked with the emulator in it.
struct Pulled {
    name: String,
    architecture: Architecture,
    /// By digest, since a node would choose its own architecture from the index.
    reference: String,
    root: PathBuf,
}

impl Emulation<'_> {
    fn pull(&self, name: &str) -> Result<Pulled> {
        let Trial { state, release, .. } = self.trial;
        let dir = state.path(&format!("pulled/{name}"));
        let root = dir.join("root");
        files::remove_dir(&dir)?;
        files::create_dir(&root)?;
        skopeo(&state.tools)
            .current_dir(&dir)
            .args(["--override-arch", self.architecture.name()])
            .args(["copy", "--src-tls-verify=false"])
            .args([&format!("docker://{}", release.image(name)), "dir:image"])
            .read()?;
        let manifest = files::read(&dir.join("image/manifest.json"))?;
        let digest = image::sha256(&manifest);
        let manifest: Value = serde_json::from_slice(&manifest)?;
        let layer = manifest["layers"][0]["digest"].as_str().unwrap_or_default();
        untar(
            &dir.join("image").join(layer.trim_start_matches("sha256:")),
            &root,
        )?;
        std::fs::copy(&self.emulator, root.join(QEMU.trim_start_matches('/')))?;
        Ok(Pulled {
            name: name.to_owned(),
            architecture: self.architecture,
            reference: format!("{}@sha256:{digest}", release.repository(name)),
            root,
        })
    }

    /// The `patches` of an overlay that has none.
    fn patch_for(&self, image: &Pulled) -> String {
        let name = &image.name;
        let container = json!({
            "name": name,
            "image": image.reference,
            "command": [QEMU, format!("/usr/local/bin/{name}")],
            "volumeMounts": [{ "name": "qemu", "mountPath": QEMU, "readOnly": true }],
        });
        let volume = json!({ "name": "qemu", "hostPath": { "path": self.emulator } });
        let patch = json!({
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": { "name": name, "namespace": NAMESPACE },
            "spec": { "template": { "spec": { "containers": [container], "volumes": [volume] } } },
        });
        format!("patches:\n  - {}\n", json!({ "patch": patch.to_string() }))
    }
}

impl Pulled {
    /// In a chroot, where a library that the image lacks cannot come from this machine.
    fn check_programs(&self) -> Result<()> {
        let Self {
            name, architecture, ..
        } = self;
        eprintln!("Starting the {architecture} {name}");
        let emulate = |args: &[&str]| {
            let mut chroot = Command::new("chroot");
            chroot.arg(&self.root).arg(QEMU).args(args).read()
        };
        let help = emulate(&[&format!("/usr/local/bin/{name}"), "--help"])?;
        ensure!(
            help.contains("--log-level"),
            "{name} printed no help: {help}"
        );
        if name != "keytab-maker" {
            return Ok(());
        }
        for client in catalog::KERBEROS_CLIENTS {
            let path = image::kerberos_client_path(client.name);
            // The loader fails if it cannot find a library.
            emulate(&[architecture.loader(), "--list", &path])?;
        }
        emulate(&["/usr/bin/ldapsearch", "-VV"]).map(drop)
    }
}

fn untar(archive: &Path, dir: &Path) -> Result<()> {
    let mut tar = Command::new("tar");
    tar.arg("-xzf")
        .arg(archive)
        .arg("-C")
        .arg(dir)
        .read()
        .map(drop)
}
