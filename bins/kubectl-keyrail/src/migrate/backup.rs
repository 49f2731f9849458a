//! The CAs of the autoTls classes, which cannot be made again.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::{ResourceExt, api::ObjectMeta};
use serde_json::{Value, from_value, json};

use super::overlay;
use crate::cluster::Cluster;

pub struct Backup {
    file: PathBuf,
    secrets: Vec<Secret>,
}

impl Backup {
    pub async fn read(cluster: &Cluster, classes: &[Value], file: Option<PathBuf>) -> Result<Self> {
        let places = classes
            .iter()
            .map(|class| &class["spec"]["backend"]["autoTls"]["ca"]["secret"]);
        let places: BTreeSet<_> = places
            .filter_map(|it| it["namespace"].as_str().zip(it["name"].as_str()))
            .collect();
        let mut secrets = Vec::new();
        for (namespace, name) in places {
            let found = cluster.get(cluster.within::<Secret>(namespace), name).await;
            let Some(secret) =
                found.with_context(|| format!("cannot read the CA {namespace}/{name}"))?
            else {
                continue;
            };
            let ObjectMeta {
                name,
                namespace,
                labels,
                ..
            } = secret.metadata;
            secrets.push(Secret {
                metadata: ObjectMeta {
                    name,
                    namespace,
                    labels,
                    ..ObjectMeta::default()
                },
                ..secret
            });
        }
        let timed = || {
            format!(
                "keyrail-cas-{}.json",
                Timestamp::now().strftime("%Y%m%dT%H%M%SZ")
            )
            .into()
        };
        Ok(Self {
            file: file.unwrap_or_else(timed),
            secrets,
        })
    }

    pub fn names(&self) -> impl Iterator<Item = String> {
        self.secrets.iter().map(|it| {
            format!(
                "Secret {}/{}",
                it.namespace().unwrap_or_default(),
                it.name_any()
            )
        })
    }

    pub fn summary(&self) -> Option<String> {
        let names = self.names().collect::<Vec<_>>().join(", ");
        (!names.is_empty()).then(|| {
            format!(
                "write the CAs, with their keys, to {}: {names}",
                self.file.display()
            )
        })
    }

    /// An earlier backup is never written over.
    pub fn save(&self) -> Result<()> {
        let (text, shown) = (
            format!(
                "{:#}\n",
                json!({"apiVersion": "v1", "kind": "List", "items": self.secrets})
            ),
            self.file.display(),
        );
        if let Ok(earlier) = fs::read(&self.file) {
            ensure!(
                earlier == text.as_bytes(),
                "{shown} exists, with other content: give --save-cas another file"
            );
            return Ok(());
        }
        let created = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&self.file);
        let written =
            created.and_then(|mut file| file.write_all(text.as_bytes()).and(file.sync_all()));
        written.with_context(|| format!("cannot write {shown}: give --save-cas another file"))
    }

    /// Marks the Secrets as not to be pruned, and their namespaces, whose deletion would remove
    /// them.
    pub async fn keep(&self, cluster: &Cluster) -> Result<()> {
        for secret in &self.secrets {
            let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": secret.namespace()}});
            overlay::keep(cluster, &from_value(json!(secret))?).await?;
            overlay::keep(cluster, &from_value(namespace)?).await?;
        }
        Ok(())
    }
}
