//! What a migration will do, and what it leaves to the user.

use std::path::PathBuf;

use anyhow::{Context, Result};
use k8s_openapi::api::storage::v1::CSIDriver;

use super::{
    backup::Backup,
    classes,
    helm::Release,
    overlay::Overlay,
    predecessor::{Found, Predecessor},
};
use crate::{
    cluster::Cluster,
    output::{Finding, State},
    policy::gaps::{Gap, Gaps, ServedBy, Survey},
};

#[derive(Clone, Copy)]
pub enum Step {
    Save,
    Rehearse,
    Keep,
    Servers,
    Policies,
    Nodes,
}

pub struct Plan {
    pub overlay: Overlay,
    pub backup: Backup,
    pub gaps: Gaps,
    has_kerberos_class: bool,
    pub predecessors: Vec<Predecessor>,
    pub releases: Vec<Release>,
    /// The audiences of tokens that the installed CSIDrivers ask for, and the overlay does not.
    audiences: Vec<String>,
    /// See [`Found::idle`].
    idle: Vec<String>,
}

impl Plan {
    pub async fn build(
        cluster: &Cluster,
        mut overlay: Overlay,
        file: Option<PathBuf>,
    ) -> Result<Self> {
        overlay.check_namespace(&cluster.system)?;
        let drivers = overlay.drivers();
        let (mut audiences, mut releases) = (Vec::new(), Vec::new());
        for driver in &drivers {
            if let Some(installed) = cluster.get(cluster.all::<CSIDriver>(), driver).await? {
                audiences.extend(overlay.carry_over(&installed));
                releases.extend(Release::owning(cluster, &installed).await?);
            }
        }
        let Found {
            running: predecessors,
            idle,
        } = Predecessor::find(cluster, &drivers).await?;
        let classes = classes::read(cluster).await?;
        let readable = classes
            .iter()
            .filter_map(|it| serde_json::from_value(it.clone()).ok());
        let survey = Survey::take(cluster, &Vec::from_iter(readable)).await;
        Ok(Self {
            backup: Backup::read(cluster, &classes, file).await?,
            gaps: Gaps::find(
                &survey.context("cannot find out which classes are in use")?,
                ServedBy::ThisRelease,
            ),
            has_kerberos_class: classes
                .iter()
                .any(|it| it["spec"]["backend"]["kerberosKeytab"].is_object()),
            predecessors,
            releases,
            overlay,
            audiences,
            idle,
        })
    }

    pub fn steps(&self) -> Vec<(Step, Finding)> {
        let stopping = |names: Vec<String>| {
            names
                .iter()
                .map(|name| format!("delete {name}, "))
                .collect::<String>()
        };
        let controllers = stopping(
            self.predecessors
                .iter()
                .flat_map(Predecessor::controllers)
                .collect(),
        );
        let drivers = stopping(
            self.predecessors
                .iter()
                .flat_map(Predecessor::drivers)
                .collect(),
        );
        let kept = self
            .releases
            .iter()
            .flat_map(Release::kept)
            .chain(self.backup.names())
            .collect::<Vec<_>>();
        let allow = |gap: &Gap| {
            format!(
                "add to {} of {} ({})",
                gap.addition.field(),
                gap.class,
                gap.causes()
            )
        };
        let policies = Vec::from_iter(self.gaps.of_classes().map(allow)).join(", ");
        let steps = [
            (Step::Save, "save", self.backup.summary()),
            (
                Step::Rehearse,
                "rehearse",
                (!drivers.is_empty()).then(|| "pull Keyrail's images on every node".into()),
            ),
            (
                Step::Keep,
                "keep",
                (!kept.is_empty()).then(|| format!("mark {} as not to be pruned", kept.join(", "))),
            ),
            (
                Step::Servers,
                "servers",
                Some(format!(
                    "{controllers}apply the CRDs and start Keyrail's servers"
                )),
            ),
            (
                Step::Policies,
                "policies",
                Some(policies).filter(|it| !it.is_empty()),
            ),
            (
                Step::Nodes,
                "nodes",
                Some(format!("{drivers}apply the CSIDrivers and start csi-node")),
            ),
        ];
        let due = |(step, name, detail): (_, _, Option<String>)| {
            Some((step, Finding::new(name, State::Waiting, detail?)))
        };
        steps.into_iter().filter_map(due).collect()
    }

