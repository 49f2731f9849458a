//! Private keys. They are made here, and never leave the node.

use std::{num::NonZero, sync::Arc};

use keyrail_pki::{Error, KeyType, PrivateKey};
use tokio::sync::Semaphore;

pub struct Keys {
    /// More RSA keys at once than there are cores would only make each of them late.
    cores: Arc<Semaphore>,
}

impl Keys {
    pub fn new() -> Self {
        Self { cores: Arc::new(Semaphore::new(std::thread::available_parallelism().map_or(1, NonZero::get))) }
    }

    pub async fn take(&self, key_type: KeyType) -> Result<PrivateKey, Error> {
        // This takes microseconds, and a deleting Pod must not queue for it.
        if matches!(key_type, KeyType::P256 | KeyType::P384) {
            return PrivateKey::generate(key_type);
        }
        let core = self.cores.clone().acquire_owned().await;
        let generated = tokio::task::spawn_blocking(move || {
            let _core = core;
            PrivateKey::generate(key_type)
        });
        generated.await.map_err(|error| Error::Crypto(error.to_string()))?
    }
}
