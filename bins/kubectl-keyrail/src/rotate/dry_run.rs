//! What a CA rotation would touch, and how long it would take.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use keyrail_api::{
    pod::{PodFacts, PodView, RESTART_ANNOTATION},
    secret_class::{AutoTls, Backend, SecretClass},
};
use keyrail_issuance::rotation::RotationPolicy;
use keyrail_volume::options::{Options, Renewal, RenewalMode};
use kube::{ResourceExt, api::ListParams};
use serde::Serialize;

use crate::{
    cluster::Cluster,
    output::{self, Report, counted},
    policy::{ClassPolicy, NamespaceLabels, namespace_labels},
    sockets,
};

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Forecast {
    /// The class, and the others that keep their CA in the same Secret.
    classes: Vec<String>,
    pods: usize,
    namespaces: usize,
    /// Pods that get the new CA while they run.
    renewed_in_place: usize,
    /// Those of them that are restarted if their program does not read it.
    restarted_unless_read: usize,
    /// Pods that get it by a restart.
    restarted: usize,
    /// Those of `restarted` whose restart time is later than the new CA would begin to sign.
    restarted_early: usize,
    /// Pods with only a `podCertificate` of those classes, which nothing can renew early.
    renewed_by_kubelet: usize,
    signs_from: Timestamp,
    completes_at: Timestamp,
    /// A rotation is under way, and the command would only follow that.
    is_under_way: bool,
}

impl Report for Forecast {
    fn text(&self) -> String {
        let mut text = format!(
            "Rotating the CA of {} would reach {} in {} (dry run).\n  Renewed in place: {}\n  Restarted: {}, of which {} early\n",
            self.classes.join(", "),
            counted(self.pods, "Pod"),
            counted(self.namespaces, "namespace"),
            self.renewed_in_place,
            self.restarted,
            self.restarted_early,
        );
        if self.restarted_unless_read > 0 {
            text += &format!(
                "  Of those renewed in place, restarted unless they read their new files: {}\n",
                self.restarted_unless_read
            );
        }
        if self.renewed_by_kubelet > 0 {
            text += &format!(
                "  Renewed by the kubelet, and never early: {}\n",
                self.renewed_by_kubelet
            );
        }
        text += &match self.is_under_way {
            true => {
                "  A rotation is under way. Without --within, no other would start.\n".to_owned()
            }
            false => format!(
                "  The new CA would sign {}, and the old one would go {}.\n",
                output::relative(self.signs_from),
                output::relative(self.completes_at)
            ),
        };
        text
    }

    fn is_well(&self) -> bool {
        true
    }
}

pub async fn forecast(
    cluster: &Cluster,
    class: &SecretClass,
    within: Option<Duration>,
    is_under_way: bool,
) -> Result<Forecast> {
    let all = cluster
        .list(cluster.all::<SecretClass>(), ListParams::default())
        .await?;
    let scheduled = ListParams::default().fields("spec.nodeName!=");
    let running = |pod: PodView| pod.facts_for_issuer().filter(|it| !it.is_finished);
    let pods = cluster.scan(cluster.all(), &scheduled, running).await;
    let mut pods = pods.context("cannot list the Pods of all namespaces, to count them")?;
    let default = sockets::default_class(cluster).await;
    let sockets = pods.iter_mut().flat_map(|pod| &mut pod.sockets);
    for class in sockets.flat_map(|it| &mut it.class) {
        *class = class.take().or(default.clone());
    }
    Ok(Forecast {
        is_under_way,
        ..predict(
            class,
            &all,
            &pods,
            &namespace_labels(cluster).await?,
            within,
            Timestamp::now(),
        )?
    })
}

fn auto_tls(class: &SecretClass) -> Option<&AutoTls> {
    match &class.spec.backend {
        Backend::AutoTls(settings) => Some(settings),
        _ => None,
    }
}

fn policy(settings: &AutoTls) -> Result<RotationPolicy> {
    Ok(RotationPolicy {
        lifetime: settings.ca.ca_certificate_lifetime.parse()?,
        retirement: settings.ca.ca_certificate_retirement_duration.parse()?,
        longest_allowed: settings.max_certificate_lifetime.parse()?,
    })
}

