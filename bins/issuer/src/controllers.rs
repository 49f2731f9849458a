//! The reconcile loops, which only the Lease holder runs. They need the API server, and nothing
//! else.

mod bus;
mod ca;
mod certificates;
mod class_catalogs;
mod class_status;
mod default_class;
mod dependents;
mod fetch;
mod jwt_keys;
mod keep;
mod reissue;
mod stranded_pods;
mod trust_bundles;
mod trust_stores;
mod vault;

use std::{collections::HashMap, time::Duration};

use keyrail_volume::{ObjectName, duration};
use parking_lot::Mutex;

use crate::context::Context;

#[derive(Clone, clap::Args)]
pub struct ControllerFlags {
    /// Whether to create the SecretClass `tls` when it is absent, and to restore it when it is
    /// deleted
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

/// Runs every controller until the future is dropped. `namespace` is Keyrail's own.
pub async fn run(context: &Context, namespace: &str, flags: &ControllerFlags) {
    let ca_namespace = flags
        .default_ca_namespace
        .as_ref()
        .map_or(namespace, ObjectName::as_str);
    let default_class = async {
        if flags.default_class {
            default_class::reconcile(context, namespace, ca_namespace).await;
        }
    };
    tokio::join!(
        default_class,
        bus::reconcile(&context.client, namespace, flags.internal_lifetime),
        ca::reconcile(context),
        certificates::reconcile(context),
        class_catalogs::reconcile(context, namespace),
        class_status::reconcile(context),
        fetch::reconcile(context, namespace),
        reissue::reconcile(context),
        stranded_pods::reconcile(context),
        trust_bundles::reconcile(context),
        jwt_keys::reconcile(context),
        keep::reconcile(context, [namespace, ca_namespace]),
        trust_stores::reconcile(context),
        vault::reconcile(context),
    );
}

/// For faults that only the Lease holder can know to have ended.
struct ClearOnDrop<'a, Key>(&'a Mutex<HashMap<Key, String>>);

impl<Key> Drop for ClearOnDrop<'_, Key> {
    fn drop(&mut self) {
        self.0.lock().clear();
    }
}
