//! The kubectl plugin's archives, and the manifest with which Krew installs them.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{Platform, Release};
use crate::files;
use crate::image::layer::{Layer, gzip};
use crate::image::sha256;
use crate::package::PLUGIN;

/// Krew wants it named for the plugin.
const MANIFEST: &str = "keyrail.yaml";

pub fn write(
    release: &Release,
    platforms: &[Platform],
    license: &[u8],
    download_url: Option<&str>,
) -> Result<()> {
    let mut manifest = format!(
        "apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: keyrail
spec:
  version: v{}
  shortDescription: Explain and inspect Keyrail's volumes
  description: |
    Says why a Pod with a Keyrail volume waits, shows its certificates,
    checks the install, and rotates CAs.
  platforms:
",
        release.version
    );
    for Platform { binaries, .. } in platforms {
        let mut content = Layer::default();
        content.add_executable(PLUGIN, files::read(&binaries.dir.join(PLUGIN))?);
        content.add_file("LICENSE", license);
        let archive = gzip(&content.to_tar()?)?;
        let name = release.plugin_archive(binaries.architecture);
        files::write(&release.dir.join(&name), &archive)?;

        // Krew demands a `uri`, but does not read it when it is given the archive.
        let uri = download_url.map_or(name.clone(), |url| format!("{url}/{name}"));
        manifest.push_str(&format!(
            "    - selector:
        matchLabels: {{os: linux, arch: {}}}
      uri: {}
      sha256: {}
      bin: {PLUGIN}
",
            binaries.architecture,
            json!(uri),
            json!(sha256(&archive)),
        ));
    }
    files::write(&release.dir.join(MANIFEST), manifest)
}

pub fn parse_download_url(text: &str) -> Result<String> {
    let url = text.trim().trim_end_matches('/');
    ensure!(
        url.starts_with("https://") || url.starts_with("http://"),
        "Krew downloads over HTTP: start with https://"
    );
    Ok(url.to_owned())
}
