//! A Secret that is labelled for a class. Anyone may label one, so the issuer keeps little of it in
//! memory.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Secret;
use keyrail_fair::weight;
use keyrail_kube::{Key, call};
use keyrail_volume::{Notice, Reason};
use kube::{Api, Client, api::ObjectMeta};

use crate::{rate_limit::Meter, watches::ObjectData};

/// Each Secret in a page of a list may have a megabyte.
pub const PAGE: u32 = 25;
/// Room for a key, its chain and a few CAs. A larger Secret is read for each mount.
const LARGEST_KEPT: usize = 16 << 10;

pub struct Labelled {
    kept: Arc<ObjectData>,
    is_whole: bool,
    /// What its data takes in memory.
    size: usize,
}

impl Labelled {
    pub fn new(mut secret: Secret) -> Self {
        // `kubectl apply` puts a second copy of the data there.
        secret.metadata.annotations = None;
        let data = || {
            secret
                .data
                .iter()
                .flatten()
                .map(|(key, value)| (key, &value.0))
        };
        let size = weight::of_map(data());
        let is_whole = data()
            .map(|(key, value)| key.len() + value.len())
            .sum::<usize>()
            <= LARGEST_KEPT;
        secret.data.take_if(|_| !is_whole);
        Self {
            kept: Arc::new(secret.into()),
            is_whole,
            size,
        }
    }

    pub fn weight(&self) -> usize {
        self.kept.weight()
    }

    pub fn metadata(&self) -> &ObjectMeta {
        &self.kept.metadata
    }

    pub fn version(&self) -> String {
        self.kept.version()
    }

    /// The Secret's data in exactly this version, since another may have other labels.
    pub async fn contents(
        &self,
        client: &Client,
        key: &Key,
        meter: &Meter<'_>,
    ) -> Result<Arc<ObjectData>, Notice> {
        if self.is_whole {
            return meter.charge(self.size).map(|()| self.kept.clone());
        }
        let _permit = meter.charge_reads(1, self.size).await?;
        let read =
            call(Api::<Secret>::namespaced(client.clone(), &key.namespace).get_opt(&key.name))
                .await;
        let read = read.map_err(|error| {
            Notice::new(
                Reason::KeyrailUnavailable,
                format_args!("the issuer cannot read Secret {key}: {error}"),
            )
        })?;
        let changed = || {
            Notice::new(
                Reason::WaitingForSecret,
                format_args!("Secret {key} has just changed, and is read again"),
            )
        };
        read.map(ObjectData::from)
            .filter(|read| read.version() == self.version())
            .map(Arc::new)
            .ok_or_else(changed)
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::ByteString;

    use super::*;

    #[test]
    fn only_a_small_secrets_data_is_kept() {
        for (size, keys_kept) in [(LARGEST_KEPT - 1, 1), (LARGEST_KEPT, 0)] {
            let data = Some([("k".to_owned(), ByteString(vec![0; size]))].into());
            assert_eq!(
                Labelled::new(Secret {
                    data,
                    ..Secret::default()
                })
                .kept
                .data
                .len(),
                keys_kept
            );
        }
    }
}
