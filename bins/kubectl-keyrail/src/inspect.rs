//! What a Pod's volumes hold, as their csi-node sees it. No key is ever read.

use anyhow::{Context, Result};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use keyrail_api::summary::{VolumeReport, VolumeSummary};
use keyrail_volume::{ObjectName, options::Renewal};
use kube::ResourceExt;
use serde::Serialize;

use crate::{
    cluster::{Cluster, is_running, node_of},
    output::{self, Report},
};

#[derive(Serialize)]
pub struct Inspection {
    volumes: Vec<VolumeReport>,
}

impl Report for Inspection {
    fn text(&self) -> String {
        let when = |time: Option<Timestamp>| time.map_or("-".to_owned(), output::relative);
        let row = |it: &VolumeSummary| {
            let certificate = it.certificate.as_ref();
            let next = match it.renewal {
                Renewal::Restart if it.restart_at.is_some() => {
                    format!("restart {}", when(it.restart_at))
                }
                _ => when(it.renew_at),
            };
            let (issuer, names) = certificate.map_or(("-".to_owned(), "-".to_owned()), |it| {
                (it.issuer.clone(), it.names.join(","))
            });
            vec![
                it.volume.clone(),
                issuer,
                when(certificate.map(|it| it.expires_at)),
                next,
                names,
            ]
        };
        match self.volumes.as_slice() {
            [] => {
                "csi-node has no volume of this Pod on record. If it waits, try `kubectl keyrail explain`.\n".to_owned()
            }
            volumes => {
                let rows = volumes.iter().map(|it| row(&it.summary)).collect();
                let troubles = volumes.iter().filter_map(|it| Some((&it.summary.volume, it.trouble.as_ref()?)));
                let troubles = troubles.map(|(volume, it)| format!("\n{}: volume {volume}: {it}\n", it.reason));
                output::table(&["VOLUME", "ISSUER", "EXPIRES", "NEXT RENEWAL", "NAMES"], rows)
                    + &String::from_iter(troubles)
            }
        }
    }

    fn is_well(&self) -> bool {
        let is_valid = |it: &VolumeSummary| {
            it.certificate
                .as_ref()
                .is_none_or(|it| it.expires_at > Timestamp::now())
        };
        !self.volumes.is_empty()
            && self
                .volumes
                .iter()
                .all(|it| it.trouble.is_none() && is_valid(&it.summary))
    }
}

pub async fn inspect(cluster: &Cluster, name: &ObjectName) -> Result<Inspection> {
    let pod = cluster.pod(name).await?;
    let node = node_of(&pod).with_context(|| {
        format!("Pod {name} is on no node yet: try `kubectl keyrail explain {name}`")
    })?;
    let drivers = cluster.pods_of("csi-node", Some(node)).await?;
    let driver = drivers
        .iter()
        .find(|pod| is_running(pod))
        .with_context(|| format!("no csi-node runs on {node}: try `kubectl keyrail doctor`"))?;
    Ok(Inspection {
        volumes: ask(cluster, driver, &pod.uid().unwrap_or_default()).await?,
    })
}

/// What the csi-node `driver` says of the volumes of the Pod with this UID.
pub async fn ask(cluster: &Cluster, driver: &Pod, pod: &str) -> Result<Vec<VolumeReport>> {
    let page = cluster.page(driver, &format!("volumes/{pod}")).await;
    let page = page.with_context(|| {
        format!(
            "cannot ask csi-node, which needs `get` on pods/proxy in {}",
            cluster.system
        )
    })?;
    serde_json::from_str(&page).with_context(|| format!("csi-node did not answer: {page}"))
}
