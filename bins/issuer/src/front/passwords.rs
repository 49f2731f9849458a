//! The passwords of PKCS#12 stores. One from a Secret is read for each question, and cached for
//! an outage.

use std::{collections::HashMap, time::Duration};

use k8s_openapi::api::core::v1::Secret;
use keyrail_caller::THROUGH_OUTAGE;
use keyrail_fair::{Budget, Reservation, weight};
use keyrail_kube::{CallError, Key, call};
use keyrail_volume::{
    Notice, ObjectName, Reason, keys,
    options::{Format, Output, Password, PasswordSource},
};
use kube::{Api, Client};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use crate::{access::SecretAccess, rate_limit::Meter, watches::ObjectData};

/// Room for about 20,000.
const CACHE_BYTES: u64 = 8 << 20;
/// The timeout of a read when there is a cached password to fall back on. It is shorter than the
/// node's own timeout.
const TIMEOUT: Duration = Duration::from_secs(1);

/// A password, and a text that changes when it does.
pub type Versioned = (Password, String);

pub struct Passwords {
    client: Client,
    access: SecretAccess,
    /// By Secret and key.
    cache: Mutex<HashMap<(Key, String), Cached>>,
    budget: Budget,
}

struct Cached {
    password: Versioned,
    read_at: Instant,
    _reservation: Reservation,
}

impl Passwords {
    pub fn new(client: Client, access: SecretAccess) -> Self {
        Self {
            client,
            access,
            cache: Mutex::default(),
            budget: Budget::new(CACHE_BYTES),
        }
    }

    /// The password for `output`. Any Secret in the namespace may be named, since the Pod's author
    /// could mount it anyway.
    pub async fn of(
        &self,
        namespace: &ObjectName,
        output: &Output,
        meter: &Meter<'_>,
    ) -> Result<Versioned, Notice> {
        let (name, key) = match &output.password {
            _ if output.format != Some(Format::TlsPkcs12) => return Ok(Default::default()),
            PasswordSource::Typed(password) => return Ok((password.clone(), String::new())),
            PasswordSource::Secret { name, key } => (name, key),
        };
        self.access.check(namespace.as_str())?;
        let cache_key = (Key::new(namespace, name), key.clone());
        let _permit = meter.charge_reads(1, 0).await?;
        let secrets = Api::<Secret>::namespaced(self.client.clone(), namespace.as_str());
        let read = call(secrets.get_opt(name.as_str()));
        let secret = match self.cached(&cache_key) {
            None => read.await,
            Some(known) => match timeout(TIMEOUT, read).await {
                Ok(read) if !read.as_ref().is_err_and(CallError::is_outage) => read,
                _ => return Ok(known),
            },
        };
        let secret = secret.map_err(|error| {
            let reason = match error.is_outage() {
                true => Reason::ApiServerUnavailable,
                false => Reason::KeyrailUnavailable,
            };
            Notice::new(
                reason,
                format_args!("the issuer cannot read Secret {name}: {error}"),
            )
        })?;
        let secret = secret.map(ObjectData::from).unwrap_or_default();
        self.cache.lock().remove(&cache_key);
        meter.charge(secret.weight())?;
        let text = secret
            .data
            .get(key)
            .and_then(|bytes| str::from_utf8(bytes).ok())
            .ok_or_else(|| {
                let cause = format_args!(
                    "option {} names Secret {name}, which has no text in a key {key:?}: create it",
                    keys::PASSWORD_SECRET
                );
                Notice::new(Reason::WaitingForSecret, cause)
            })?;
        // `echo` and editors leave a line's end, which nobody means as part of a password.
        let password = (
            Password::typed(text.trim_end_matches(['\r', '\n'])),
            secret.version(),
        );
        self.insert(cache_key, password.clone());
        Ok(password)
    }

    fn cached(&self, cache_key: &(Key, String)) -> Option<Versioned> {
        let cache = self.cache.lock();
        cache
            .get(cache_key)
            .filter(|it| it.read_at.elapsed() < THROUGH_OUTAGE)
            .map(|it| it.password.clone())
    }

    fn insert(&self, cache_key: (Key, String), password: Versioned) {
        let mut cache = self.cache.lock();
        if cache.len() == cache.capacity() {
            cache.retain(|_, it| it.read_at.elapsed() < THROUGH_OUTAGE);
        }
        let bytes = weight::of_strings([
            &cache_key.0.namespace,
            &cache_key.0.name,
            &cache_key.1,
            &password.0.0,
            &password.1,
        ]);
        if let Ok(reservation) = self.budget.reserve(&cache_key.0.namespace, bytes as u64) {
            cache.insert(
                cache_key,
                Cached {
                    password,
                    read_at: Instant::now(),
                    _reservation: reservation,
                },
            );
        }
    }
}
