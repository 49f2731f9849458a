//! The driver `secrets-store.csi.k8s.io`: volumes whose content a provider plugin fetches from an outside store.

mod coverage;
mod handover;
mod mount;
mod provider;
mod sync;
mod upkeep;

use std::{collections::HashMap, path::PathBuf, sync::Arc, time::Duration};

use clap::builder::BoolishValueParser;
pub use handover::Handover;
use keyrail_api::store::{Class, DRIVER, Rotation, SecretProviderClass, find_class};
use keyrail_bus::UNAVAILABLE;
use keyrail_kube::{Key, Mirror};
use keyrail_runtime::Server;
use keyrail_volume::{Notice, ObjectName};
use kube::{Api, Client, runtime::watcher};
use parking_lot::Mutex;
use prometheus_client::metrics::{counter::Counter, family::Family};
use tokio::sync::watch;

use self::provider::Providers;
use crate::{
    annotations,
    flags::Flags,
    publish::Publisher,
    store::{Store, StoreError},
    target::Target,
};

#[derive(clap::Args)]
#[command(next_help_heading = "Outside stores")]
pub struct OutsideFlags {
    /// Also serve the driver secrets-store.csi.k8s.io
    #[arg(long, env = "KEYRAIL_SECRETS_STORE", value_parser = BoolishValueParser::new())]
    secrets_store: bool,

    /// Where providers' sockets are looked for, in this order
    #[arg(
        long,
        env = "KEYRAIL_PROVIDER_DIRS",
        value_delimiter = ',',
        value_parser = parse_directory,
        default_value = "/etc/kubernetes/secrets-store-csi-providers,/var/run/secrets-store-csi-providers"
    )]
    provider_dirs: Vec<PathBuf>,

    /// How often volumes are fetched again, unless their class says otherwise
    #[arg(long, env = "KEYRAIL_ROTATION_INTERVAL", default_value = "never")]
    rotation_interval: Rotation,
}

fn parse_directory(text: &str) -> Result<PathBuf, &'static str> {
    Some(PathBuf::from(text.trim()))
        .filter(|path| path.is_absolute())
        .ok_or("write absolute paths, with commas between")
}

pub struct Outside {
    /// For the Pods, Events, bus and metrics, which both drivers share.
    node: Arc<Publisher>,
    store: Arc<Store>,
    classes: Mirror<Result<Arc<Class>, Notice>>,
    providers: Providers,
    rotation: Rotation,
    check_every: Duration,
    /// The kubelet's latest call for each volume. It holds credentials, so it is kept in memory only.
    handovers: Mutex<HashMap<Target, watch::Sender<Arc<Handover>>>>,
    refreshes: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Outside {
    /// `None` unless the flags ask for this driver.
    pub fn start(
        server: &Server,
        client: &Client,
        name: &ObjectName,
        flags: &Flags,
        node: Arc<Publisher>,
    ) -> Result<Option<Arc<Self>>, StoreError> {
        if !flags.outside.secrets_store {
            return Ok(None);
        }
        let store = Arc::new(Store::open_for(
            DRIVER,
            &flags.kubelet_dir,
            flags.backing(),
        )?);
        server
            .readiness
            .check("volumes from outside stores")
            .report(store.check_removable());
        let classes = Api::<SecretProviderClass>::all(client.clone());
        let classes = Mirror::start(
            "SecretProviderClasses",
            classes,
            watcher::Config::default(),
            |it| Some(Class::parse(&it)),
        );
        server.readiness.require(classes.loaded());
        Ok(Some(Arc::new(Self {
            node,
            store,
            classes,
            providers: Providers {
                node: name.clone(),
                directories: flags.outside.provider_dirs.clone(),
            },
            rotation: flags.outside.rotation_interval,
            check_every: flags.check_every,
            handovers: Mutex::default(),
            refreshes: server.metrics.add(
                "store_refreshes",
                "Fetches for running Pods, by outcome",
                Family::default(),
            ),
        })))
    }

    pub async fn unpublish(&self, target: &Target) -> Result<(), StoreError> {
        let removed = self.store.slot(target).unpublish().await;
        self.handovers.lock().remove(target);
        removed
    }

    fn class(&self, namespace: &ObjectName, name: &ObjectName) -> Result<Arc<Class>, Notice> {
        if let Some(cause) = self.classes.loaded().cause() {
            return Err(Notice::new(
                UNAVAILABLE,
                format_args!("csi-node has not read the classes yet: {cause}"),
            ));
        }
        find_class(
            name,
            self.classes.get(&Key::new(namespace, name)).as_deref(),
        )
    }
}

/// The driver's work beside its calls. It never ends.
pub async fn keep(outside: Option<Arc<Outside>>, client: &Client) {
    let Some(outside) = outside else {
        return std::future::pending().await;
    };
    tokio::join!(
        coverage::report(&outside.providers, &outside.node.source.bus),
        annotations::keep(client, &outside.node.pods, &outside.store),
    );
}
