//! Plain files as an OCI artifact, which a registry stores and `oras pull` fetches.

use anyhow::Result;
use serde_json::json;

use super::oci::{self, Blob, MANIFEST_TYPE};

/// An OCI archive of `files`, given by name and content.
pub fn archive(reference: &str, files: Vec<(String, Vec<u8>)>) -> Result<Vec<u8>> {
    let config = Blob::json("application/vnd.oci.empty.v1+json", &json!({}));
    let mut layers = Vec::new();
    let mut blobs = Vec::new();
    for (name, content) in files {
        let blob = Blob::new("application/octet-stream", content);
        let mut descriptor = blob.descriptor();
        descriptor["annotations"] = json!({ "org.opencontainers.image.title": name });
        layers.push(descriptor);
        blobs.push(blob);
    }
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": MANIFEST_TYPE,
        "artifactType": "application/vnd.keyrail.release.v1",
        "config": config.descriptor(),
        "layers": layers,
    });
    blobs.push(config);
    oci::archive(reference, &Blob::json(MANIFEST_TYPE, &manifest), &blobs)
}
