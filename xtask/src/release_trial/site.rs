//! An empty cluster that can pull from the trial's registry, and the checks that scenarios share.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::registry::LoopbackRegistry;
use crate::cluster::Cluster;
use crate::command::Run;
use crate::kubectl::{Kubectl, is_ready, name_of};
use crate::processes::group::Group;
use crate::release::Release;
use crate::{deploy, wait};

const WORKLOADS: &str = "daemonsets,deployments,statefulsets";

pub struct Site<'a> {
    pub cluster: &'a Cluster<'a>,
    pub kubectl: Kubectl,
    _registries: Group,
}

impl<'a> Site<'a> {
    pub fn start(cluster: &'a Cluster, registry: &LoopbackRegistry) -> Result<Self> {
        cluster.start_empty()?;
        Ok(Self {
            cluster,
            kubectl: cluster.kubectl()?,
            _registries: registry.serve_nodes(cluster)?,
        })
    }

    pub fn apply(&self, manifest: &str) -> Result<()> {
        let mut apply = self
            .kubectl
            .command(&["apply", "--server-side", "--filename=-"]);
        apply.feed(manifest.as_bytes()).map(drop)
    }

    pub fn workloads(&self, namespace: &str) -> Result<Vec<Value>> {
        self.kubectl.list(&["-n", namespace, WORKLOADS])
    }

    /// Waits for Keyrail's Pods, and checks that they are `release`'s, as its defaults have them.
    pub fn await_release(&self, namespace: &str, release: &Release) -> Result<()> {
        self.await_pulled(namespace, release)?;
        let architectures = json!(Vec::from_iter(
            release.architectures.iter().map(|it| it.name())
        ));
        let images = BTreeSet::from_iter(release.servers.iter().map(|name| release.image(name)));
        for workload in self.workloads(namespace)? {
            let name = name_of(&workload);
            let pod = &workload["spec"]["template"]["spec"];
            let image = pod["containers"][0]["image"].as_str().unwrap_or_default();
            ensure!(
                name == "nats" || images.contains(image),
                "{name} runs {image}"
            );
            let required =
                &pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
            let allowed = &required["nodeSelectorTerms"][0]["matchExpressions"][0]["values"];
            ensure!(
                *allowed == architectures,
                "{name} may run on {allowed}, not {architectures}"
            );
        }
        Ok(())
    }

    /// Only an image that a node has pulled has its repository in its id.
    fn await_pulled(&self, namespace: &str, release: &Release) -> Result<()> {
        deploy::await_rollout(&self.kubectl, namespace)?;
        let pods = self.kubectl.list(&["-n", namespace, "pods"])?;
        ensure!(!pods.is_empty(), "{namespace} has no Pods");
        for pod in pods {
            let id = pod["status"]["containerStatuses"][0]["imageID"].as_str();
            // The issuer may have begun to replace a NATS server since.
            let Some(id) = id.filter(|id| !id.is_empty()) else {
                continue;
            };
            let is_pulled = id.starts_with(&release.repository(""));
            ensure!(
                is_pulled,
                "{} runs {id}, which is not from the registry",
                name_of(&pod)
            );
        }
        Ok(())
    }

    /// Starts a Pod with both kinds of volume, and returns the CA that signed their certificates.
    pub fn mount(&self, pod: &str, class: &str) -> Result<String> {
        eprintln!("Mounting the class {class} in the Pod {pod}");
        let manifest = include_str!("tenant.yaml");
        let manifest = manifest.replace("NAME", pod).replace("CLASS", class);
        // A new cluster has no default ServiceAccount at first.
        wait::until("the Pod to be admitted", || self.apply(&manifest))?;
        wait::until(&format!("the Pod {pod}"), || {
            ensure!(
                is_ready(&self.kubectl.get(&["pod", pod])?),
                "it is not ready"
            );
            Ok(())
        })
        .inspect_err(|_| deploy::report(&self.kubectl, "default"))?;
        self.verify(pod)
    }

    /// Returns the CA of a Pod that [`Self::mount`] started, if its certificates are still valid.
    pub fn verify(&self, pod: &str) -> Result<String> {
        let script = "openssl verify -CAfile /inline/ca.crt -verify_hostname \
                      web.default.svc.cluster.local /inline/tls.crt /claimed/tls.crt >&2 \
                      && cat /inline/ca.crt";
        self.kubectl.read(&["exec", pod, "--", "sh", "-c", script])
    }
}
