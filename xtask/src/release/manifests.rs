//! The kustomize directory with an overlay for the release's images, and `install.yaml`.

use std::path::PathBuf;

use anyhow::Result;

use super::Release;
use crate::architecture::Architecture;
use crate::command::Run;
use crate::files;
use crate::image::layer::{Layer, gzip};
use crate::tools::Tools;
use crate::workspace::Workspace;

pub const INSTALL: &str = "install.yaml";

const HEAD: &str = "\
# Keyrail from this release's images. Add `components:`, `namespace:` and your own patches here.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
images:
";

const ARCHITECTURE_RULE: &str = "/spec/template/spec/affinity/nodeAffinity\
    /requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms/0/matchExpressions/0";

pub fn overlay_dir(release: &Release) -> PathBuf {
    release.dir.join("kustomize/overlays/release")
}

pub fn write(workspace: &Workspace, tools: &Tools, release: &Release) -> Result<()> {
    let kustomize = release.dir.join("kustomize");
    for part in [
        "base",
        "components",
        "overlays/signer-only",
        "overlays/small",
    ] {
        let source = workspace.root.join("deploy/kustomize").join(part);
        files::copy_dir(&source, &kustomize.join(part))?;
    }
    let dir = overlay_dir(release);
    files::write(&dir.join("kustomization.yaml"), overlay(release))?;
    let rendered = tools.command("kubectl").arg("kustomize").arg(dir).read()?;
    files::write(&release.dir.join(INSTALL), rendered)?;

    let mut tree = Layer::default();
    tree.add_tree(&kustomize, "kustomize")?;
    let name = format!("keyrail-kustomize-{}.tar.gz", release.version);
    files::write(&release.dir.join(name), gzip(&tree.to_tar()?)?)
}

fn overlay(release: &Release) -> String {
    let mut text = HEAD.to_owned();
    let mut rename = |old: &str, name: &str, tag: &str| {
        let new = release.repository(name);
        text.push_str(&format!(
            "  - {{name: {old}, newName: \"{new}\", newTag: \"{tag}\"}}\n"
        ));
    };
    for name in &release.servers {
        rename(&format!("keyrail/{name}"), name, &release.version);
    }
    if let Some(tag) = &release.nats_tag {
        rename("docker.io/library/nats", "nats", tag);
    }
    if release.architectures.len() < Architecture::ALL.len() {
        text.push_str(&format!(
            "patches:
  # The release has no images for other nodes.
  - target: {{group: apps, labelSelector: app.kubernetes.io/part-of=keyrail}}
    patch: |
      - {{op: test, path: {ARCHITECTURE_RULE}/key, value: kubernetes.io/arch}}
      - {{op: replace, path: {ARCHITECTURE_RULE}/values, value: {}}}
",
            release.architecture_list()
        ));
    }
    text
}
