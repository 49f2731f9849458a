//! The NATS image that a pushed release copies, so that its Pods need no other registry.

use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};

use super::registry::Registry;
use crate::files;
use crate::workspace::Workspace;

const MANIFEST: &str = "deploy/kustomize/base/nats.yaml";

/// skopeo's names for the places on this machine where an image can be.
const LOCAL_TRANSPORTS: [&str; 6] = [
    "containers-storage:",
    "dir:",
    "docker-archive:",
    "docker-daemon:",
    "oci-archive:",
    "oci:",
];

#[derive(Clone, Debug)]
pub enum NatsImage {
    Remote {
        registry: Registry,
        /// The last part of the name, with its tag or digest.
        name: String,
    },
    Local(String),
}

impl NatsImage {
    pub fn official(workspace: &Workspace) -> Result<Self> {
        official_name(workspace)?.parse()
    }

    /// As skopeo takes it.
    pub fn source(&self) -> String {
        match self {
            Self::Local(source) => source.clone(),
            Self::Remote { registry, name } => {
                // skopeo refuses a tag beside a digest.
                let name = match (name.split_once('@'), name.split([':', '@']).next()) {
                    (Some((_, digest)), Some(bare)) => format!("{bare}@{digest}"),
                    _ => name.clone(),
                };
                format!("docker://{registry}/{name}")
            }
        }
    }

    pub fn tag(&self) -> Option<&str> {
        let Self::Remote { name, .. } = self else {
            return None;
        };
        let (_, tag) = name.split('@').next()?.split_once(':')?;
        Some(tag)
    }

    pub fn is_plain_http(&self) -> bool {
        matches!(self, Self::Remote { registry, .. } if registry.is_plain_http)
    }
}

impl FromStr for NatsImage {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        const FIX: &str = "give a full name, such as registry.example/library/nats:2.15.3, or \
                           oci-archive:FILE";
        let text = text.trim();
        let is_local = LOCAL_TRANSPORTS.iter().any(|it| text.starts_with(it));
        if is_local && !text.contains("://") {
            return Ok(Self::Local(text.to_owned()));
        }
        let (registry, name) = text.rsplit_once('/').context(FIX)?;
        ensure!(!name.is_empty(), FIX);
        Ok(Self::Remote {
            registry: registry.parse().context(FIX)?,
            name: name.to_owned(),
        })
    }
}

/// The image that the base names.
fn official_name(workspace: &Workspace) -> Result<String> {
    let manifest = files::read_text(workspace.root.join(MANIFEST))?;
    let mut lines = manifest.lines();
    let image = lines.find_map(|line| line.trim().strip_prefix("image: "));
    Ok(image
        .with_context(|| format!("{MANIFEST} names no image"))?
        .to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sources_are_put_as_skopeo_takes_them() {
        for (text, source, tag) in [
            (
                "r.example/nats:2.1",
                "docker://r.example/nats:2.1",
                Some("2.1"),
            ),
            (
                "https://r.example:1/a/nats",
                "docker://r.example:1/a/nats",
                None,
            ),
            (
                "oci://r.example/nats:2",
                "docker://r.example/nats:2",
                Some("2"),
            ),
            (
                "r.example/nats@sha256:ab",
                "docker://r.example/nats@sha256:ab",
                None,
            ),
            (
                "r.example/nats:2@sha256:ab",
                "docker://r.example/nats@sha256:ab",
                Some("2"),
            ),
            (
                "oci-archive:/tmp/nats.tar",
                "oci-archive:/tmp/nats.tar",
                None,
            ),
        ] {
            let image: NatsImage = text.parse().unwrap();
            assert_eq!((image.source().as_str(), image.tag()), (source, tag));
        }
    }

    #[test]
    fn short_names_and_bare_paths_are_refused() {
        for text in ["nats:2.1", "library/nats", "/tmp/nats.tar", "r.example/"] {
            let error = text.parse::<NatsImage>().unwrap_err().to_string();
            assert!(error.starts_with("give a full name"), "{text}: {error}");
        }
    }

    #[test]
    fn the_base_names_a_release_of_the_official_image() {
        let image = NatsImage::official(&Workspace::locate().unwrap()).unwrap();
        let tag = image.tag().unwrap();
        assert_eq!(
            image.source(),
            format!("docker://docker.io/library/nats:{tag}")
        );
    }
}
