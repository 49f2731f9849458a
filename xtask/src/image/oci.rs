//! The OCI image format, for images of one layer.

use anyhow::Result;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::layer::Layer;

pub(super) const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";

pub struct Image {
    pub reference: String,
    layer: Blob,
    config: Blob,
    manifest: Blob,
}

impl Image {
    /// `runtime` is the `config` object of the image configuration: entrypoint, user and so on.
    pub fn new(reference: &str, layer: Vec<u8>, runtime: &Value) -> Self {
        let layer = Blob::new("application/vnd.oci.image.layer.v1.tar", layer);
        let config = image_config(architecture(), &layer.digest, runtime);
        let manifest = manifest(&config, &layer);
        Self {
            reference: reference.to_owned(),
            layer,
            config,
            manifest,
        }
    }

    pub fn digest(&self) -> &str {
        &self.manifest.digest
    }

    pub fn archive(&self) -> Result<Vec<u8>> {
        archive(&self.reference, &self.manifest, [&self.layer, &self.config])
    }
}

/// `diff_id` is the digest of the layer before any compression.
pub(super) fn image_config(architecture: &str, diff_id: &str, runtime: &Value) -> Blob {
    let config = json!({
        "architecture": architecture,
        "os": "linux",
        "config": runtime,
        "rootfs": { "type": "layers", "diff_ids": [diff_id] },
    });
    Blob::json("application/vnd.oci.image.config.v1+json", &config)
}

pub(super) fn manifest(config: &Blob, layer: &Blob) -> Blob {
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": MANIFEST_TYPE,
        "config": config.descriptor(),
        "layers": [layer.descriptor()],
    });
    Blob::json(MANIFEST_TYPE, &manifest)
}

/// The image layout as a tar file, which containerd imports and skopeo calls `oci-archive`.
/// `root` is a manifest or an index, and `parts` are all that it refers to.
pub(super) fn archive<'a>(
    reference: &str,
    root: &'a Blob,
    parts: impl IntoIterator<Item = &'a Blob>,
) -> Result<Vec<u8>> {
    let mut descriptor = root.descriptor();
    descriptor["annotations"] = json!({
        "io.containerd.image.name": reference,
        "org.opencontainers.image.ref.name": reference.rsplit(':').next(),
    });
    let index = json!({ "schemaVersion": 2, "manifests": [descriptor] });
    let mut layout = Layer::default();
    layout.add_file("oci-layout", br#"{"imageLayoutVersion":"1.0.0"}"#);
    layout.add_file("index.json", index.to_string().as_bytes());
    for blob in parts.into_iter().chain([root]) {
        layout.add_file(
            &format!("blobs/{}", blob.digest.replace(':', "/")),
            &blob.content,
        );
    }
    layout.to_tar()
}

pub(super) struct Blob {
    media_type: &'static str,
    pub digest: String,
    content: Vec<u8>,
}

impl Blob {
    pub fn new(media_type: &'static str, content: Vec<u8>) -> Self {
        Self {
            media_type,
            digest: format!("sha256:{}", sha256(&content)),
            content,
        }
    }

    pub fn json(media_type: &'static str, content: &Value) -> Self {
        Self::new(media_type, content.to_string().into())
    }

    pub fn descriptor(&self) -> Value {
        json!({ "mediaType": self.media_type, "digest": self.digest, "size": self.content.len() })
    }
}

pub fn sha256(content: &[u8]) -> String {
    format!("{:x}", Sha256::digest(content))
}

/// OCI uses Go's names.
fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digest_follows_content_and_not_name() {
        let image = |name, layer: &[u8]| Image::new(name, layer.to_vec(), &json!({}));
        assert_eq!(
            image("a:1", b"same").digest(),
            image("b:2", b"same").digest()
        );
        assert_ne!(
            image("a:1", b"same").digest(),
            image("a:1", b"other").digest()
        );
    }
}
