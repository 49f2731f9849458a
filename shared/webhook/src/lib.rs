//! HTTPS for the API server to call.
//!
//! The certificate lives in the Secret `<Service>-tls`, which is installed empty. Every instance
//! watches that Secret and serves what is in it, and only the Lease holder writes it.

#![warn(missing_docs)]

mod https;
mod rotation;
mod serving;

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use axum::Router;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use keyrail_kube::{CallError, Key, Mirror, save};
use keyrail_runtime::{Check, Server};
use keyrail_volume::duration;
use kube::{Api, Client, runtime::watcher};
use rotation::Stored;
use serving::Serving;
use tokio::time::{Instant, timeout};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// How long to wait before serving under a new CA. Each API server learns of it through a watch of
/// its own.
const TRUST_SPREADS_IN: Duration = Duration::from_secs(3);

/// The flags of a binary that serves a webhook.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Webhook")]
pub struct WebhookFlags {
    /// Where to serve HTTPS
    #[arg(long, env = "KEYRAIL_WEBHOOK_ADDRESS", default_value = "[::]:8443")]
    webhook_address: SocketAddr,

    /// How long the serving certificate and its CA last
    #[arg(long, env = "KEYRAIL_INTERNAL_LIFETIME", default_value = "90d", value_parser = duration::parse_internal_lifetime)]
    internal_lifetime: Duration,
}

impl WebhookFlags {
    /// The port on which HTTPS is served.
    pub fn port(&self) -> u16 {
        self.webhook_address.port()
    }
}

/// Why the HTTPS server cannot start.
#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    /// The address cannot be bound.
    #[error("cannot listen on {0}: set --webhook-address")]
    Listen(SocketAddr, #[source] io::Error),
}

#[derive(Debug, thiserror::Error)]
enum UpkeepError {
    #[error("its Secret does not exist: apply Keyrail's kustomization again")]
    NoSecret,
    #[error(transparent)]
    Call(#[from] CallError),
    #[error(transparent)]
    Pki(#[from] keyrail_pki::Error),
}

/// An HTTPS server for admission or conversion calls, which manages its own certificate.
pub struct Webhook {
    server: Server,
    flags: WebhookFlags,
    host: String,
    secrets: Api<Secret>,
    serving: Arc<Serving>,
}

impl Webhook {
    /// The webhook behind the Service `service` in Keyrail's namespace. It is ready once it has a
    /// certificate.
    pub fn start(server: &Server, client: Client, service: &str, flags: WebhookFlags) -> Self {
        let (key, secrets) = (
            Key::new(&server.namespace, format_args!("{service}-tls")),
            Api::namespaced(client, &server.namespace),
        );
        let by_name = watcher::Config::default().fields(&format!("metadata.name={}", key.name));
        let mirror = Mirror::start(format!("Secret {key}"), secrets.clone(), by_name, Some);
        let serving = Arc::new(Serving::new(
            key,
            mirror,
            server.readiness.check("serving certificate"),
        ));
        Self {
            server: server.clone(),
            flags,
            host: format!("{service}.{}.svc", server.namespace),
            secrets,
            serving,
        }
    }

    /// Serves until the process is told to stop, and then for as long as calls may still be sent
    /// here.
    pub async fn serve(&self, routes: Router) -> Result<(), ServeError> {
        let address = self.flags.webhook_address;
        let listener = keyrail_runtime::listen(address)
            .await
            .map_err(|error| ServeError::Listen(address, error))?;
        tokio::select! {
            () = https::serve(listener, self.serving.clone(), routes, self.server.stop.clone()) => {}
            () = self.serving.follow() => {}
        }
        Ok(())
    }

    /// Makes and rotates the certificate, for ever. Only the Lease holder may run this.
    ///
    /// `trust` puts a CA bundle wherever the API server looks for it, and says whether it was there
    /// already. It is called every second, and no certificate is served before its CA is trusted.
    pub async fn keep_certificate(&self, trust: impl AsyncFn(&str) -> Result<bool, CallError>) {
        let (kept, mut changes) = (
            Check::detached("certificate upkeep"),
            self.serving.secrets.changes(),
        );
        let mut trusted_since = None;
        self.serving.secrets.until_loaded().await;
        loop {
            match self.step(&trust, &mut trusted_since).await {
                // Our own last write has not come back through the watch yet.
                Err(UpkeepError::Call(error)) if error.is_conflict() => {}
                outcome => kept.report(outcome),
            }
            let _ = timeout(LOOK_EVERY, changes.any()).await;
        }
    }

    async fn step(
        &self,
        trust: impl AsyncFn(&str) -> Result<bool, CallError>,
        trusted_since: &mut Option<Instant>,
    ) -> Result<(), UpkeepError> {
        let mut secret = Secret::clone(
            &*self
                .serving
                .secrets
                .get(&self.serving.key)
                .ok_or(UpkeepError::NoSecret)?,
        );
        let (mut stored, now) = (Stored::read(&secret), Timestamp::now());
        let was_trusted_since = trusted_since.take();
        if !stored.roll(&self.host, self.flags.internal_lifetime, now)? {
            if !trust(&stored.bundle()).await? {
                return Ok(());
            }
            let since = trusted_since.insert(was_trusted_since.unwrap_or_else(Instant::now));
            if !stored.switch(since.elapsed() >= TRUST_SPREADS_IN, now) {
                return Ok(());
            }
        }

        stored.write(&mut secret);
        save(&self.secrets, &secret).await?;
        tracing::info!(secret = %self.serving.key, "wrote the serving certificate");
        Ok(())
    }
}
