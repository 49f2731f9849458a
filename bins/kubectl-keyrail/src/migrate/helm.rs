//! Helm releases that own one of our CSIDrivers, and would delete it.
//!
//! `helm upgrade` spares an object that is annotated in the cluster. `helm uninstall` reads only
//! the manifest that it stored, so the annotation is written there too.

use std::io::{Read, Write};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use k8s_openapi::{
    ByteString,
    api::{core::v1::Secret, storage::v1::CSIDriver},
};
use keyrail_volume::{DRIVER, ObjectName};
use kube::{
    ResourceExt,
    api::{DynamicObject, ListParams, Patch, PatchParams},
};
use serde_json::{Value, json};

use super::{
    overlay::{self, kind},
    predecessor::OLD_DRIVERS,
};
use crate::{
    cluster::Cluster,
    output::{Finding, State},
};

pub const POLICY: &str = "helm.sh/resource-policy";
const SEPARATOR: &str = "\n---\n";
const KEPT: [&str; 5] = [
    "CSIDriver",
    "StorageClass",
    "CustomResourceDefinition",
    "SecretClass",
    "Namespace",
];
/// With these, Helm says on an object which release owns it.
const OWNER: [&str; 2] = [
    "meta.helm.sh/release-namespace",
    "meta.helm.sh/release-name",
];
/// The size limit of an unpacked release.
const MOST_BYTES: u64 = 64 << 20;

pub struct Release {
    secret: Secret,
    name: ObjectName,
    record: Value,
    driver: String,
}

fn documents(record: &Value) -> impl Iterator<Item = (&str, Option<DynamicObject>)> {
    let manifest = record["manifest"].as_str().unwrap_or_default();
    manifest
        .split(SEPARATOR)
        .map(|text| (text, serde_saphyr::from_str(text).ok()))
}

/// The annotations of a CSIDriver that name its release.
pub fn ownership(driver: &CSIDriver) -> impl Iterator<Item = (String, String)> {
    OWNER
        .into_iter()
        .filter_map(|key| Some((key.to_owned(), driver.annotations().get(key)?.clone())))
}

impl Release {
    /// Any tenant can write what looks like a release, so only the one that the CSIDriver names is
    /// read.
    pub async fn owning(cluster: &Cluster, driver: &CSIDriver) -> Result<Vec<Self>> {
        let owner = OWNER.map(|key| {
            driver
                .annotations()
                .get(key)
                .and_then(|it| it.parse::<ObjectName>().ok())
        });
        let [Some(namespace), Some(name)] = owner else {
            return Ok(Vec::new());
        };
        let deployed = ListParams::default().labels(&format!(
            "owner=helm,name={name},status in (deployed,failed)"
        ));
        let secrets = cluster
            .list(cluster.within::<Secret>(namespace.as_str()), deployed)
            .await;
        let secrets =
            secrets.with_context(|| format!("cannot read the Helm release {namespace}/{name}"))?;
        Ok(secrets
            .into_iter()
            .filter_map(|secret| Self::of(secret, &driver.name_any()))
            .collect())
    }

    fn of(secret: Secret, driver: &str) -> Option<Self> {
        let packed = BASE64_STANDARD
            .decode(&secret.data.as_ref()?.get("release")?.0)
            .ok()?;
        let mut text = Vec::new();
        GzDecoder::new(&packed[..])
            .take(MOST_BYTES)
            .read_to_end(&mut text)
            .ok()?;
        let record: Value = serde_json::from_slice(&text).ok()?;
        let is_ours = |it: &DynamicObject| kind(it) == "CSIDriver" && it.name_any() == driver;
        let driver = documents(&record)
            .filter_map(|(_, object)| object)
            .find(is_ours)?
            .name_any();
        Some(Self {
            name: secret.labels().get("name")?.parse().ok()?,
            secret,
            record,
            driver,
        })
    }

    fn kept_objects(&self) -> impl Iterator<Item = DynamicObject> {
        documents(&self.record)
            .filter_map(|(_, object)| object)
            .filter(|object| KEPT.contains(&kind(object)))
    }

    pub fn kept(&self) -> impl Iterator<Item = String> {
        self.kept_objects()
            .map(|object| format!("{} {}", kind(&object), object.name_any()))
    }

