//! The key of the digests in workloads' records. Whoever can read a workload cannot test a guess at
//! a value against them.

use std::time::Duration;

use aws_lc_rs::{hmac, rand};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use keyrail_kube::{CallError, call, save};
use kube::{Api, Client};

/// It is installed empty, since cluster-gate may create no Secret.
const SECRET: &str = "roll-digests";
const ENTRY: &str = "key";
const LENGTH: usize = 32;

pub struct DigestKey(hmac::Key);

impl DigestKey {
    pub fn new(bytes: &[u8]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, bytes))
    }

    /// The stored one, or a new one if that is lost. Every workload is then recorded anew.
    pub async fn load(client: &Client, namespace: &str) -> Self {
        let secrets = Api::<Secret>::namespaced(client.clone(), namespace);
        loop {
            let mut new = vec![0; LENGTH];
            if rand::fill(&mut new).is_ok() {
                match stored_or(&secrets, &new).await {
                    Ok(bytes) => return Self::new(&bytes),
                    Err(error) if error.is_not_found() => {
                        tracing::error!(
                            "Secret {SECRET} is gone, so a change during a restart will be missed: apply the manifests again"
                        );
                        return Self::new(&new);
                    }
                    Err(error) => {
                        tracing::warn!(%error, "cannot read Secret {SECRET}, so nothing rolls")
                    }
                }
            }
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
    }

    pub fn digest<'a>(&self, parts: impl IntoIterator<Item = &'a [u8]>) -> String {
        let mut context = hmac::Context::with_key(&self.0);
        for part in parts {
            context.update(&part.len().to_be_bytes());
            context.update(part);
        }
        hex::encode(&context.sign().as_ref()[..8])
    }
}

async fn stored_or(secrets: &Api<Secret>, new: &[u8]) -> Result<Vec<u8>, CallError> {
    let mut secret = call(secrets.get(SECRET)).await?;
    let data = secret.data.get_or_insert_default();
    if let Some(ByteString(stored)) = data.get(ENTRY).filter(|it| it.0.len() >= LENGTH) {
        return Ok(stored.clone());
    }
    data.insert(ENTRY.to_owned(), ByteString(new.to_vec()));
    save(secrets, &secret).await.map(|_| new.to_vec())
}
