//! What only the Lease holder does. It needs the API server, and nothing else.

mod bus;
mod ca;
mod certificates;
mod class_status;
mod default_class;
mod trust_stores;

use std::{sync::Arc, time::Duration};

use keyrail_runtime::Server;
use keyrail_volume::{ObjectName, duration};

use crate::Knowledge;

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
    namespace: String,
    flags: KeeperFlags,
    known: Arc<Knowledge>,
}

impl Keeper {
    pub fn new(server: &Server, flags: KeeperFlags, known: Arc<Knowledge>) -> Self {
        Self {
            namespace: server.namespace.clone(),
            flags,
            known,
        }
    }

    pub async fn run(&self) {
        let default_class = async {
            if self.flags.default_class {
                let ca_namespace = self
                    .flags
                    .default_ca_namespace
                    .as_ref()
                    .map_or(&*self.namespace, ObjectName::as_str);
                default_class::ensure(&self.known.client, ca_namespace).await;
            }
        };
        tokio::join!(
            default_class,
            bus::keep(
                &self.known.client,
                &self.namespace,
                self.flags.internal_lifetime
            ),
            ca::keep(&self.known),
            certificates::keep(&self.known),
            class_status::keep(&self.known),
            trust_stores::keep(&self.known),
        );
    }
}
