//! Puts images into the nodes' container runtimes, without a registry.

use std::process::Command;

use anyhow::Result;

use super::Cluster;
use super::node::Node;
use crate::command::Run;
use crate::image::Image;
use crate::wait;

/// Imports each image into the nodes that lack this version of it.
pub fn load(cluster: &Cluster, images: &[&Image]) -> Result<()> {
    for node in Node::ALL {
        let listing = wait::until("containerd", || ctr(cluster, node, "list")?.read())?;
        let present = parse(&listing);
        for image in images {
            if !present.contains(&(&image.reference, image.digest())) {
                eprintln!("Loading {} on {}", image.reference, node.name());
                ctr(cluster, node, "import")?
                    .arg("-")
                    .feed(&image.archive()?)?;
            }
        }
    }
    Ok(())
}

/// Frees the memory of images that newer versions have replaced.
pub fn prune(cluster: &Cluster) -> Result<()> {
    for node in Node::ALL {
        let listing = ctr(cluster, node, "list")?.read()?;
        let replaced = untagged(&parse(&listing));
        if !replaced.is_empty() {
            ctr(cluster, node, "remove")?.args(replaced).read()?;
        }
    }
    Ok(())
}

fn ctr(cluster: &Cluster, node: Node, verb: &str) -> Result<Command> {
    let tools = &cluster.state.tools;
    let mut command = tools.command("nsenter");
    command
        .args(cluster.namespaces_of(node, &["pid", "mnt"])?)
        .arg(tools.path("ctr"));
    // Named outright, so that no variable of the user's can point ctr at another daemon.
    command.args([
        "--address=/run/containerd/containerd.sock",
        "--namespace=k8s.io",
        "images",
        verb,
    ]);
    Ok(command)
}

/// The reference and digest in each row of `ctr images list`.
fn parse(listing: &str) -> Vec<(&str, &str)> {
    let rows = listing.lines().skip(1).map(str::split_whitespace);
    rows.filter_map(|mut columns| Some((columns.next()?, columns.nth(1)?)))
        .collect()
}

/// containerd also lists each image under its id, and keeps that entry when the tag moves on.
fn untagged<'a>(images: &[(&'a str, &str)]) -> Vec<&'a str> {
    let is_id = |reference: &str| reference.starts_with("sha256:");
    let is_tagged = |digest| {
        images
            .iter()
            .any(|other| other.1 == digest && !is_id(other.0))
    };
    images
        .iter()
        .filter(|image| !is_tagged(image.1))
        .map(|image| image.0)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_images_whose_tag_has_moved_are_pruned() {
        let listing = "REF TYPE DIGEST SIZE\n\
                       localhost/a:dev manifest sha256:new 1.0 MiB\n\
                       sha256:id-of-new manifest sha256:new 1.0 MiB\n\
                       sha256:id-of-old manifest sha256:old 1.0 MiB";
        assert_eq!(untagged(&parse(listing)), ["sha256:id-of-old"]);
    }
}
