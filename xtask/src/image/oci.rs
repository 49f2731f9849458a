//! The OCI image format, for images of one uncompressed layer.

use anyhow::Result;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::layer::Layer;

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
        let config = json!({
            "architecture": architecture(),
            "os": "linux",
            "config": runtime,
            "rootfs": { "type": "layers", "diff_ids": [layer.digest] },
        });
        let config = Blob::new(
            "application/vnd.oci.image.config.v1+json",
            config.to_string().into(),
        );
        let manifest_type = "application/vnd.oci.image.manifest.v1+json";
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": manifest_type,
            "config": config.descriptor(),
            "layers": [layer.descriptor()],
        });
        let manifest = Blob::new(manifest_type, manifest.to_string().into());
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

    /// The image layout as a tar file, which containerd imports and skopeo calls `oci-archive`.
    pub fn archive(&self) -> Result<Vec<u8>> {
        let mut manifest = self.manifest.descriptor();
        manifest["annotations"] = json!({
            "io.containerd.image.name": self.reference,
            "org.opencontainers.image.ref.name": self.reference.rsplit(':').next(),
        });
        let index = json!({ "schemaVersion": 2, "manifests": [manifest] });
        let mut layout = Layer::default();
        layout.add_file("oci-layout", br#"{"imageLayoutVersion":"1.0.0"}"#);
        layout.add_file("index.json", index.to_string().as_bytes());
        for blob in [&self.layer, &self.config, &self.manifest] {
            layout.add_file(
                &format!("blobs/{}", blob.digest.replace(':', "/")),
                &blob.content,
            );
        }
        layout.to_tar()
    }
}

struct Blob {
    media_type: &'static str,
    digest: String,
    content: Vec<u8>,
}

impl Blob {
    fn new(media_type: &'static str, content: Vec<u8>) -> Self {
        Self {
            media_type,
            digest: format!("sha256:{}", sha256(&content)),
            content,
        }
    }

    fn descriptor(&self) -> Value {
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
