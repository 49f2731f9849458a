//! A Helm release's life: install, upgrade, uninstall, and install again.

use anyhow::{Result, ensure};
use serde_json::json;

use super::Trial;
use super::site::Site;
use crate::cluster::node::Node;
use crate::command::Run;
use crate::kubectl::name_of;
use crate::release::Release;
use crate::wait;

const NAMESPACE: &str = "security";
const OWN_CLASS: &str = "internal";

/// `helm` names the set of tools that has the Helm to use.
pub fn life_cycle(trial: &Trial, site: &Site, helm: &str) -> Result<()> {
    let program = trial.state.tools.apart(helm).path("helm");
    let home = trial.state.path(helm);
    let helm = |args: &[&str]| {
        eprintln!("helm {}", args.join(" "));
        let mut command = site
            .cluster
            .command(Node::Node1, &trial.state.dir, &program)?;
        for variable in ["HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME"] {
            command.env(variable, &home);
        }
        command
            .args(args)
            .args(["--namespace", NAMESPACE, "--wait"])
            .read()
    };
    let deploy = |verb: &str, release: &Release| {
        let chart = release.chart();
        helm(&[
            verb,
            "keyrail",
            &chart,
            "--version",
            &release.version,
            "--plain-http",
        ])
        .inspect_err(|_| crate::deploy::report(&site.kubectl, NAMESPACE))?;
        site.await_release(NAMESPACE, release)
    };

    let labels = json!({ "pod-security.kubernetes.io/enforce": "privileged" });
    let metadata = json!({ "name": NAMESPACE, "labels": labels });
    site.apply(
        &json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": metadata }).to_string(),
    )?;
    deploy("install", &trial.candidate)?;
    let default_ca = site.mount("installed", "tls")?;
    site.apply(&own_class())?;
    let own_ca = site.mount("installed-own", OWN_CLASS)?;
    ensure!(own_ca != default_ca, "two classes have one CA");

    deploy("upgrade", &trial.release)?;
    ensure!(
        site.verify("installed")? == default_ca,
        "the upgrade changed a running Pod's CA"
    );
    ensure!(
        site.mount("upgraded", "tls")? == default_ca,
        "the upgrade changed the CA"
    );

    // Without csi-node, nothing would unmount their volumes.
    site.kubectl
        .read(&["delete", "pods", "--all", "--timeout=3m"])?;
    let kept = must_stay(site)?;
    helm(&["uninstall", "keyrail"])?;
    wait::until("Keyrail's Pods to end", || {
        let pods = site.kubectl.list(&["-n", NAMESPACE, "pods"])?;
        ensure!(pods.is_empty(), "{} are left", pods.len());
        Ok(())
    })?;
    let left = must_stay(site)?;
    ensure!(left == kept, "the uninstall left {left:?} of {kept:?}");

    deploy("install", &trial.release)?;
    ensure!(
        site.mount("again", "tls")? == default_ca,
        "the class tls has a new CA"
    );
    ensure!(
        site.mount("again-own", OWN_CLASS)? == own_ca,
        "the class {OWN_CLASS} has a new CA"
    );
    Ok(())
}

fn own_class() -> String {
    let secret = json!({ "name": "internal-ca", "namespace": NAMESPACE });
    let class = json!({
        "apiVersion": "secrets.stackable.tech/v1alpha2",
        "kind": "SecretClass",
        "metadata": { "name": OWN_CLASS },
        "spec": { "backend": { "autoTls": { "ca": { "secret": secret, "autoGenerate": true } } } },
    });
    class.to_string()
}

/// The CRDs, the classes and their CAs, each with its UID.
fn must_stay(site: &Site) -> Result<Vec<String>> {
    let mut objects = site
        .kubectl
        .list(&["customresourcedefinitions,secretclasses"])?;
    let cas = ["secret/secret-provisioner-tls-ca", "secret/internal-ca"];
    objects.extend(site.kubectl.list(&["-n", NAMESPACE, cas[0], cas[1]])?);
    let describe = |it| format!("{} {}", name_of(it), it["metadata"]["uid"]);
    Ok(objects.iter().map(describe).collect())
}
