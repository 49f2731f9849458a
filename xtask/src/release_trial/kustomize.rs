//! Installs with kubectl alone: `install.yaml`, and overlays as users edit them.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::Trial;
use super::site::Site;
use crate::command::Run;
use crate::deploy::{self, NAMESPACE};
use crate::kubectl::name_of;
use crate::release::{Release, manifests, nats};
use crate::{files, image};

/// Overlays that were written for this commit must keep working.
const FIRST_RELEASE: &str = "4a9864b";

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

/// Installs the first release's example, and has the API server judge it with each component.
pub fn old_overlay(trial: &Trial, site: &Site) -> Result<()> {
    let release = &trial.release;
    let old = |path: &str| {
        let object = format!("{FIRST_RELEASE}:deploy/kustomize/{path}");
        let mut git = Command::new("git");
        git.current_dir(&trial.workspace.root)
            .args(["show", &object]);
        git.read()
            .context("this needs the repository's history: run `git fetch --unshallow`")
    };
    let overlay = old("overlays/example/kustomization.yaml")?
        .replace("REGISTRY", &release.registry.to_string())
        .replace("newTag: 0.1.0", &format!("newTag: {}", release.version));
    // That overlay takes NATS from Docker Hub, to which the nodes have no route.
    let official = nats::official_name(trial.workspace)?;
    site.cluster
        .load(&image::nats(&trial.state.tools, &official)?)?;
    site.apply(&render(site, release, &overlay)?)?;
    deploy::await_rollout(&site.kubectl, NAMESPACE)?;
    site.mount("web", "tls")?;

    let listing = old("components")?;
    let names = Vec::from_iter(listing.lines().filter_map(|line| line.strip_suffix('/')));
    ensure!(!names.is_empty(), "found no components in {FIRST_RELEASE}");
    // Users were told to copy this one, so they have its old text.
    let copy = release
        .dir
        .join("kustomize/overlays/kubelet-dir/kustomization.yaml");
    files::write(&copy, old("components/kubelet-dir/kustomization.yaml")?)?;
    let paths = names.iter().map(|name| format!("../../components/{name}"));
    for path in paths.chain(["../kubelet-dir".to_owned()]) {
        eprintln!("Adding {path}");
        let manifest = render(site, release, &with_components(&overlay, &[&path]))?;
        // The cluster lacks the Prometheus operator's kinds.
        let documents = manifest.split("\n---\n");
        let known = documents.filter(|it| !it.starts_with("apiVersion: monitoring.coreos.com/"));
        site.kubectl
            .command(&["apply", "--server-side", "--dry-run=server", "--filename=-"])
            .feed(Vec::from_iter(known).join("\n---\n").as_bytes())?;
    }
    Ok(())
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
