//! The user's overlay, applied a part at a time.

use std::{
    collections::{HashMap, hash_map::Entry},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::storage::v1::CSIDriver;
use keyrail_kube::CallError;
use keyrail_volume::DRIVER;
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, Patch, PatchParams},
    discovery::{self, ApiCapabilities},
};
use serde_json::{Value, json};
use tokio::process::Command;

use super::helm;
use crate::cluster::Cluster;

/// kubectl's own, so that applying the overlay by hand later meets no conflict.
const FIELD_MANAGER: &str = "kubectl";
/// These can have fields that cannot be changed, and deleting one harms no volume.
const REPLACEABLE: [&str; 2] = ["CSIDriver", "StorageClass"];

#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    /// What the rehearsal needs, and the old driver does not notice.
    Prerequisites,
    Servers,
    /// What cannot be there beside the old driver.
    Nodes,
}

#[cfg_attr(test, derive(serde::Deserialize))]
pub struct Overlay(Vec<DynamicObject>);

pub fn kind(object: &DynamicObject) -> &str {
    object.types.as_ref().map_or("", |types| &types.kind)
}

fn is_csi_node(object: &DynamicObject) -> bool {
    kind(object) == "DaemonSet" && object.name_any() == "csi-node"
}

fn part(object: &DynamicObject) -> Part {
    match kind(object) {
        "Namespace" | "ServiceAccount" | "ResourceQuota" | "PriorityClass" | "Secret" => {
            Part::Prerequisites
        }
        "Role" | "RoleBinding" | "ClusterRole" | "ClusterRoleBinding" => Part::Prerequisites,
        _ if kind(object) == "CSIDriver" || is_csi_node(object) => Part::Nodes,
        _ => Part::Servers,
    }
}

impl Overlay {
    pub async fn render(directory: &Path) -> Result<Self> {
        let run = Command::new("kubectl")
            .args(["kustomize", "--"])
            .arg(directory)
            .output()
            .await;
        let (run, shown) = (
            run.context("cannot run kubectl: put it on PATH")?,
            directory.display(),
        );
        ensure!(
            run.status.success(),
            "cannot build {shown}: {}",
            String::from_utf8_lossy(&run.stderr).trim()
        );
        let objects = serde_saphyr::from_multiple(&String::from_utf8_lossy(&run.stdout));
        let overlay = Self(objects.with_context(|| format!("cannot read what {shown} builds"))?);
        let is_keyrail =
            overlay.csi_node().is_some() && overlay.drivers().iter().any(|name| name == DRIVER);
        ensure!(
            is_keyrail,
            "{shown} does not install Keyrail: name an overlay of deploy/kustomize/base"
        );
        Ok(overlay)
    }

    pub fn check_namespace(&self, expected: &str) -> Result<()> {
        let found = self
            .csi_node()
            .and_then(ResourceExt::namespace)
            .unwrap_or_default();
        ensure!(
            found == expected,
            "the overlay installs into {found}: add --keyrail-namespace {found}"
        );
        Ok(())
    }

    pub fn csi_node(&self) -> Option<&DynamicObject> {
        self.0.iter().find(|object| is_csi_node(object))
    }

    pub fn drivers(&self) -> Vec<String> {
        self.0
            .iter()
            .filter(|object| kind(object) == "CSIDriver")
            .map(ResourceExt::name_any)
            .collect()
    }

    /// Keyrail's own. The user may have added others.
    pub fn workloads(&self) -> impl Iterator<Item = &DynamicObject> {
        let is_ours = |it: &&DynamicObject| {
            it.labels()
                .get("app.kubernetes.io/part-of")
                .is_some_and(|it| it == "keyrail")
        };
        self.0
            .iter()
            .filter(is_ours)
            .filter(|it| ["DaemonSet", "Deployment", "StatefulSet"].contains(&kind(it)))
    }

    pub fn servers(&self) -> impl Iterator<Item = &DynamicObject> {
        self.workloads()
            .filter(|it| kind(it) != "DaemonSet" && it.data["spec"]["replicas"] != 0)
    }

    pub fn kubelet_dir(&self) -> Option<&str> {
        let volumes = self.csi_node()?.data["spec"]["template"]["spec"]["volumes"].as_array()?;
        volumes.iter().find_map(|it| {
            it["hostPath"]["path"]
                .as_str()?
                .strip_suffix(&format!("/plugins/{DRIVER}"))
        })
    }

    pub fn has_workload(&self, name: &str) -> bool {
        self.workloads().any(|workload| workload.name_any() == name)
    }

    pub fn sets_rotation(&self) -> bool {
        let container = self
            .csi_node()
            .map(|it| it.data["spec"]["template"]["spec"]["containers"].to_string());
        container.is_some_and(|it| {
            it.contains("KEYRAIL_ROTATION_INTERVAL") || it.contains("--rotation-interval")
        })
    }

