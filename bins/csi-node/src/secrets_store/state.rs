//! What the driver's mounts and refreshes share.

use std::{collections::HashMap, sync::Arc, time::Duration};

use keyrail_api::secrets_store::{Class, Classes, DRIVER, Rotation};
use keyrail_fair::{Budget, Permit};
use keyrail_node::{context::Context, driver::Request, kubelet::Target};
use keyrail_provider::{Caller, Fetched, Inbox, Providers};
use keyrail_runtime::Server;
use keyrail_volume::Notice;
use parking_lot::Mutex;
use prometheus_client::metrics::{counter::Counter, family::Family};
use tokio::sync::watch;

use crate::{
    flags::Flags,
    volumes::{MAX_BYTES, Record, VolumeError, VolumeHandle, Volumes},
};

/// Within the kubelet's two minutes.
const TIMEOUT: Duration = Duration::from_secs(100);

pub struct SecretsStore {
    pub(super) context: Arc<Context>,
    pub volumes: Arc<Volumes>,
    pub(super) classes: Classes,
    pub(super) providers: Providers,
    pub(super) rotation: Rotation,
    pub(super) check_every: Duration,
    pub(super) sends_signals: bool,
    /// The kubelet's latest call for each volume. It holds credentials, so it is kept in memory
    /// only.
    pub(super) latest_calls: Mutex<HashMap<Target, watch::Sender<Arc<Request>>>>,
    pub(super) refreshes: Family<[(&'static str, &'static str); 1], Counter>,
}

impl SecretsStore {
    /// `None` unless the flags ask for this driver.
    pub fn start(
        server: &Server,
        flags: &Flags,
        context: Arc<Context>,
        budget: &Budget,
    ) -> Result<Option<Arc<Self>>, VolumeError> {
        if !flags.secrets_store.secrets_store {
            return Ok(None);
        }
        let volumes = Arc::new(Volumes::open(
            DRIVER,
            &context.kubelet,
            flags.backing(),
            budget,
        )?);
        server
            .readiness
            .check("volumes from outside stores")
            .report(volumes.check_removable());
        let classes = Classes::start(context.client.clone());
        server.readiness.require(classes.loaded());
        Ok(Some(Arc::new(Self {
            volumes,
            classes,
            providers: Providers {
                node: context.node.clone(),
                directories: flags.secrets_store.provider_dirs.clone(),
                timeout: TIMEOUT,
                most_bytes: MAX_BYTES,
            },
            context,
            rotation: flags.secrets_store.rotation_interval,
            check_every: flags.check_every,
            sends_signals: flags.reload,
            latest_calls: Mutex::default(),
            refreshes: server.metrics.add(
                "store_refreshes",
                "Fetches for running Pods, by outcome",
                Family::default(),
            ),
        })))
    }

    /// Waits for a permit to call the class's provider. The limit is per namespace and provider, so
    /// that one that hangs holds up no other.
    pub(super) async fn provider_permit(&self, class: &Class, record: &Record) -> Permit {
        self.context
            .limits
            .fetches
            .acquire(&format!("{} {}", record.pod.namespace, class.provider))
            .await
    }

    pub(super) async fn fetch(
        &self,
        class: &Class,
        call: &Request,
        handle: &VolumeHandle,
        record: &Record,
    ) -> Result<Fetched, Notice> {
        let caller = Caller {
            attributes: &call.attributes,
            secrets: &call.secrets,
        };
        // Nothing that the volume's readers see is touched.
        let inbox = async {
            let path = handle
                .open_inbox(record.clone())
                .await
                .map_err(|it| it.notice())?;
            Ok(Inbox {
                on_node: path.clone(),
                path,
            })
        };
        let fetched = self.providers.fetch(class, &caller, inbox).await?;
        // Reserve before the write, because the files stay in memory until their Secrets are
        // synced.
        handle
            .reserve(record, &fetched.files)
            .await
            .map_err(|error| error.notice())?;
        Ok(fetched)
    }
}
