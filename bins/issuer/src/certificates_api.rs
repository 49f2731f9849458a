//! Which versions of PodCertificateRequest and ClusterTrustBundle the cluster serves, and whether it
//! has cert-manager.

use std::time::Duration;

use keyrail_kube::{CallError, call};
use kube::{
    Client,
    core::{ApiResource, GroupVersionKind},
};
use tokio::{sync::watch, time::sleep};

use crate::signal::Signal;

const GROUP: &str = "certificates.k8s.io";
/// Best first. `v1` has no field for the key that a 1.35 kubelet sends, so it comes second.
const VERSIONS: [&str; 3] = ["v1beta1", "v1", "v1alpha1"];
const REQUESTS: (&str, &str) = ("PodCertificateRequest", "podcertificaterequests");
const BUNDLES: (&str, &str) = ("ClusterTrustBundle", "clustertrustbundles");
/// An upgrade of the cluster changes the answer.
const ASK_EVERY: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_secs(2);

/// The version to use of each kind, if it is served at all.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Served {
    pub requests: Option<ApiResource>,
    pub bundles: Option<ApiResource>,
    pub has_cert_manager: bool,
}

impl Served {
    /// Takes `version` for each of its `plurals` that has no better one yet.
    fn add(&mut self, version: &str, plurals: &[String]) {
        for (chosen, (kind, plural)) in
            [(&mut self.requests, REQUESTS), (&mut self.bundles, BUNDLES)]
        {
            if chosen.is_none() && plurals.iter().any(|it| it == plural) {
                let kind = GroupVersionKind::gvk(GROUP, version, kind);
                *chosen = Some(ApiResource::from_gvk_with_plural(&kind, plural));
            }
        }
    }
}

#[derive(Default)]
pub struct CertificatesApi(watch::Sender<Option<Served>>);

impl CertificatesApi {
    /// `None` until the API server has first answered.
    pub fn served(&self) -> Option<Served> {
        self.0.borrow().clone()
    }

    /// Keeps the answer current, for ever. It raises `changed` for each new one.
    pub async fn discover(&self, client: &Client, changed: &Signal) {
        loop {
            match ask(client).await {
                Ok(served) => {
                    if self.served().as_ref() != Some(&served) {
                        let [requests, bundles] = [&served.requests, &served.bundles]
                            .map(|it| it.as_ref().map_or("none", |it| it.version.as_str()));
                        tracing::info!(requests, bundles, "found the versions of {GROUP}");
                        self.0.send_replace(Some(served));
                        changed.raise();
                    }
                    sleep(ASK_EVERY).await;
                }
                Err(error) => {
                    tracing::debug!(%error, "cannot find the versions of {GROUP}");
                    sleep(RETRY_AFTER).await;
                }
            }
        }
    }

    /// Runs `work` while the kind that `pick` takes is served, and anew for each other version.
    pub async fn while_served(
        &self,
        pick: fn(Served) -> Option<ApiResource>,
        work: impl AsyncFn(&ApiResource),
    ) {
        let mut changes = self.0.subscribe();
        loop {
            let resource = changes.borrow_and_update().clone().and_then(pick);
            let working = async {
                if let Some(resource) = &resource {
                    work(resource).await;
                }
                std::future::pending().await
            };
            tokio::select! {
                _ = changes.wait_for(|it| it.clone().and_then(pick) != resource) => {}
                () = working => {}
            }
        }
    }
}

async fn ask(client: &Client) -> Result<Served, CallError> {
    let mut served = Served::default();
    for version in VERSIONS {
        match call(client.list_api_group_resources(&format!("{GROUP}/{version}"))).await {
            Err(error) if error.is_not_found() => {}
            list => {
                let plurals = list?.resources.into_iter().map(|it| it.name);
                served.add(version, &Vec::from_iter(plurals));
            }
        }
    }
    served.has_cert_manager =
        match call(client.list_api_group_resources("cert-manager.io/v1")).await {
            Err(error) if error.is_not_found() => false,
            list => list.map(|_| true)?,
        };
    Ok(served)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_release_gets_the_version_that_all_its_kubelets_can_use() {
        let (alpha, beta, stable) = ("v1alpha1", "v1beta1", "v1");
        for (release, requests, bundles, expected) in [
            ("gates off", &[][..], &[][..], [None, None]),
            ("1.33", &[], &[beta], [None, Some(beta)]),
            ("1.34", &[alpha], &[alpha, beta], [Some(alpha), Some(beta)]),
            ("1.35", &[beta], &[beta], [Some(beta); 2]),
            (
                "1.37, beta on",
                &[stable, beta],
                &[stable],
                [Some(beta), Some(stable)],
            ),
            ("1.37", &[stable], &[stable], [Some(stable); 2]),
        ] {
            let mut served = Served::default();
            for version in VERSIONS {
                let plurals = [(requests, REQUESTS.1), (bundles, BUNDLES.1)]
                    .into_iter()
                    .filter(|(versions, _)| versions.contains(&version))
                    .map(|(_, plural)| plural.to_owned());
                served.add(version, &Vec::from_iter(plurals));
            }
            let chosen = [&served.requests, &served.bundles]
                .map(|it| it.as_ref().map(|it| it.version.as_str()));
            assert_eq!(chosen, expected, "{release}");
        }
    }
}