    /// Keeps an installed CSIDriver's tokens, and its owner for a later run. Returns the audiences
    /// that were new.
    pub fn carry_over(&mut self, installed: &CSIDriver) -> Vec<String> {
        let name = installed.name_any();
        let Some(object) = self
            .0
            .iter_mut()
            .find(|it| kind(it) == "CSIDriver" && it.name_any() == name)
        else {
            return Vec::new();
        };
        // One by one, because to apply even an empty map of annotations is a change.
        for (key, value) in helm::ownership(installed) {
            object.annotations_mut().insert(key, value);
        }
        let mut requests = installed.spec.token_requests.clone().unwrap_or_default();
        let mut own = object.data["spec"]["tokenRequests"]
            .as_array()
            .cloned()
            .unwrap_or_default();
        requests.retain(|request| own.iter().all(|it| it["audience"] != request.audience));
        own.extend(requests.iter().map(|request| json!(request)));
        if !own.is_empty() {
            object.data["spec"]["tokenRequests"] = own.into();
        }
        requests
            .into_iter()
            .map(|request| request.audience)
            .collect()
    }

    pub async fn apply(&self, cluster: &Cluster, wanted: Part) -> Result<()> {
        let mut objects: Vec<_> = self
            .0
            .iter()
            .filter(|object| part(object) == wanted)
            .collect();
        // The kubelet reads the CSIDriver when csi-node registers.
        objects.sort_by_key(|object| is_csi_node(object));
        let mut apis = Apis::of(cluster);
        for object in objects {
            let applied = async { apply(cluster, &apis.get(object).await?, object).await }.await;
            applied
                .with_context(|| format!("cannot apply {} {}", kind(object), object.name_any()))?;
        }
        Ok(())
    }
}

/// Asks the API server about each kind once.
struct Apis<'a> {
    cluster: &'a Cluster,
    kinds: HashMap<GroupVersionKind, (ApiResource, ApiCapabilities)>,
}

impl<'a> Apis<'a> {
    fn of(cluster: &'a Cluster) -> Self {
        Self {
            cluster,
            kinds: HashMap::new(),
        }
    }

    async fn get(&mut self, object: &DynamicObject) -> Result<Api<DynamicObject>> {
        let client = self.cluster.client.clone();
        let kind = GroupVersionKind::try_from(object.types.as_ref().context("it has no kind")?)?;
        let (resource, capabilities) = match self.kinds.entry(kind) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let found = self
                    .cluster
                    .call(discovery::pinned_kind(&client, new.key()))
                    .await?;
                new.insert(found)
            }
        };
        Ok(
            match object
                .namespace()
                .filter(|_| capabilities.scope == discovery::Scope::Namespaced)
            {
                Some(namespace) => Api::namespaced_with(client, &namespace, resource),
                None => Api::all_with(client, resource),
            },
        )
    }
}

async fn apply(cluster: &Cluster, api: &Api<DynamicObject>, object: &DynamicObject) -> Result<()> {
    let name = object.name_any();
    let (forced, patch) = (
        PatchParams::apply(FIELD_MANAGER).force(),
        Patch::Apply(object),
    );
    match cluster
        .call(api.patch_metadata(&name, &forced, &patch))
        .await
    {
        Err(CallError::Status { code: 422, message })
            if REPLACEABLE.contains(&kind(object))
                && (message.contains("immutable") || message.contains("forbidden")) =>
        {
            cluster
                .call(api.delete(&name, &DeleteParams::default()))
                .await?;
            cluster
                .call(api.patch_metadata(&name, &forced, &patch))
                .await?;
        }
        applied => drop(applied?),
    }
    if REPLACEABLE.contains(&kind(object)) {
        mark(cluster, api, object).await
    } else {
        Ok(())
    }
}

/// What tells Helm, Argo CD and Flux not to delete an object along with whatever installed it. The
/// first keeps kubectl from deleting a namespace or CRD.
fn keep_marks() -> Value {
    json!({
        keyrail_api::KEEP_ANNOTATION: "true",
        helm::POLICY: "keep",
        "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
        "kustomize.toolkit.fluxcd.io/prune": "disabled",
    })
}

pub async fn keep(cluster: &Cluster, object: &DynamicObject) -> Result<()> {
    mark(cluster, &Apis::of(cluster).get(object).await?, object).await
}

async fn mark(cluster: &Cluster, api: &Api<DynamicObject>, object: &DynamicObject) -> Result<()> {
    let marks = Patch::Merge(json!({"metadata": {"annotations": keep_marks()}}));
    match cluster
        .call(api.patch_metadata(&object.name_any(), &PatchParams::default(), &marks))
        .await
    {
        Err(error) if !error.is_not_found() => Err(error)
            .with_context(|| format!("cannot mark {} {}", kind(object), object.name_any())),
        _ => Ok(()),
    }
}