    fn marked(&self) -> Result<ByteString> {
        let mark = |(text, object): (&str, Option<DynamicObject>)| match object
            .filter(|it| KEPT.contains(&kind(it)))
        {
            Some(mut object) => {
                object
                    .annotations_mut()
                    .insert(POLICY.to_owned(), "keep".to_owned());
                serde_saphyr::to_string(&object)
            }
            None => Ok(text.to_owned()),
        };
        let mut record = self.record.clone();
        record["manifest"] = documents(&self.record)
            .map(mark)
            .collect::<Result<Vec<_>, _>>()?
            .join(SEPARATOR)
            .into();
        let mut packer = GzEncoder::new(Vec::new(), Compression::best());
        packer.write_all(record.to_string().as_bytes())?;
        Ok(ByteString(BASE64_STANDARD.encode(packer.finish()?).into()))
    }

    pub async fn keep(&self, cluster: &Cluster) -> Result<()> {
        // The manifest is marked last, so a later run need not touch a class whose conversion
        // may be down.
        for object in self
            .kept_objects()
            .filter(|object| !object.annotations().contains_key(POLICY))
        {
            overlay::keep(cluster, &object).await?;
        }
        let secrets = cluster.within::<Secret>(&self.secret.namespace().unwrap_or_default());
        let metadata = json!({"resourceVersion": self.secret.resource_version()});
        let patch =
            Patch::Merge(json!({"metadata": metadata, "data": {"release": self.marked()?}}));
        let written = cluster
            .call(secrets.patch_metadata(&self.secret.name_any(), &PatchParams::default(), &patch))
            .await;
        written.with_context(|| format!("cannot write the Helm release {}", self.name))?;
        Ok(())
    }

    pub fn remaining(&self) -> Vec<Finding> {
        let (name, namespace) = (&self.name, self.secret.namespace().unwrap_or_default());
        let warning = |subject, detail, fix| Finding {
            state: State::Warning,
            ..Finding::stuck(subject, detail, fix)
        };
        let chart = self.record["chart"]["metadata"]["name"].as_str();
        let old = OLD_DRIVERS
            .iter()
            .find(|it| it.name == self.driver)
            .map_or(self.driver.as_str(), |it| it.chart);
        let detail =
            format!("an upgrade of the release {name} brings {old} back. Afterwards, take it out");
        let fix = match chart == Some(old) {
            true => format!("helm -n {namespace} uninstall {name}"),
            false if self.driver == DRIVER => {
                format!("helm -n {namespace} upgrade {name} CHART-WITHOUT-IT")
            }
            false => format!(
                "helm -n {namespace} upgrade {name} CHART --reuse-values --set {old}.install=false"
            ),
        };
        let mut remaining = vec![warning("helm", detail, fix)];
        if self.driver == DRIVER {
            let detail =
                "installing a release, a stack or a demo brings secret-operator back".to_owned();
            remaining.push(warning(
                "stackablectl",
                detail,
                "stackablectl release install RELEASE --exclude secret".into(),
            ));
        }
        remaining
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MANIFEST: &str = "---\n# Source: driver.yaml\napiVersion: storage.k8s.io/v1\nkind: CSIDriver\nmetadata:\n  name: \
        secrets.stackable.tech\n---\n# Source: set.yaml\napiVersion: apps/v1\nkind: DaemonSet\nmetadata: {name: old}\n";

    fn read(release: ByteString, driver: &str) -> Option<Release> {
        let metadata = json!({"namespace": "ops", "labels": {"name": "secrets"}});
        let secret =
            serde_json::from_value(json!({"metadata": metadata, "data": {"release": release}}))
                .unwrap();
        Release::of(secret, driver)
    }

    #[test]
    fn only_what_must_stay_is_marked_and_a_second_time_changes_nothing() {
        let record =
            json!({"manifest": MANIFEST, "chart": {"metadata": {"name": "secret-operator"}}});
        let (name, driver) = ("secrets".parse().unwrap(), DRIVER.to_owned());
        let packed = Release {
            secret: Secret::default(),
            name,
            record,
            driver,
        }
        .marked()
        .unwrap();
        let release = read(packed.clone(), DRIVER).unwrap();
        let marks =
            documents(&release.record).map(|(_, object)| object.unwrap().annotations().len());
        assert_eq!(Vec::from_iter(marks), [1, 0]);
        assert_eq!(release.marked().unwrap(), packed);
        assert_eq!(
            release.remaining()[0].fix.as_deref(),
            Some("helm -n ops uninstall secrets")
        );
        assert!(
            read(packed, "another.driver").is_none()
                && read(ByteString(b"junk".into()), DRIVER).is_none()
        );
    }
}
