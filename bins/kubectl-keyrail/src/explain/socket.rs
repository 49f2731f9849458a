//! The steps of a volume of `csi.spiffe.io`.

use k8s_openapi::api::{core::v1::Pod, storage::v1::CSIDriver};
use keyrail_api::{
    pod::PodFacts,
    socket::{DRIVER, SocketVolume},
};
use kube::ResourceExt;

use super::{
    class, files, node,
    pod::{Case, given_mount},
    steps,
};
use crate::{
    cluster::{Cluster, REINSTALL, is_running, node_of},
    inspect,
    output::{Finding, State},
    sockets,
    volumes::Daemon,
};

const STEP: &str = "socket";

pub async fn steps(case: &Case<'_>, facts: &PodFacts, volume: &SocketVolume) -> Vec<Finding> {
    let (cluster, pod) = (case.cluster, case.pod);
    let is_mounted = files::is_mounted(pod);
    if volume.class.is_err() {
        return vec![class(cluster, pod, volume).await];
    }
    if facts.is_finished || (is_mounted && !case.is_thorough) {
        return vec![last(case, facts, volume).await];
    }
    let (node, bus, class, last) = tokio::join!(
        driver(cluster, pod),
        steps::servers(cluster, false),
        class(cluster, pod, volume),
        last(case, facts, volume),
    );
    let behind = [Finding::or_unknown("bus", bus), class].map(|it| given_mount(it, is_mounted));
    // Unlike files, a socket is of no use without its driver.
    [node].into_iter().chain(behind).chain([last]).collect()
}

async fn driver(cluster: &Cluster, pod: &Pod) -> Finding {
    if let Ok(None) = cluster.get(cluster.all::<CSIDriver>(), DRIVER).await {
        let cause =
            format_args!("the driver {DRIVER} is not installed: add the component workload-api");
        return Finding::stuck("node", cause, REINSTALL);
    }
    node::step(cluster, pod, DRIVER).await
}

/// Whether the class can serve the namespace. What else is wrong with it comes in the Pod's Events.
pub async fn class(cluster: &Cluster, pod: &Pod, volume: &SocketVolume) -> Finding {
    let name = match &volume.class {
        Err(fault) => return Finding::stuck("options", fault, steps::edit(pod)),
        Ok(Some(named)) => Some(named.clone()),
        Ok(None) => sockets::default_class(cluster).await,
    };
    let Some(name) = name else {
        let detail = "the volume has the default class, and the issuer's settings cannot be read";
        return Finding::new("class", State::Unknown, detail);
    };
    Finding::or_unknown(
        "class",
        class::alone(cluster, &name, pod.namespace().as_deref()).await,
    )
}

/// What workload-api says of the SVID, or failing that, what the Events do.
async fn last(case: &Case<'_>, facts: &PodFacts, volume: &SocketVolume) -> Finding {
    let (cluster, pod, name) = (case.cluster, case.pod, volume.name.as_str());
    let mounted = Finding {
        subject: STEP.to_owned(),
        ..files::mounted(pod)
    };
    if mounted.state != State::Ok || facts.is_finished {
        return mounted;
    }
    let reported = case.events.trouble(name);
    let by_events = reported.map_or(mounted, |it| {
        Finding::stuck(STEP, &it.message, case.describe())
    });
    let Ok(drivers) = cluster
        .pods_of(Daemon::WORKLOAD_API.name, node_of(pod))
        .await
    else {
        return by_events;
    };
    let Some(driver) = drivers.iter().find(|it| is_running(it)) else {
        let cause = "no workload-api runs on the Pod's node, so nothing answers on its socket";
        return Finding::stuck(STEP, cause, "kubectl keyrail doctor");
    };
    if !case.is_thorough && reported.is_none() {
        return by_events;
    }
    let reports = inspect::ask(cluster, driver, facts.id.uid.as_str()).await;
    let Some(report) = reports
        .into_iter()
        .flatten()
        .find(|it| it.summary.volume == name)
    else {
        return by_events;
    };
    match (report.trouble, report.summary.certificate) {
        (Some(trouble), _) => Finding::stuck(STEP, trouble, case.describe()),
        (None, Some(svid)) => Finding::new(
            STEP,
            State::Ok,
            format_args!("it serves {}", svid.names.join(", ")),
        ),
        (None, None) => Finding::new(STEP, State::Waiting, "workload-api is getting its SVID"),
    }
}