fn predict(
    class: &SecretClass,
    all: &[SecretClass],
    pods: &[PodFacts],
    labels: &NamespaceLabels,
    within: Option<Duration>,
    now: Timestamp,
) -> Result<Forecast> {
    let Some(settings) = auto_tls(class) else {
        bail!("SecretClass {} has no CA", class.name_any());
    };
    let sharing: Vec<_> = all
        .iter()
        .filter_map(|other| Some((other, auto_tls(other)?)))
        .filter(|(_, other)| other.ca.secret == settings.ca.secret)
        .collect();
    let mut namespaces = BTreeSet::new();
    let (mut renewed_in_place, mut restarts) = (0, Vec::new());
    let (mut renewed_by_kubelet, mut restarted_unless_read) = (0, 0);
    for pod in pods {
        let is_shared = |name: &str| sharing.iter().any(|(it, _)| it.name_any() == name);
        let is_signed_for = pod
            .certificate_sources()
            .iter()
            .any(|it| is_shared(it.class.as_str()));
        let (mut renewals, mut is_auto) = (Vec::new(), false);
        for volume in &pod.volumes {
            let Ok(options) = Options::parse(&volume.options) else {
                continue;
            };
            let Some((class, _)) = sharing
                .iter()
                .find(|(it, _)| it.name_any() == options.class.as_str())
            else {
                continue;
            };
            let mode = options.renewal_mode(class.spec.renewal, volume.is_inline);
            let has_sub_path = pod.sub_path_container(&volume.name).is_some();
            is_auto |= mode == Some(RenewalMode::Auto);
            renewals.push(match mode {
                Some(RenewalMode::Auto) if has_sub_path => Renewal::Restart,
                mode => mode.into(),
            });
        }
        for class in pod.sockets.iter().flat_map(|it| &it.class).flatten() {
            if is_shared(class.as_str()) {
                renewals.push(Renewal::InPlace);
            }
        }
        if renewals.is_empty() && !is_signed_for {
            continue;
        }
        namespaces.insert(&pod.id.namespace);
        if renewals.contains(&Renewal::Restart) {
            restarts.push(restart_time(pod));
        } else if renewals.is_empty() {
            renewed_by_kubelet += 1;
        } else {
            renewed_in_place += 1;
            restarted_unless_read += usize::from(is_auto);
        }
    }
    let mut longest = Duration::ZERO;
    for (class, settings) in &sharing {
        let (signs_requests, class) = (class.spec.requests().is_some(), ClassPolicy::of(class)?);
        let given = |pod: &PodFacts| {
            pod.longest_lifetime(&class.rules(labels.get(pod.id.namespace.as_str())))
        };
        let mut lifetime = pods.iter().map(given).max().unwrap_or_default();
        // The issuer allows for SVIDs whether or not a Pod has one.
        let of_svids = settings.spiffe.iter().map(|it| &it.x509_lifetime);
        for least in of_svids.chain(&settings.min_certificate_lifetime) {
            lifetime = lifetime.max(least.parse()?);
        }
        if signs_requests {
            lifetime = Duration::MAX;
        }
        longest = longest.max(lifetime.min(policy(settings)?.longest_certificate()));
    }
    let notices = sharing.iter().map(|(it, _)| it.spec.least_notice());
    let notice = notices.max().unwrap_or_default();
    let (longest, within) = (longest.max(notice), within.map(|it| it.max(notice * 2)));
    let times = policy(settings)?.force(longest, within, now);
    let (signs_from, completes_at) = (times.signs_from, times.retires);
    Ok(Forecast {
        classes: sharing.iter().map(|(class, _)| class.name_any()).collect(),
        pods: renewed_in_place + restarts.len() + renewed_by_kubelet,
        namespaces: namespaces.len(),
        renewed_in_place,
        restarted_unless_read,
        restarted: restarts.len(),
        restarted_early: restarts
            .iter()
            .flatten()
            .filter(|time| **time > signs_from)
            .count(),
        renewed_by_kubelet,
        signs_from,
        completes_at,
        is_under_way: false,
    })
}

fn restart_time(pod: &PodFacts) -> Option<Timestamp> {
    let annotations = pod.annotations.iter();
    let times = annotations.filter(|(key, _)| key.starts_with(RESTART_ANNOTATION));
    times.filter_map(|(_, time)| time.parse().ok()).min()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{NOW, at, object};

    fn class(name: &str, secret: &str) -> SecretClass {
        let ca = json!({"secret": {"namespace": "pki", "name": secret}, "autoGenerate": true});
        object(json!({"metadata": {"name": name}, "spec": {"backend": {"autoTls": {"ca": ca}}}}))
    }

    fn pod(namespace: &str, class: &str, restart: Option<i64>) -> PodFacts {
        let renewal = restart.map_or("in-place", |_| "restart");
        let options =
            json!({"secrets.stackable.tech/class": class, "keyrail.dev/renewal": renewal});
        let volume = json!({"name": "tls", "csi": {"driver": "secrets.stackable.tech", "volumeAttributes": options}});
        let annotations = restart.map(|time| json!({format!("{RESTART_ANNOTATION}a"): at(time)}));
        let metadata =
            json!({"namespace": namespace, "name": "a", "uid": "1", "annotations": annotations});
        let pod: PodView = object(json!({"metadata": metadata, "spec": {"volumes": [volume]}}));
        pod.facts().unwrap()
    }

    #[test]
    fn pods_of_every_class_with_the_ca_are_counted_and_only_haste_restarts_early() {
        let classes = [
            class("tls", "ca"),
            class("twin", "ca"),
            class("other", "own"),
        ];
        let pods = [
            pod("shop", "tls", None),
            pod("shop", "tls", Some(600)),
            pod("bank", "twin", Some(7200)),
            pod("mill", "other", Some(7200)),
        ];
        let day = 24 * 3600 + 60;
        for (within, early, signs) in [(None, 0, day), (Some(7200), 1, 3600), (Some(60), 2, 30)] {
            let within = within.map(Duration::from_secs);
            let it = predict(
                &classes[0],
                &classes,
                &pods,
                &Default::default(),
                within,
                NOW,
            )
            .unwrap();
            assert_eq!(it.classes, ["tls", "twin"]);
            assert_eq!(
                (it.pods, it.namespaces, it.renewed_in_place, it.restarted),
                (3, 2, 1, 2)
            );
            assert_eq!(
                (it.restarted_early, it.signs_from, it.completes_at),
                (early, at(signs), at(2 * signs))
            );
        }
    }
}
