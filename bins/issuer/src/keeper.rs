//! What only the Lease holder does. It needs the API server, and nothing else.

mod bus;
mod ca;
mod class_status;
mod default_class;

use std::{sync::Arc, time::Duration};

use keyrail_runtime::Server;
use keyrail_volume::{ObjectName, duration};
use kube::Client;

use crate::{authorities::Authorities, classes::Classes};

#[derive(Clone, clap::Args)]
pub struct KeeperFlags {
    /// Whether to create the SecretClass `tls` when it is absent
    #[arg(long, env = "KEYRAIL_DEFAULT_CLASS", default_value_t = true, action = clap::ArgAction::Set,
        value_parser = clap::builder::BoolishValueParser::new(), value_name = "BOOL")]
    default_class: bool,

    /// Namespace of that class's CA Secret [default: Keyrail's own]
    #[arg(long, env = "KEYRAIL_DEFAULT_CA_NAMESPACE", value_parser = ObjectName::typed)]
    default_ca_namespace: Option<ObjectName>,

    /// How long bus identities, their CAs and the sealing key last
    #[arg(long, env = "KEYRAIL_INTERNAL_LIFETIME", default_value = "90d", value_parser = duration::parse_internal_lifetime)]
    internal_lifetime: Duration,
}

pub struct Keeper {
    client: Client,
    namespace: String,
    flags: KeeperFlags,
    classes: Arc<Classes>,
    authorities: Arc<Authorities>,
}

impl Keeper {
    pub fn new(
        server: &Server,
        client: Client,
        flags: KeeperFlags,
        classes: Arc<Classes>,
        authorities: Arc<Authorities>,
    ) -> Self {
        Self { client, namespace: server.namespace.clone(), flags, classes, authorities }
    }

    pub async fn run(&self) {
        let default_class = async {
            if self.flags.default_class {
                let ca_namespace =
                    self.flags.default_ca_namespace.as_ref().map_or(&*self.namespace, ObjectName::as_str);
                default_class::ensure(&self.client, ca_namespace).await;
            }
        };
        tokio::join!(
            default_class,
            bus::keep(&self.client, &self.namespace, self.flags.internal_lifetime),
            ca::keep(&self.client, &self.classes, &self.authorities),
            class_status::keep(&self.client, &self.classes, &self.authorities),
        );
    }
}
