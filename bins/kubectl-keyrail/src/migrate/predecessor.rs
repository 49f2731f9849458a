//! The workloads of a driver that Keyrail replaces.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::{
    NamespaceResourceScope,
    api::{
        apps::v1::{DaemonSet, Deployment},
        core::v1::{Pod, PodSpec},
    },
};
use keyrail_api::secrets_store;
use keyrail_volume::DRIVER;
use kube::{
    ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams},
    core::Selector,
};
use serde_json::json;

use super::wait::{self, DownNodes};
use crate::cluster::{Cluster, Kind};

/// A driver that Keyrail replaces.
pub struct OldDriver {
    pub name: &'static str,
    pub chart: &'static str,
    /// The folder of its socket, below the kubelet's directory.
    folder: &'static str,
}

pub const OLD_DRIVERS: [OldDriver; 2] = [
    OldDriver {
        name: DRIVER,
        chart: "secret-operator",
        folder: "/plugins/secrets.stackable.tech",
    },
    OldDriver {
        name: secrets_store::DRIVER,
        chart: "secrets-store-csi-driver",
        folder: "/plugins/csi-secrets-store",
    },
];
const NAME_LABEL: &str = "app.kubernetes.io/name";
/// New Pods cannot mount while an old driver takes its time to end.
const GRACE_SECONDS: u32 = 2;
const AT_ONCE: usize = 32;

impl OldDriver {
    /// `None` unless a Pod with this spec holds the driver's socket, on Linux.
    fn kubelet_dir<'a>(&self, pod: &'a PodSpec) -> Option<&'a str> {
        let system = pod
            .node_selector
            .as_ref()
            .and_then(|it| it.get("kubernetes.io/os"));
        let mut paths = pod
            .volumes
            .iter()
            .flatten()
            .filter_map(|it| Some(&it.host_path.as_ref()?.path));
        let directory = paths.find_map(|path| path.trim_end_matches('/').strip_suffix(self.folder));
        directory.filter(|_| system.is_none_or(|it| it != "windows"))
    }
}

pub struct Predecessor {
    driver: DaemonSet,
    controllers: Vec<Deployment>,
    pub kubelet_dir: String,
}

#[derive(Default)]
pub struct Found {
    pub running: Vec<Predecessor>,
    /// DaemonSets that would hold an old driver's socket, and have no such Pod.
    pub idle: Vec<String>,
}

fn pod_spec(set: &DaemonSet) -> Option<&PodSpec> {
    set.spec.as_ref()?.template.spec.as_ref()
}

fn title(object: &impl Kind) -> String {
    format!(
        "{}/{}",
        object.namespace().unwrap_or_default(),
        object.name_any()
    )
}

async fn pods_of(cluster: &Cluster, set: &DaemonSet) -> Result<Vec<Pod>> {
    let selector = Selector::try_from(
        set.spec
            .as_ref()
            .map(|it| it.selector.clone())
            .unwrap_or_default(),
    )?;
    let api = cluster.within::<Pod>(&set.namespace().unwrap_or_default());
    let mut pods = cluster
        .list(api, ListParams::default().labels_from(&selector))
        .await?;
    pods.retain(|pod| {
        pod.owner_references()
            .iter()
            .any(|owner| Some(&owner.uid) == set.metadata.uid.as_ref())
    });
    Ok(pods)
}

impl Predecessor {
    pub async fn find(cluster: &Cluster, drivers: &[String]) -> Result<Found> {
        let others = ListParams::default().labels("app.kubernetes.io/part-of!=keyrail");
        let sets = cluster
            .list(cluster.all::<DaemonSet>(), others)
            .await
            .context("cannot list DaemonSets")?;
        let mut found = Found::default();
        for old in OLD_DRIVERS
            .iter()
            .filter(|old| drivers.iter().any(|name| name == old.name))
        {
            for set in &sets {
                let Some(kubelet_dir) = pod_spec(set).and_then(|spec| old.kubelet_dir(spec)) else {
                    continue;
                };
                // Any tenant can write a DaemonSet. A Pod with a path of the node has passed
                // admission.
                let pods = pods_of(cluster, set).await?;
                if !pods
                    .iter()
                    .filter_map(|pod| pod.spec.as_ref())
                    .any(|spec| old.kubelet_dir(spec).is_some())
                {
                    found.idle.push(title(set));
                    continue;
                }
                let of_chart = ListParams::default().labels(&format!("{NAME_LABEL}={}", old.chart));
                let controllers = cluster
                    .list(
                        cluster.within(&set.namespace().unwrap_or_default()),
                        of_chart,
                    )
                    .await?;
                found.running.push(Self {
                    driver: set.clone(),
                    controllers,
                    kubelet_dir: kubelet_dir.to_owned(),
                });
            }
        }
        Ok(found)
    }

    pub fn controllers(&self) -> impl Iterator<Item = String> {
        self.controllers
            .iter()
            .map(|it| format!("Deployment {}", title(it)))
    }

    pub fn drivers(&self) -> [String; 1] {
        [format!("DaemonSet {}", title(&self.driver))]
    }

