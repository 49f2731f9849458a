//! Installs the dev overlay.

mod rollout;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};

pub use self::rollout::{await_rollout, report};
use crate::command::Run;
use crate::files;
use crate::image::Image;
use crate::kubectl::Kubectl;
use crate::state::State;
use crate::workspace::Workspace;

pub const NAMESPACE: &str = "keyrail-system";
const OVERLAY: &str = "deploy/kustomize/overlays/dev";

/// Applies the overlay, with each named workload's Pods annotated with the digest of its image.
/// The tags never change, so that annotation is what restarts the Pods of a changed image.
pub fn apply(
    workspace: &Workspace,
    state: &State,
    kubectl: &Kubectl,
    workloads: &[(String, Image)],
) -> Result<()> {
    eprintln!("Applying {OVERLAY}");
    let overlay = workspace.root.join(OVERLAY);
    let overlay = overlay
        .canonicalize()
        .with_context(|| format!("cannot find {OVERLAY}"))?;
    let wrapper = state.dir.canonicalize()?.join("kustomize");
    let patches: Vec<_> = workloads
        .iter()
        .map(|(name, image)| digest_patch(name, image))
        .collect();
    let kustomization = json!({ "resources": [relative(&wrapper, &overlay)], "patches": patches });
    files::write(
        &wrapper.join("kustomization.yaml"),
        kustomization.to_string(),
    )?;
    kubectl
        .command(&[
            "apply",
            "--server-side",
            "--force-conflicts",
            "--field-manager=xtask",
        ])
        .arg("--kustomize")
        .arg(wrapper)
        .read()?;
    Ok(())
}

/// Applies the overlay's SecretClasses. Call it once their CRD and its webhook are served.
pub fn apply_classes(workspace: &Workspace, kubectl: &Kubectl) -> Result<()> {
    kubectl
        .command(&[
            "apply",
            "--server-side",
            "--force-conflicts",
            "--field-manager=xtask",
        ])
        .arg("--filename")
        .arg(workspace.root.join(OVERLAY).join("classes.yaml"))
        .read()?;
    Ok(())
}

fn digest_patch(workload: &str, image: &Image) -> Value {
    let annotations = json!({ "keyrail.dev/image-digest": image.digest() });
    // With a target, kustomize ignores the patch's own kind and name.
    let patch = json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": { "name": workload },
        "spec": { "template": { "metadata": { "annotations": annotations } } },
    });
    json!({ "target": { "group": "apps", "name": workload }, "patch": patch.to_string() })
}

/// kustomize refuses absolute paths.
fn relative(from: &Path, to: &Path) -> PathBuf {
    let shared = from.iter().zip(to).take_while(|(a, b)| a == b).count();
    from.iter()
        .skip(shared)
        .map(|_| "..".as_ref())
        .chain(to.iter().skip(shared))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlay_is_reached_from_any_target_directory() {
        let overlay = Path::new("/src/deploy");
        assert_eq!(
            relative(Path::new("/src/target/x"), overlay),
            Path::new("../../deploy")
        );
        assert_eq!(
            relative(Path::new("/build"), overlay),
            Path::new("../src/deploy")
        );
    }
}
