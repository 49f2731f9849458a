//! What Pods' volumes hold, as their node sees it. No key is ever read.

mod answer;
mod request;

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use keyrail_api::summary::{MOST_PODS, VolumeReport};
use keyrail_volume::duration;
use kube::ResourceExt;

use self::answer::{Answer, Inspection};
use crate::{
    cluster::{AT_ONCE, Cluster, is_forbidden, is_running, node_of},
    selection,
    target::TargetFlags,
    volumes::{Daemon, facts_with_sockets},
};

#[derive(clap::Args)]
pub struct InspectFlags {
    #[command(flatten)]
    pub target: TargetFlags,
    /// Show only certificates in use that expire within this time, such as 48h, and fail if any do
    #[arg(long, value_name = "TIME", value_parser = duration::parse)]
    expiring_within: Option<Duration>,
}

pub async fn inspect(cluster: &Cluster, flags: &InspectFlags) -> Result<Answer> {
    let mut answer = gather(cluster, &flags.target).await?;
    answer.sort();
    Ok(match flags.expiring_within {
        Some(time) => answer.expiring_by(Timestamp::now().saturating_add(time)?),
        None => answer,
    })
}

async fn gather(cluster: &Cluster, flags: &TargetFlags) -> Result<Answer> {
    let cluster = &cluster.snapshot();
    let mut found = selection::select(cluster, flags).await?;
    ensure!(
        found.namespaces.is_empty() && (found.is_search || found.trust_stores.is_empty()),
        "only Pods have certificates: name a Pod, a workload or a class, or a namespace with -n"
    );
    if let ([pod], true) = (found.pods.as_slice(), found.is_single) {
        let volumes = volumes_of(cluster, pod).await?;
        return Ok(Answer::One(Inspection::new(pod, volumes, None)));
    }
    found
        .pods
        .retain(|pod| facts_with_sockets(pod).is_some_and(|it| !it.is_finished));
    ask_each_node(cluster, &found.pods).await;
    let one = async |pod| match volumes_of(cluster, pod).await {
        Ok(volumes) => Inspection::new(pod, volumes, None),
        Err(error) => Inspection::new(pod, Vec::new(), Some(format!("{error:#}"))),
    };
    Ok(Answer::Many {
        items: stream::iter(&found.pods)
            .map(&one)
            .buffered(AT_ONCE)
            .collect()
            .await,
        subject: found.subject,
        expiring_by: None,
    })
}

/// Leaves the answers in the snapshot. The Pods of a node that gives none are asked about one by one,
/// which finds the cause or another way.
async fn ask_each_node(cluster: &Cluster, pods: &[Pod]) {
    let mut uids = BTreeMap::<_, Vec<_>>::new();
    for pod in pods {
        for daemon in facts_with_sockets(pod).iter().flat_map(Daemon::serving) {
            uids.entry((daemon.name, node_of(pod)))
                .or_default()
                .extend(pod.uid());
        }
    }
    let ask = async |daemon, node: Option<&str>, uids: &[String]| {
        let drivers = cluster.pods_of(daemon, Some(node?)).await.ok()?;
        let path = format!("pods/{}", uids.join(","));
        let page = cluster
            .page(drivers.iter().find(|it| is_running(it))?, &path)
            .await
            .ok()?;
        for (uid, reports) in serde_json::from_str::<BTreeMap<String, _>>(&page).ok()? {
            known_reports(cluster, daemon, &uid, Some(reports)).await;
        }
        Some(())
    };
    let questions = uids
        .iter()
        .flat_map(|(place, all)| all.chunks(MOST_PODS).map(move |it| (*place, it)));
    let answers = stream::iter(questions).map(|((daemon, node), uids)| ask(daemon, node, uids));
    answers.buffer_unordered(AT_ONCE).count().await;
}

/// What the snapshot has, or else `new`.
async fn known_reports(
    cluster: &Cluster,
    daemon: &str,
    uid: &str,
    new: Option<Vec<VolumeReport>>,
) -> Option<Vec<VolumeReport>> {
    cluster
        .remember(format!("{daemon}/{uid}"), async { new })
        .await
}

pub async fn volumes_of(cluster: &Cluster, pod: &Pod) -> Result<Vec<VolumeReport>> {
    let name = pod.name_any();
    let node = node_of(pod).with_context(|| {
        format!("Pod {name} is on no node yet: try `kubectl keyrail explain {name}`")
    })?;
    let mut reports = Vec::new();
    for daemon in facts_with_sockets(pod).iter().flat_map(Daemon::serving) {
        reports.extend(reports_of(cluster, daemon, node, pod).await?);
    }
    Ok(reports)
}

async fn reports_of(
    cluster: &Cluster,
    daemon: Daemon,
    node: &str,
    pod: &Pod,
) -> Result<Vec<VolumeReport>> {
    let uid = pod.uid().unwrap_or_default();
    if let Some(reports) = known_reports(cluster, daemon.name, &uid, None).await {
        return Ok(reports);
    }
    let drivers = match cluster.pods_of(daemon.name, Some(node)).await {
        Err(error) if is_forbidden(&error) => {
            return request::by_annotation(cluster, daemon, pod).await;
        }
        drivers => drivers?,
    };
    let Some(driver) = drivers.iter().find(|pod| is_running(pod)) else {
        bail!(
            "no {} runs on {node}: try `kubectl keyrail doctor`",
            daemon.name
        );
    };
    match ask(cluster, driver, &uid).await {
        // Some platforms let the API server reach no Pod's admin port.
        Err(refusal) => request::by_annotation(cluster, daemon, pod)
            .await
            .with_context(|| format!("{refusal:#}. Besides")),
        reports => reports,
    }
}

/// What `driver`, a Pod of a [`Daemon`], says of the volumes of the Pod with this UID, on its admin port.
pub async fn ask(cluster: &Cluster, driver: &Pod, pod: &str) -> Result<Vec<VolumeReport>> {
    let name = driver.labels().get("app.kubernetes.io/name");
    let name = name.map_or("the driver", String::as_str);
    let page = cluster.page(driver, &format!("volumes/{pod}")).await;
    let page = page.with_context(|| {
        format!(
            "cannot ask {name}, which needs `get` on pods/proxy in {}",
            cluster.system
        )
    })?;
    serde_json::from_str(&page).with_context(|| format!("{name} did not answer: {page}"))
}
