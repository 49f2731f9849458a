//! The certificate that this instance shows.

use std::{fmt, sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use keyrail_kube::{Key, Mirror};
use keyrail_pki::Certificate;
use keyrail_runtime::Check;
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio::{sync::watch, time::timeout};

use crate::rotation::{IDENTITY, entry};

pub struct Serving {
    pub key: Key,
    pub secrets: Mirror<Secret>,
    /// The last good one, which outlives a Secret that was deleted or damaged.
    current: watch::Sender<Option<Identity>>,
    is_valid: Check,
}

#[derive(Clone)]
struct Identity {
    config: Arc<ServerConfig>,
    expires: Timestamp,
}

impl Serving {
    pub fn new(key: Key, secrets: Mirror<Secret>, is_valid: Check) -> Self {
        Self {
            key,
            secrets,
            current: watch::Sender::new(None),
            is_valid,
        }
    }

    pub fn config(&self) -> Option<Arc<ServerConfig>> {
        self.current
            .borrow()
            .as_ref()
            .map(|identity| identity.config.clone())
    }

    pub async fn follow(&self) {
        let mut changes = self.secrets.changes();
        loop {
            if let Some(identity) = self
                .secrets
                .get(&self.key)
                .and_then(|secret| Identity::read(entry(&secret, IDENTITY)))
            {
                self.current.send_replace(Some(identity));
            }
            loop {
                self.report();
                if timeout(Duration::from_secs(1), changes.any()).await.is_ok() {
                    break;
                }
            }
        }
    }

    fn report(&self) {
        let pend = |cause: &dyn fmt::Display| {
            self.is_valid
                .pend(format_args!("Secret {} {cause}", self.key))
        };
        match (
            self.current.borrow().as_ref(),
            self.secrets.loaded().cause(),
        ) {
            (Some(identity), _) if Timestamp::now() < identity.expires => self.is_valid.pass(),
            (_, Some(cause)) => pend(&format_args!("has not been read yet ({cause})")),
            _ if self.secrets.get(&self.key).is_none() => {
                pend(&"does not exist: apply Keyrail's kustomization again")
            }
            _ => pend(&"has no valid certificate yet: the Lease holder writes one"),
        }
    }
}

impl Identity {
    fn read(pem: &[u8]) -> Option<Self> {
        let (certificate, key) = (
            CertificateDer::from_pem_slice(pem).ok()?,
            PrivateKeyDer::from_pem_slice(pem).ok()?,
        );
        let builder = ServerConfig::builder_with_provider(Arc::new(
            rustls::crypto::aws_lc_rs::default_provider(),
        ));
        let config = builder
            .with_safe_default_protocol_versions()
            .ok()?
            .with_no_client_auth()
            .with_single_cert(vec![certificate], key)
            .ok()?;
        Some(Self {
            config: Arc::new(config),
            expires: Certificate::from_pem(pem).ok()?.not_after(),
        })
    }
}
