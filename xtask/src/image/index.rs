//! Images for several architectures under one name.

use anyhow::Result;
use serde_json::{Value, json};

use super::layer::{Layer, gzip};
use super::oci::{self, Blob, sha256};
use crate::architecture::Architecture;

const INDEX_TYPE: &str = "application/vnd.oci.image.index.v1+json";

#[derive(Default)]
pub struct Index {
    manifests: Vec<Value>,
    blobs: Vec<Blob>,
}

impl Index {
    /// The layer is compressed here, so that pushing it changes no digest.
    pub fn add(
        &mut self,
        architecture: Architecture,
        layer: &Layer,
        runtime: &Value,
    ) -> Result<()> {
        let tar = layer.to_tar()?;
        let diff_id = format!("sha256:{}", sha256(&tar));
        let layer = Blob::new("application/vnd.oci.image.layer.v1.tar+gzip", gzip(&tar)?);
        let config = oci::image_config(architecture.name(), &diff_id, runtime);
        let manifest = oci::manifest(&config, &layer);
        let mut descriptor = manifest.descriptor();
        descriptor["platform"] = json!({ "architecture": architecture.name(), "os": "linux" });
        self.manifests.push(descriptor);
        self.blobs.extend([layer, config, manifest]);
        Ok(())
    }

    pub fn digest(&self) -> String {
        self.root().digest
    }

    pub fn archive(&self, reference: &str) -> Result<Vec<u8>> {
        oci::archive(reference, &self.root(), &self.blobs)
    }

    fn root(&self) -> Blob {
        let index =
            json!({ "schemaVersion": 2, "mediaType": INDEX_TYPE, "manifests": self.manifests });
        Blob::json(INDEX_TYPE, &index)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::io::Read;
    use std::process::Command;

    use super::*;
    use crate::command::Run;

    #[test]
    fn each_platform_leads_to_its_own_layer() {
        let layer_of = |architecture: Architecture| {
            let mut layer = Layer::default();
            layer.add_file("/program", architecture.name().as_bytes());
            layer
        };
        let mut index = Index::default();
        for architecture in Architecture::ALL {
            let layer = layer_of(architecture);
            index.add(architecture, &layer, &json!({})).unwrap();
        }

        let archive = index.archive("r.example/a:1").unwrap();
        let mut blobs = BTreeMap::new();
        for entry in tar::Archive::new(&archive[..]).entries().unwrap() {
            let mut content = Vec::new();
            entry.unwrap().read_to_end(&mut content).unwrap();
            blobs.insert(format!("sha256:{}", sha256(&content)), content);
        }
        let blob = |descriptor: &Value| &blobs[descriptor["digest"].as_str().unwrap()];
        let parse = |content: &[u8]| serde_json::from_slice::<Value>(content).unwrap();
        let root = parse(&blobs[&index.digest()]);
        for (place, architecture) in Architecture::ALL.into_iter().enumerate() {
            let descriptor = &root["manifests"][place];
            assert_eq!(descriptor["platform"]["architecture"], architecture.name());
            let manifest = parse(blob(descriptor));
            let config = parse(blob(&manifest["config"]));
            assert_eq!(config["architecture"], architecture.name());
            let layer = blob(&manifest["layers"][0]);
            let tar = Command::new("gzip").arg("-d").pipe(layer).unwrap();
            assert_eq!(tar, layer_of(architecture).to_tar().unwrap());
            let diff_id = format!("sha256:{}", sha256(&tar));
            assert_eq!(config["rootfs"]["diff_ids"], json!([diff_id]));
        }
    }
}
