//! What a Pod's volumes hold, as their csi-node has it on record. No key is ever read.

use anyhow::{Context, Result};
use jiff::Timestamp;
use keyrail_api::summary::VolumeSummary;
use keyrail_volume::{ObjectName, options::Renewal};
use kube::ResourceExt;
use serde::Serialize;

use crate::{
    cluster::{Cluster, is_ready, node_of},
    output::{self, Report},
};

#[derive(Serialize)]
pub struct Inspection {
    volumes: Vec<VolumeSummary>,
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
            volumes => output::table(
                &["VOLUME", "ISSUER", "EXPIRES", "NEXT RENEWAL", "NAMES"],
                volumes.iter().map(row).collect(),
            ),
        }
    }

    fn is_well(&self) -> bool {
        !self.volumes.is_empty()
            && self
                .volumes
                .iter()
                .filter_map(|it| it.certificate.as_ref())
                .all(|it| it.expires_at > Timestamp::now())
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
        .find(|pod| is_ready(pod))
        .with_context(|| format!("no csi-node is ready on {node}: try `kubectl keyrail doctor`"))?;
    let page = cluster
        .page(
            driver,
            &format!("volumes/{}", pod.uid().unwrap_or_default()),
        )
        .await;
    let page = page.with_context(|| {
        format!(
            "cannot ask csi-node, which needs `get` on pods/proxy in {}",
            cluster.system
        )
    })?;
    Ok(Inspection {
        volumes: serde_json::from_str(&page)
            .with_context(|| format!("csi-node did not answer: {page}"))?,
    })
}
