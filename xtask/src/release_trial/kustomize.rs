//! Installs with kubectl alone: `install.yaml`, and overlays as users edit them.

use std::process::Command;

use anyhow::{Result, ensure};

use super::Trial;
use super::site::Site;
use crate::command::Run;
use crate::deploy::NAMESPACE;
use crate::files;
use crate::kubectl::name_of;
use crate::release::{Release, manifests};

pub fn install_yaml(trial: &Trial, site: &Site) -> Result<()> {
    let release = &trial.release;
    let mut checksums = Command::new("sha256sum");
    checksums
        .current_dir(&release.dir)
        .args(["--check", "--strict", "SHA256SUMS"])
        .read()?;
    site.apply(&files::read_text(release.dir.join(manifests::INSTALL))?)?;
    site.await_release(NAMESPACE, release)?;
    site.mount("web", "tls").map(drop)
}

/// From the candidate, whose overlay also has the patch for a single architecture.
pub fn other_namespace(trial: &Trial, site: &Site) -> Result<()> {
    let release = &trial.candidate;
    let overlay = written_overlay(release)? + "namespace: other\n";
    let overlay = with_components(&overlay, &["../../components/kerberos"]);
    site.apply(&render(site, release, &overlay)?)?;
    site.await_release("other", release)?;
    let namespaces = site.kubectl.list(&["namespaces"])?;
    let has_default = namespaces.iter().any(|it| name_of(it) == NAMESPACE);
    ensure!(!has_default, "the overlay still makes {NAMESPACE}");
    site.mount("web", "tls").map(drop)
}

pub fn small(trial: &Trial, site: &Site) -> Result<()> {
    let release = &trial.release;
    let overlay = written_overlay(release)?.replace("../../base", "../small");
    site.apply(&render(site, release, &overlay)?)?;
    site.await_release(NAMESPACE, release)?;
    for workload in site.workloads(NAMESPACE)? {
        let replicas = &workload["spec"]["replicas"];
        let is_single = workload["kind"] == "DaemonSet" || *replicas == 1;
        ensure!(is_single, "{} has {replicas} replicas", name_of(&workload));
    }
    site.mount("web", "tls").map(drop)
}

pub fn written_overlay(release: &Release) -> Result<String> {
    files::read_text(manifests::overlay_dir(release).join("kustomization.yaml"))
}

fn with_components(overlay: &str, paths: &[&str]) -> String {
    format!("{overlay}components: [{}]\n", paths.join(", "))
}

/// Puts `overlay` where a user would, beside the release's own.
pub fn render(site: &Site, release: &Release, overlay: &str) -> Result<String> {
    let dir = manifests::overlay_dir(release).with_file_name("mine");
    files::write(&dir.join("kustomization.yaml"), overlay)?;
    site.kubectl.command(&["kustomize"]).arg(dir).read()
}