    pub fn remaining(&self) -> Vec<Finding> {
        let mut remaining: Vec<_> =
            obstacles(&self.overlay, &self.predecessors, self.has_kerberos_class).collect();
        remaining.extend(self.gaps.of_volumes.iter().cloned());
        remaining.extend(
            self.gaps.of_classes().map(|gap| Finding {
                state: State::Warning,
                detail: "`policies` makes this change: make it also in any manifest of the class"
                    .to_owned(),
                ..gap.finding()
            }),
        );
        let mut warn =
            |subject, detail: String| remaining.push(Finding::new(subject, State::Warning, detail));
        for audience in &self.audiences {
            warn(
                "overlay",
                format!(
                    "the token audience {audience:?} is kept: add it to the CSIDriver's tokenRequests"
                ),
            );
        }
        for set in &self.idle {
            warn(
                "daemonset",
                format!(
                    "{set} has no Pod and is left alone: if it is the old driver, delete it first"
                ),
            );
        }
        for tool in self
            .predecessors
            .iter()
            .filter_map(Predecessor::gitops_tool)
        {
            warn(
                "gitops",
                format!("{tool} will bring the old driver back: suspend that before you begin"),
            );
        }
        warn(
            "gitops",
            "in any Git repository that installs the old driver, put the overlay in its place"
                .to_owned(),
        );
        remaining.extend(self.releases.iter().flat_map(Release::remaining));
        remaining
    }
}

/// What would be lost with the old driver.
fn obstacles(
    overlay: &Overlay,
    old: &[Predecessor],
    uses_kerberos: bool,
) -> impl Iterator<Item = Finding> {
    let lacks_kerberos = uses_kerberos && !overlay.has_workload("keytab-maker");
    let interval = old
        .iter()
        .find_map(Predecessor::rotation_interval)
        .filter(|_| !overlay.sets_rotation());
    let elsewhere = old
        .iter()
        .map(|it| it.kubelet_dir.as_str())
        .find(|it| overlay.kubelet_dir() != Some(it));
    let obstacles = [
        lacks_kerberos
            .then(|| "there are kerberosKeytab classes: add the component kerberos".to_owned()),
        interval.map(|it| {
            format!("the old driver rotates: give csi-node KEYRAIL_ROTATION_INTERVAL={it}")
        }),
        elsewhere.map(|it| {
            format!("the old driver has the kubelet in {it}: add the component kubelet-dir")
        }),
    ];
    obstacles
        .into_iter()
        .flatten()
        .map(|detail| Finding::new("overlay", State::Stuck, detail))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::{super::predecessor::tests::predecessor, *};

    const USUAL: &str = "/var/lib/kubelet";

    fn overlay(arguments: &[&str], server: &str) -> Overlay {
        let workload = |kind: &str, name: &str, pod: Value| {
            let metadata =
                json!({"name": name, "labels": {"app.kubernetes.io/part-of": "keyrail"}});
            json!({"apiVersion": "apps/v1", "kind": kind, "metadata": metadata, "spec": {"template": {"spec": pod}}})
        };
        let socket =
            json!({"hostPath": {"path": format!("{USUAL}/plugins/secrets.stackable.tech")}});
        let driver = workload(
            "DaemonSet",
            "csi-node",
            json!({"containers": [{"args": arguments}], "volumes": [socket]}),
        );
        from_value(json!([driver, workload("Deployment", server, Value::Null)])).unwrap()
    }

    #[test]
    fn a_run_does_not_begin_while_the_overlay_lacks_something_of_the_old_driver() {
        let rotating = [
            "--enable-secret-rotation=true",
            "--rotation-poll-interval=5m",
        ];
        let plain = || overlay(&[], "issuer");
        for (overlay, old, uses_kerberos, expected) in [
            (plain(), predecessor(USUAL, &[]), false, None),
            (
                plain(),
                predecessor("/k0s", &[]),
                false,
                Some("in /k0s: add the component kubelet-dir"),
            ),
            (
                plain(),
                predecessor(USUAL, &[]),
                true,
                Some("add the component kerberos"),
            ),
            (
                overlay(&[], "keytab-maker"),
                predecessor(USUAL, &[]),
                true,
                None,
            ),
            (
                plain(),
                predecessor(USUAL, &rotating),
                false,
                Some("KEYRAIL_ROTATION_INTERVAL=5m"),
            ),
            (
                plain(),
                predecessor(USUAL, &rotating[..1]),
                false,
                Some("KEYRAIL_ROTATION_INTERVAL=2m"),
            ),
            (
                plain(),
                predecessor(USUAL, &["--enable-secret-rotation=false"]),
                false,
                None,
            ),
            (
                overlay(&["--rotation-interval=1m"], "issuer"),
                predecessor(USUAL, &rotating),
                false,
                None,
            ),
        ] {
            let found: Vec<_> = obstacles(&overlay, &[old], uses_kerberos)
                .map(|it| it.detail)
                .collect();
            assert_eq!(found.len(), usize::from(expected.is_some()), "{found:?}");
            assert!(
                expected.is_none_or(|words| found[0].ends_with(words)),
                "{found:?}"
            );
        }
    }
}
