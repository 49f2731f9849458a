//! What kustomize and Helm make of `deploy/`.

use std::{env, fs, path::Path, process::Command};

use anyhow::Result;
use serde_json::{Value, json};

use crate::{kubectl, output};

/// A path under `deploy/kustomize`, as seen from a temporary directory. kustomize refuses absolute
/// ones.
pub fn relative(path: &str) -> String {
    let root = Path::new("../deploy/kustomize").canonicalize().unwrap();
    let up = "../".repeat(env::temp_dir().iter().count() + 1);
    format!("{up}{}/{path}", root.strip_prefix("/").unwrap().display())
}

pub fn render(kustomization: Value) -> String {
    let directory = tempfile::tempdir().unwrap();
    fs::write(
        directory.path().join("kustomization.yaml"),
        kustomization.to_string(),
    )
    .unwrap();
    kubectl(&format!("kustomize {}", directory.path().display())).unwrap()
}

/// A kustomization of `base` with `components` on top.
pub fn overlay(base: &str, components: &[&str]) -> Value {
    let components: Vec<_> = components
        .iter()
        .map(|name| relative(&format!("components/{name}")))
        .collect();
    json!({"resources": [relative(base)], "components": components})
}

/// Renders the chart.
pub fn template(namespace: &str, values: &Value) -> Result<String> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, values.to_string())?;
    output(
        Command::new("helm")
            .args(["template", "keyrail", "../deploy/helm/keyrail"])
            .args(["--kube-version", "1.34.0"])
            .args(["--namespace", namespace, "--values"])
            .arg(file.path()),
    )
}

pub fn objects(rendered: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(rendered).unwrap()
}

/// The objects that have Pods.
pub fn workloads(objects: &[Value]) -> impl Iterator<Item = &Value> {
    objects
        .iter()
        .filter(|it| it["spec"]["template"]["spec"].is_object())
}
