//! Pushes with skopeo and Helm, which find the user's credentials by themselves.

use std::env;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::nats::NatsImage;
use super::registry::Registry;
use super::{Release, top_level_files};
use crate::command::Run;
use crate::files;
use crate::image::artifact;
use crate::tools::{Tools, catalog};

pub struct Pusher<'a> {
    tools: &'a Tools,
    registry: &'a Registry,
}

impl<'a> Pusher<'a> {
    pub fn new(tools: &'a Tools, registry: &'a Registry) -> Result<Self> {
        tools.provide(&[catalog::PUSH])?;
        Ok(Self { tools, registry })
    }

    /// Done before the build, this also shows that the registry takes our pushes.
    pub fn mirror(&self, nats: &NatsImage, reference: &str) -> Result<()> {
        let mut copy = self.copy(&nats.source(), reference);
        if nats.is_plain_http() {
            copy.arg("--src-tls-verify=false");
        }
        copy.read().map(drop).with_context(|| {
            format!(
                "cannot copy NATS to {reference}. If the source is at fault, name another with \
                 --nats-image. If the registry wants credentials, run `docker login {}`. If it has \
                 no TLS, put http:// before it",
                self.registry.host()
            )
        })
    }

    /// The chart goes last, so that nobody can install it before its images are there.
    pub fn push(&self, release: &Release, scratch: &Path) -> Result<()> {
        for name in &release.servers {
            self.push_archive(&release.image_archive(name), &release.image(name))?;
        }

        let mut contents = Vec::new();
        for name in top_level_files(release)? {
            let content = files::read(&release.dir.join(&name))?;
            contents.push((name, content));
        }
        let reference = release.image("release");
        let archive = scratch.join("files.tar");
        files::write(&archive, artifact::archive(&reference, contents)?)?;
        self.push_archive(&archive, &reference)?;

        eprintln!("Pushing {}", release.chart());
        let mut helm = self.tools.command("helm");
        helm.arg("push").arg(release.chart_archive());
        helm.arg(format!("oci://{}/keyrail", self.registry));
        if self.registry.is_plain_http {
            helm.arg("--plain-http");
        }
        helm.read().map(drop).with_context(|| {
            let host = self.registry.host();
            format!(
                "cannot push the chart. If Helm lacks credentials, run `helm registry login {host}`"
            )
        })
    }

    fn push_archive(&self, archive: &Path, reference: &str) -> Result<()> {
        // By its bare name, because skopeo ends a path at the first colon.
        let name = archive.file_name().unwrap_or_default();
        let mut copy = self.copy(&format!("oci-archive:{}", name.display()), reference);
        copy.current_dir(archive.with_file_name(""));
        copy.arg("--preserve-digests").read().map(drop)
    }

    fn copy(&self, source: &str, reference: &str) -> Command {
        eprintln!("Pushing {reference}");
        let mut skopeo = skopeo(self.tools);
        skopeo.args(["copy", "--all", "--retry-times=2", source]);
        skopeo.arg(format!("docker://{reference}"));
        if self.registry.is_plain_http {
            skopeo.arg("--dest-tls-verify=false");
        }
        skopeo
    }
}

/// skopeo stops without a signature policy, and a machine that never ran it has none.
pub fn skopeo(tools: &Tools) -> Command {
    let personal = env::home_dir().map(|home| home.join(".config/containers/policy.json"));
    let has_policy = personal.is_some_and(|path| path.exists())
        || Path::new("/etc/containers/policy.json").exists();
    let mut skopeo = tools.command("skopeo");
    if !has_policy {
        skopeo.arg("--insecure-policy");
    }
    skopeo
}
