//! Which namespace has each principal whose host is not in a namespace, such as `HTTP/<node>`.
//!
//! It is the first that asked for the key. Each record is a ConfigMap in Keyrail's namespace, so the API
//! server decides a race between replicas. A record stays when its Pods and their namespace go, as the
//! key does.

use k8s_openapi::api::core::v1::ConfigMap;
use keyrail_kerberos::Principal;
use keyrail_kube::{CallError, Key, Mirror, call};
use keyrail_volume::{Notice, ObjectName, Reason};
use kube::{
    Api, Client, ResourceExt,
    api::{ObjectMeta, PostParams},
    runtime::watcher,
};

use super::settings::Settings;
use crate::{digest::digest, listed::check_listed};

/// On a record. Its value is the namespace.
const OWNER_LABEL: &str = "keyrail.dev/principal-of";
/// Five services at both the name and the address of 1,000 nodes.
const MOST_FOR_A_NAMESPACE: usize = 10_000;

pub struct Owners {
    api: Api<ConfigMap>,
    /// Keyrail's own.
    namespace: String,
    records: Mirror<ObjectName>,
}

impl Owners {
    pub fn start(client: &Client, namespace: &str) -> Self {
        let api = Api::namespaced(client.clone(), namespace);
        let labelled = watcher::Config::default().labels(OWNER_LABEL);
        Self {
            records: Mirror::start("owners of principals", api.clone(), labelled, owner),
            namespace: namespace.to_owned(),
            api,
        }
    }

    /// The owner as the watch shows it, if there is one.
    pub fn of(
        &self,
        class: &Settings,
        principal: &Principal,
    ) -> Result<Option<ObjectName>, Notice> {
        check_listed(self.records.loaded(), "the owners of principals")?;
        let key = Key::new(&self.namespace, record_name(class, principal));
        Ok(self.records.get(&key).as_deref().cloned())
    }

    /// Changes with the principals that `namespace` owns.
    pub fn digest(&self, namespace: &ObjectName) -> Result<String, Notice> {
        check_listed(self.records.loaded(), "the owners of principals")?;
        let own = self.records.select(|_, owner| owner == namespace);
        Ok(digest(own.iter().map(|(key, _)| &key.name)))
    }

    /// Checks that `namespace` may own `more` further principals.
    pub fn check_room(&self, namespace: &ObjectName, more: usize) -> Result<(), Notice> {
        let owned = self
            .records
            .count(MOST_FOR_A_NAMESPACE, |it| it == namespace);
        if owned + more <= MOST_FOR_A_NAMESPACE {
            return Ok(());
        }
        let cause = format_args!(
            "namespace {namespace} may have {MOST_FOR_A_NAMESPACE} principals of nodes and outside addresses: \
             an administrator can free some by deleting ConfigMaps with the label {OWNER_LABEL}={namespace} in {}",
            self.namespace
        );
        Err(Notice::new(Reason::OverBudget, cause))
    }

    /// Makes `namespace` the owner, unless another has come first. Returns the owner.
    pub async fn claim(
        &self,
        class: &Settings,
        principal: &Principal,
        namespace: &ObjectName,
    ) -> Result<ObjectName, Notice> {
        let name = record_name(class, principal);
        let record = ConfigMap {
            metadata: ObjectMeta {
                name: Some(name.clone()),
                labels: Some([(OWNER_LABEL.to_owned(), namespace.to_string())].into()),
                ..ObjectMeta::default()
            },
            data: Some([("principal".to_owned(), principal.to_string())].into()),
            ..ConfigMap::default()
        };
        let stored = match call(self.api.create(&PostParams::default(), &record)).await {
            Err(error) if error.is_conflict() => call(self.api.get(&name)).await,
            created => created,
        };
        let failed = |cause: String| {
            let cause = format_args!(
                "the issuer cannot record the owner of {principal} in ConfigMap {name}: {cause}"
            );
            Notice::new(Reason::KeyrailUnavailable, cause)
        };
        let stored = stored.map_err(|error: CallError| failed(error.to_string()))?;
        owner(stored).ok_or_else(|| failed(format!("it lacks the label {OWNER_LABEL}")))
    }
}

fn owner(record: ConfigMap) -> Option<ObjectName> {
    record.labels().get(OWNER_LABEL)?.parse().ok()
}

/// The same for all classes of one realm. Test realms often share a name, so its server counts too.
/// Active Directory ignores case.
fn record_name(class: &Settings, principal: &Principal) -> String {
    let parts = [class.admin_server().to_string(), principal.to_string()];
    format!(
        "principal-{}",
        digest(parts.map(|it| it.to_ascii_lowercase()))
    )
}
