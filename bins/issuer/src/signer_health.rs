//! Whether a class can sign Pod certificates: its condition `SignsPodCertificates`.

use keyrail_api::pod_certificate::{bundle_name, signer_name};
use keyrail_runtime::clock;
use keyrail_volume::{Notice, ObjectName, Reason};

use crate::{backend::auto_tls::AutoTls, certificates_api::Served, class::Class};

impl Class {
    /// Its backend, if it is to sign Pod certificates.
    pub fn as_signer(&self) -> Result<&AutoTls, Notice> {
        let name = &self.name;
        let no_signer = |cause| {
            let message = format_args!("SecretClass {name} signs no Pod certificates: {cause}");
            Notice::new(Reason::NotASigner, message)
        };
        let backend = self.ca();
        let backend = backend.ok_or_else(|| no_signer("only an autoTls class can"))?;
        match backend.kubelets {
            Some(_) => Ok(backend),
            None => Err(no_signer("set its spec.podCertificates.enabled")),
        }
    }

    pub fn signer_health(&self, served: Option<&Served>) -> Result<Notice, Notice> {
        let backend = self.as_signer()?;
        let starting = || {
            Notice::new(
                Reason::Starting,
                "the issuer has not read the API's versions yet",
            )
        };
        let served = served.ok_or_else(starting)?;
        check_served(served)?;
        let now = clock::now();
        backend.check_can_sign_for_kubelet(now)?;
        let (_, left_out) = backend.cluster_trust_bundle(now)?;
        Ok(signing(&self.name, served, left_out))
    }
}

fn check_served(served: &Served) -> Result<(), Notice> {
    served.requests.as_ref().map(drop).ok_or_else(|| {
        Notice::new(
            Reason::ApiNotServed,
            "the cluster serves no PodCertificateRequests: use Kubernetes 1.37, or from 1.34 switch on \
             the feature gate PodCertificateRequest and its API. CSI volumes need neither",
        )
    })
}

fn signing(class: &ObjectName, served: &Served, left_out: usize) -> Notice {
    let signs = format!("the class signs as {}", signer_name(class));
    let publishes = format!(
        "{signs}, and publishes ClusterTrustBundle {}",
        bundle_name(class)
    );
    match (&served.bundles, left_out) {
        (None, _) => Notice::new(
            Reason::NoTrustBundle,
            format_args!(
                "{signs}, but the cluster serves no ClusterTrustBundles: switch them on, or use a TrustStore"
            ),
        ),
        (_, 0) => Notice::new(Reason::Signing, publishes),
        _ => Notice::new(
            Reason::TrustRootSkipped,
            format_args!(
                "{publishes}. Kubernetes takes only certificates with CA:TRUE and a positive serial number, which leaves out {left_out}"
            ),
        ),
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;
    use kube::core::ApiResource;

    use super::*;

    #[test]
    fn a_class_says_what_the_cluster_lacks() {
        let any = |is_served: bool| is_served.then(|| ApiResource::erase::<Pod>(&()));
        for (requests, bundles, left_out, expected) in [
            (false, true, 0, Err("ApiNotServed")),
            (true, false, 0, Ok("NoTrustBundle")),
            (true, true, 1, Ok("TrustRootSkipped")),
            (true, true, 0, Ok("Signing")),
        ] {
            let served = Served {
                has_cert_manager: false,
                requests: any(requests),
                bundles: any(bundles),
            };
            let class = "tls".parse().unwrap();
            let state = check_served(&served).map(|()| signing(&class, &served, left_out));
            let reason = state
                .as_ref()
                .map(|it| &*it.reason)
                .map_err(|it| &*it.reason);
            assert_eq!(reason, expected);
        }
    }
}
