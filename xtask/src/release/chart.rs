//! The Helm chart, with the release's registry and architectures as its defaults.

use std::path::Path;

use anyhow::{Context, Result, bail};
use serde_json::json;

use super::Release;
use crate::command::Run;
use crate::files;
use crate::tools::Tools;
use crate::workspace::Workspace;

const CHART: &str = "deploy/helm/keyrail";

pub fn write(
    workspace: &Workspace,
    tools: &Tools,
    release: &Release,
    scratch: &Path,
) -> Result<()> {
    let chart = scratch.join("chart");
    files::copy_dir(&workspace.root.join(CHART), &chart)?;

    let quoted = |text: &str| json!(text).to_string();
    let mut defaults = vec![
        ("image.registry", quoted(&release.registry.to_string())),
        ("architectures", release.architecture_list()),
    ];
    if let Some(tag) = &release.nats_tag {
        defaults.push(("nats.image.repository", quoted(&release.repository("nats"))));
        defaults.push(("nats.image.tag", quoted(tag)));
    }
    let path = chart.join("values.yaml");
    let mut values = files::read_text(&path)?;
    for (key, value) in defaults {
        values = set(&values, key, &value).with_context(|| format!("in {CHART}/values.yaml"))?;
    }
    files::write(&path, values)?;

    tools
        .command("helm")
        .args(["package", "--version", &release.version])
        .args(["--app-version", &release.version, "--destination"])
        .arg(&release.dir)
        .arg(chart)
        .read()
        .map(drop)
}

/// Replaces the one-line value at a dotted `path`. A YAML library would drop the comments, which
/// `helm show values` prints.
fn set(yaml: &str, path: &str, value: &str) -> Result<String> {
    let mut lines: Vec<_> = yaml.lines().map(str::to_owned).collect();
    let mut parents: Vec<(usize, &str)> = Vec::new();
    for (number, line) in yaml.lines().enumerate() {
        let content = line.trim_start();
        let Some((key, old)) = content
            .split_once(':')
            .filter(|_| !content.starts_with('#'))
        else {
            continue;
        };
        let indent = line.len() - content.len();
        parents.retain(|(outer, _)| *outer < indent);
        parents.push((indent, key));
        if parents.iter().map(|(_, key)| *key).eq(path.split('.')) && !old.trim().is_empty() {
            lines[number] = format!("{}{key}: {value}", " ".repeat(indent));
            return Ok(lines.join("\n") + "\n");
        }
    }
    bail!("{path} must have a value on its own line")
}

#[cfg(test)]
mod tests {
    use super::*;

    const VALUES: &str =
        "image:\n  # tag: old\n  tag: a\n\nnats:\n  image:\n    tag: b\nlist:\n  - c\n";

    #[test]
    fn only_the_value_at_the_path_changes() {
        for (path, old) in [("image.tag", "tag: a"), ("nats.image.tag", "tag: b")] {
            assert_eq!(
                set(VALUES, path, "x").unwrap(),
                VALUES.replace(old, "tag: x")
            );
        }
    }

    #[test]
    fn a_missing_key_or_a_block_is_an_error() {
        for path in ["tag", "nats.tag", "list", "image"] {
            assert!(set(VALUES, path, "x").is_err(), "{path}");
        }
    }
}
