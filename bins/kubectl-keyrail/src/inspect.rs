//! What Pods' volumes hold, as their node sees it. No key is ever read.

mod request;

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use keyrail_api::summary::{VolumeReport, VolumeSummary};
use keyrail_volume::options::Renewal;
use kube::ResourceExt;
use serde::Serialize;

use crate::{
    cluster::{AT_ONCE, Cluster, is_forbidden, is_running, node_of},
    output::{self, Report},
    selection,
    target::TargetFlags,
    volumes::{Daemon, facts_with_sockets},
};

#[derive(Serialize)]
#[serde(untagged)]
pub enum Answer {
    /// For one Pod that was named.
    One(Inspection),
    Many {
        subject: String,
        items: Vec<Inspection>,
    },
}

#[derive(Serialize)]
pub struct Inspection {
    namespace: String,
    pod: String,
    volumes: Vec<VolumeReport>,
    /// Why this Pod, one of several, could not be inspected.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

const TITLES: [&str; 7] = [
    "VOLUME",
    "ISSUER",
    "EXPIRES",
    "NEXT RENEWAL",
    "SERIAL",
    "SUBJECT",
    "NAMES",
];
const NO_RECORD: &str =
    "Its node has no volume of this Pod on record. If it waits, try `kubectl keyrail explain`.";

impl Report for Answer {
    fn text(&self) -> String {
        match self {
            Self::One(one) if one.volumes.is_empty() => format!("{NO_RECORD}\n"),
            Self::One(one) => {
                let rows = one.volumes.iter().map(|it| row(&it.summary)).collect();
                let remarks = one
                    .remarks()
                    .map(|it| format!("\n{}\n", output::plain(&it)));
                output::table(&TITLES, rows) + &String::from_iter(remarks)
            }
            Self::Many { subject, items } if items.is_empty() => {
                format!(
                    "No running Pod of {} has a certificate, keytab or copied Secret.\n",
                    output::plain(subject)
                )
            }
            Self::Many { items, .. } => text_of_many(items),
        }
    }

    fn is_well(&self) -> bool {
        match self {
            Self::One(one) => one.is_well(),
            Self::Many { items, .. } => items.iter().all(Inspection::is_well),
        }
    }
}

fn text_of_many(items: &[Inspection]) -> String {
    let is_one_namespace = items.iter().all(|it| it.namespace == items[0].namespace);
    let (mut rows, mut remarks) = (Vec::new(), String::new());
    for item in items {
        let pod = match is_one_namespace {
            true => item.pod.clone(),
            false => format!("{}/{}", item.namespace, item.pod),
        };
        for volume in &item.volumes {
            rows.push([vec![pod.clone()], row(&volume.summary)].concat());
        }
        remarks.extend(
            item.remarks()
                .map(|it| format!("{pod}: {}\n", output::plain(&it))),
        );
    }
    if rows.is_empty() {
        return remarks;
    }
    let gap = if remarks.is_empty() { "" } else { "\n" };
    output::table(&[&["POD"], &TITLES[..]].concat(), rows) + gap + &remarks
}

fn row(volume: &VolumeSummary) -> Vec<String> {
    let when = |time: Option<Timestamp>| time.map_or("-".to_owned(), output::relative);
    let certificate = volume.certificate.as_ref();
    let next = match volume.renewal {
        Renewal::Restart if volume.restart_at.is_some() => {
            format!("restart {}", when(volume.restart_at))
        }
        _ => when(volume.renew_at),
    };
    vec![
        volume.volume.clone(),
        certificate.map_or("-".to_owned(), |it| it.issuer.clone()),
        when(certificate.map(|it| it.expires_at)),
        next,
        certificate
            .and_then(|it| it.serial.clone())
            .unwrap_or("-".to_owned()),
        certificate
            .and_then(|it| it.subject.clone())
            .unwrap_or("-".to_owned()),
        certificate.map_or("-".to_owned(), |it| it.names.join(",")),
    ]
}

impl Inspection {
    fn new(pod: &Pod, volumes: Vec<VolumeReport>, error: Option<String>) -> Self {
        Self {
            namespace: pod.namespace().unwrap_or_default(),
            pod: pod.name_any(),
            volumes,
            error,
        }
    }

    fn remarks(&self) -> impl Iterator<Item = String> {
        let troubles = self.volumes.iter().filter_map(|it| {
            let trouble = it.trouble.as_ref()?;
            Some(format!(
                "{}: volume {}: {trouble}",
                trouble.reason, it.summary.volume
            ))
        });
        let absence = self.volumes.is_empty().then(|| NO_RECORD.to_owned());
        troubles.chain(self.error.clone().or(absence))
    }

    fn is_well(&self) -> bool {
        let is_in_order = |volume: &VolumeReport| {
            let certificate = volume.summary.certificate.as_ref();
            volume.trouble.is_none()
                && certificate.is_none_or(|it| it.expires_at > Timestamp::now())
        };
        !self.volumes.is_empty() && self.volumes.iter().all(is_in_order)
    }
}

pub async fn inspect(cluster: &Cluster, flags: &TargetFlags) -> Result<Answer> {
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
    })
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
    match ask(cluster, driver, &pod.uid().unwrap_or_default()).await {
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