    pub fn gitops_tool(&self) -> Option<&'static str> {
        let mut keys = self
            .driver
            .labels()
            .keys()
            .chain(self.driver.annotations().keys());
        let tools = [
            ("argocd.argoproj.io/", "Argo CD"),
            ("toolkit.fluxcd.io/", "Flux"),
        ];
        keys.find_map(|key| {
            tools
                .into_iter()
                .find_map(|(mark, tool)| key.contains(mark).then_some(tool))
        })
    }

    pub fn rotation_interval(&self) -> Option<String> {
        let arguments = || {
            pod_spec(&self.driver)
                .into_iter()
                .flat_map(|it| &it.containers)
                .flat_map(|it| it.args.iter().flatten())
        };
        arguments().find(|it| {
            ["--enable-secret-rotation", "--enable-secret-rotation=true"].contains(&it.as_str())
        })?;
        Some(
            arguments()
                .find_map(|it| it.strip_prefix("--rotation-poll-interval="))
                .unwrap_or("2m")
                .to_owned(),
        )
    }

    /// Deletes the controllers, since secret-operator's would write its own CRDs over ours.
    pub async fn stop_controllers(&self, cluster: &Cluster) -> Result<()> {
        for controller in &self.controllers {
            delete(cluster, controller).await?;
        }
        Ok(())
    }

    /// Deletes the DaemonSet and waits for its Pods to end. A driver removes its socket as it
    /// exits, which would be csi-node's if that had started already.
    pub async fn stop_drivers(&self, cluster: &Cluster, time_limit: Duration) -> Result<()> {
        let (set, namespace) = (&self.driver, self.driver.namespace().unwrap_or_default());
        let (pods, down) = (
            cluster.within::<Pod>(&namespace),
            DownNodes::read(cluster).await?,
        );
        let its_pods = async || anyhow::Ok(down.leave_out(pods_of(cluster, set).await?));
        // The kubelet does not shorten a grace period that has begun, so the Pods go first. Any
        // that replace them have the short one too.
        let template = json!({"spec": {"terminationGracePeriodSeconds": GRACE_SECONDS}});
        let strategy = json!({"type": "OnDelete", "rollingUpdate": null});
        let hurried =
            Patch::Merge(json!({"spec": {"updateStrategy": strategy, "template": template}}));
        let sets = cluster.within::<DaemonSet>(&namespace);
        cluster
            .call(sets.patch_metadata(&set.name_any(), &PatchParams::default(), &hurried))
            .await?;
        let soon = DeleteParams::default().grace_period(GRACE_SECONDS);
        let end = async |pod: Pod| match cluster.call(pods.delete(&pod.name_any(), &soon)).await {
            Err(error) if !error.is_not_found() => Err(error),
            _ => Ok(()),
        };
        stream::iter(its_pods().await?)
            .map(Ok)
            .try_for_each_concurrent(AT_ONCE, end)
            .await?;
        delete(cluster, set).await?;
        wait::until(time_limit, async || match its_pods().await?.first() {
            Some(pod) => bail!("Pod {} has not ended", title(pod)),
            None => Ok(()),
        })
        .await
    }
}

async fn delete<K: Kind<Scope = NamespaceResourceScope>>(
    cluster: &Cluster,
    workload: &K,
) -> Result<()> {
    let api = cluster.within::<K>(&workload.namespace().unwrap_or_default());
    match cluster
        .call(api.delete(&workload.name_any(), &DeleteParams::background()))
        .await
    {
        Err(error) if !error.is_not_found() => {
            Err(error).with_context(|| format!("cannot delete {}", title(workload)))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
pub mod tests {
    use serde_json::{Value, from_value};

    use super::*;

    pub fn predecessor(kubelet_dir: &str, arguments: &[&str]) -> Predecessor {
        let template = json!({"spec": {"containers": [{"name": "driver", "args": arguments}]}});
        let driver = from_value(json!({"spec": {"selector": {}, "template": template}})).unwrap();
        Predecessor {
            driver,
            controllers: Vec::new(),
            kubelet_dir: kubelet_dir.to_owned(),
        }
    }

    #[test]
    fn a_driver_is_known_by_the_folder_of_its_socket() {
        let windows = json!({"kubernetes.io/os": "windows"});
        for (path, selector, expected) in [
            (
                "/var/lib/kubelet/plugins/secrets.stackable.tech",
                Value::Null,
                Some("/var/lib/kubelet"),
            ),
            (
                "/k0s/kubelet/plugins/secrets.stackable.tech/",
                Value::Null,
                Some("/k0s/kubelet"),
            ),
            (
                "/var/lib/kubelet/plugins/secrets.stackable.tech",
                windows,
                None,
            ),
            (
                "/var/lib/kubelet/plugins/listeners.stackable.tech",
                Value::Null,
                None,
            ),
        ] {
            let volumes = json!([{"name": "socket", "hostPath": {"path": path}}]);
            let pod =
                from_value(json!({"containers": [], "volumes": volumes, "nodeSelector": selector}))
                    .unwrap();
            assert_eq!(OLD_DRIVERS[0].kubelet_dir(&pod), expected, "{path}");
        }
    }
}
