//! Who has a certificate: by the nodes' volume records, by cert-manager's requests, or else by the
//! issuers' audit records.

mod sought;

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use futures::{AsyncBufReadExt, StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use keyrail_api::{
    cert_manager::CertificateRequest,
    summary::{CertificateSummary, Sighting},
};
use keyrail_kube::CallError;
use keyrail_pki::Certificate;
use kube::{
    ResourceExt,
    api::{ListParams, LogParams},
};
use serde::Serialize;
use serde_json::Value;

pub use self::sought::Sought;
use crate::{
    cluster::{AT_ONCE, Cluster, is_forbidden, node_of},
    inspect::volumes_of,
    output::{self, Report, counted},
    volumes::{Daemon, facts_with_sockets},
};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Answer {
    sought: String,
    /// A copied Secret's certificate can be in many Pods.
    holders: Vec<Holder>,
    /// Those of cert-manager that it was the answer to.
    requests: Vec<Request>,
    /// Looked for only if there is neither.
    records: Vec<Value>,
    /// Where it could still be.
    not_searched: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Holder {
    namespace: String,
    pod: String,
    volume: String,
    service_account: String,
    node: String,
    certificate: CertificateSummary,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    namespace: String,
    name: String,
    /// The Certificate or Pod that it was made for, as `<kind> <name>`.
    owner: Option<String>,
    username: Option<String>,
    expires_at: Timestamp,
}

impl Request {
    fn if_for(request: CertificateRequest, sought: &Sought) -> Option<Self> {
        let leaf = Certificate::from_pem(&request.status.certificate.as_ref()?.0).ok()?;
        let owner = request.owner_references().first();
        (sought.is(&leaf.serial()) || sought.is(&leaf.sha256())).then(|| Self {
            namespace: request.namespace().unwrap_or_default(),
            name: request.name_any(),
            owner: owner.map(|it| format!("{} {}", it.kind, it.name)),
            username: request.spec.username.clone(),
            expires_at: leaf.not_after(),
        })
    }

    fn text(&self) -> String {
        let Self {
            namespace, name, ..
        } = self;
        let owner = self
            .owner
            .as_ref()
            .map(|it| format!(", for {it}"))
            .unwrap_or_default();
        let user = self
            .username
            .as_ref()
            .map(|it| format!(" {it} asked."))
            .unwrap_or_default();
        format!(
            "CertificateRequest {namespace}/{name} has it{owner}.{user} {}.",
            validity(self.expires_at)
        )
    }
}

impl Report for Answer {
    fn text(&self) -> String {
        let mut lines = Vec::from_iter(self.holders.iter().map(|it| {
            format!(
                "Pod {}/{} holds it, in volume {}. ServiceAccount {}, node {}. {}.",
                it.namespace,
                it.pod,
                it.volume,
                it.service_account,
                it.node,
                validity(it.certificate.expires_at)
            )
        }));
        lines.extend(self.requests.iter().map(Request::text));
        if lines.is_empty() {
            lines.push(format!("No running Pod was found with {}.", self.sought));
            lines.extend(self.records.iter().map(describe));
            if self.records.is_empty() {
                lines.push(
                    "If it was renewed or its Pod is gone, search your stored audit records for it.".to_owned(),
                );
            }
        }
        lines.extend(
            self.not_searched
                .iter()
                .map(|it| format!("Not searched: {it}")),
        );
        lines.iter().map(|it| output::plain(it) + "\n").collect()
    }

    fn is_well(&self) -> bool {
        !(self.holders.is_empty() && self.requests.is_empty())
    }
}

fn describe(record: &Value) -> String {
    let at = |path| record.pointer(path).and_then(Value::as_str).unwrap_or("-");
    let given = if record["certificateRequest"].is_object() {
        let [namespace, name, user] = [
            "/certificateRequest/namespace",
            "/certificateRequest/name",
            "/certificateRequest/username",
        ]
        .map(at);
        format!(
            "CertificateRequest {namespace}/{name} at {}. {user} asked",
            at("/time")
        )
    } else if record["bundleEndpoint"].is_object() {
        format!(
            "the bundle endpoint of SecretClass {} at {}",
            at("/class"),
            at("/time")
        )
    } else {
        let [namespace, name, time, volume, account, node] = [
            "/pod/namespace",
            "/pod/name",
            "/time",
            "/volume",
            "/serviceAccount",
            "/node",
        ]
        .map(at);
        format!(
            "Pod {namespace}/{name} at {time}, for volume {volume}. ServiceAccount {account}, node {node}"
        )
    };
    let expiry = at("/certificate/notAfter").parse();
    let expiry = expiry.map_or("Its expiry is not known".to_owned(), validity);
    format!("It was given to {given}. {expiry}.")
}

fn validity(expiry: Timestamp) -> String {
    let verb = if expiry > Timestamp::now() {
        "expires"
    } else {
        "expired"
    };
    format!("It {verb} {}, at {expiry:.0}", output::relative(expiry))
}

pub async fn find(cluster: &Cluster, sought: Sought) -> Result<Answer> {
    let mut answer = Answer {
        sought: sought.to_string(),
        ..Answer::default()
    };
    let pods = match Daemon::all_pods(cluster).await {
        Ok(drivers) => candidates(cluster, &drivers, &sought, &mut answer.not_searched).await?,
        Err(error) if is_forbidden(&error) => {
            let namespace = &cluster.namespace;
            let others = format!("other namespaces than {namespace}, for lack of rights");
            answer.not_searched.push(others);
            let pods = cluster.list(cluster.within(namespace), ListParams::default());
            pods.await
                .with_context(|| format!("cannot list the Pods of {namespace}"))?
        }
        Err(error) => return Err(error.into()),
    };
    let mut inspected = stream::iter(&pods)
        .filter_map(async |pod| {
            Some((
                pod,
                facts_with_sockets(pod).filter(|it| !it.is_finished && it.node.is_some())?,
            ))
        })
        .map(async |(pod, facts)| (pod, facts, volumes_of(cluster, pod).await))
        .buffered(AT_ONCE)
        .boxed_local();
    while let Some((pod, facts, volumes)) = inspected.next().await {
        let volumes = volumes.unwrap_or_else(|error| {
            answer
                .not_searched
                .push(format!("Pod {}: {error:#}", facts.id));
            Vec::new()
        });
        for volume in volumes.into_iter().map(|it| it.summary) {
            let held = volume.program.and_then(|it| it.certificate);
            let mut both = volume.certificate.into_iter().chain(held);
            if let Some(certificate) = both.find(|it| it.is_known_by(sought.hex())) {
                answer.holders.push(Holder {
                    namespace: facts.id.namespace.to_string(),
                    pod: pod.name_any(),
                    volume: volume.volume,
                    service_account: facts.service_account.clone(),
                    node: node_of(pod).unwrap_or_default().to_owned(),
                    certificate,
                });
            }
        }
    }
    if answer.holders.is_empty() {
        match requests(cluster, &sought).await {
            Ok(requests) => answer.requests = requests,
            Err(error) if error.is_not_found() || is_forbidden(&error) => {}
            Err(error) => answer
                .not_searched
                .push(format!("CertificateRequests: {error}")),
        }
    }
    if !answer.is_well() {
        match records(cluster, &sought).await {
            Ok(records) => answer.records = records,
            Err(error) => answer
                .not_searched
                .push(format!("the issuers' logs: {error:#}")),
        }
    }
    Ok(answer)
}

/// The Pods of the nodes that say that they have it.
async fn candidates(
    cluster: &Cluster,
    drivers: &[Pod],
    sought: &Sought,
    not_searched: &mut Vec<String>,
) -> Result<Vec<Pod>> {
    let ask = async |driver| {
        let path = format!("certificates/{}", sought.hex());
        anyhow::Ok(serde_json::from_str::<Sighting>(
            &cluster.page(driver, &path).await?,
        )?)
    };
    let answers = stream::iter(drivers).map(&ask).buffered(AT_ONCE);
    let (mut nodes, mut unknown) = (BTreeSet::new(), 0);
    for (driver, sighting) in drivers.iter().zip(answers.collect::<Vec<_>>().await) {
        let node = node_of(driver).unwrap_or_default();
        match sighting {
            Ok(sighting) => {
                unknown += sighting.unknown;
                nodes.extend(sighting.is_here.then_some(node));
            }
            Err(error) => not_searched.push(format!(
                "node {node}, whose {} cannot be asked: {error}",
                driver.name_any()
            )),
        }
    }
    if unknown > 0 {
        let volumes = counted(unknown, "volume");
        not_searched.push(format!(
            "{volumes} not renewed since an upgrade from a release that kept no serials"
        ));
    }
    let mut pods = Vec::new();
    for node in nodes {
        let here = ListParams::default().fields(&format!("spec.nodeName={node}"));
        pods.extend(cluster.list(cluster.all(), here).await?);
    }
    Ok(pods)
}

/// Of all namespaces, or failing that of the user's.
async fn requests(cluster: &Cluster, sought: &Sought) -> Result<Vec<Request>, CallError> {
    let scan = async |api| {
        cluster
            .scan(api, &ListParams::default(), |it| {
                Request::if_for(it, sought)
            })
            .await
    };
    match scan(cluster.all()).await {
        Err(error) if is_forbidden(&error) => scan(cluster.within(&cluster.namespace)).await,
        found => found,
    }
}

/// From the logs that the running issuers still have.
async fn records(cluster: &Cluster, sought: &Sought) -> Result<Vec<Value>> {
    let (api, mut found) = (cluster.within::<Pod>(&cluster.system), Vec::new());
    for issuer in cluster.pods_of("issuer", None).await? {
        let (name, params) = (issuer.name_any(), LogParams::default());
        let log = cluster.call(api.log_stream(&name, &params)).await?;
        let matches = log
            .lines()
            .try_filter_map(async |line| Ok(sought.record_in(&line)));
        let read = tokio::time::timeout(cluster.time_limit, matches.try_collect::<Vec<_>>());
        found.extend(
            read.await
                .context("they take longer than --request-timeout")??,
        );
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_expired_certificate_is_not_called_valid() {
        for (year, words) in [(2000, "It expired "), (2999, "It expires in ")] {
            let record = json!({"certificate": {"notAfter": format!("{year}-01-01T00:00:00Z")}});
            assert!(describe(&record).contains(words), "{}", describe(&record));
        }
    }
}
