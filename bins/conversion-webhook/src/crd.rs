//! The Lease holder's writes to the SecretClass CRD. Each has a resourceVersion precondition, so
//! that none acts on a stale view.

use std::{sync::Arc, time::Duration};

use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use keyrail_api::secret_class::{SecretClass, Version};
use keyrail_kube::{CallError, Key, Mirror, call};
use keyrail_runtime::{Check, Server};
use kube::{
    Api, Client, CustomResourceExt, ResourceExt,
    api::{ListParams, Patch, PatchParams},
    runtime::watcher,
};
use serde_json::json;
use tokio::time::sleep;

/// Time for every API server to learn of the storage version. Until then, one may still store the
/// old.
const PROPAGATION_DELAY: Duration = Duration::from_secs(3);

pub struct Crd {
    client: Client,
    mirror: Mirror<State>,
    namespace: String,
    migrated: Check,
}

struct State {
    resource_version: Option<String>,
    generation: Option<i64>,
    /// The CRD's `caBundle`. `None` if the CRD does not name our Service, in which case we leave it
    /// alone.
    bundle: Option<Vec<u8>>,
    has_old_objects: bool,
}

impl Crd {
    pub fn watch(server: &Server, client: Client) -> Self {
        let by_name = watcher::Config::default()
            .fields(&format!("metadata.name={}", SecretClass::crd_name()));
        let namespace = server.namespace.clone();
        let mirror = Mirror::start("the CRD", Api::all(client.clone()), by_name, move |crd| {
            Some(State::of(crd, &namespace))
        });
        Self {
            client,
            mirror,
            namespace: server.namespace.clone(),
            migrated: Check::detached("stored versions"),
        }
    }

    fn state(&self) -> Option<Arc<State>> {
        self.mirror.get(&Key::global(SecretClass::crd_name()))
    }

    /// What keeps conversion from working, or old objects from being rewritten.
    pub fn problem(&self) -> Option<String> {
        match self.state() {
            Some(state) if state.bundle.is_some() => {
                self.migrated.cause().filter(|_| state.has_old_objects)
            }
            _ => Some(format!(
                "the CRD does not name the Service {}/{}: apply Keyrail's CRDs",
                self.namespace,
                crate::NAME
            )),
        }
    }

    /// Makes `bundle` the CRD's `caBundle`. Returns true if there was nothing to do.
    pub async fn set_ca_bundle(&self, bundle: &str) -> Result<bool, CallError> {
        let is_stale = |state: &Arc<State>| {
            state
                .bundle
                .as_ref()
                .is_some_and(|trusted| trusted != bundle.as_bytes())
        };
        let Some(state) = self.state().filter(is_stale) else {
            return Ok(self.mirror.loaded().cause().is_none());
        };
        let patch = Patch::Merge(json!({
            "metadata": {"resourceVersion": state.resource_version},
            "spec": {"conversion": {"webhook": {"clientConfig": {"caBundle": BASE64_STANDARD.encode(bundle)}}}},
        }));
        call(
            self.crds()
                .patch_metadata(SecretClass::crd_name(), &PatchParams::default(), &patch),
        )
        .await?;
        tracing::info!("wrote the CRD's caBundle");
        Ok(false)
    }

    /// Rewrites objects that are stored in an old version, whenever there may be any.
    pub async fn migrate(&self) {
        let mut changes = self.mirror.changes();
        loop {
            match self
                .state()
                .filter(|state| state.has_old_objects && state.bundle.is_some())
            {
                Some(before) => {
                    sleep(PROPAGATION_DELAY).await;
                    let rewritten = self.rewrite(&before).await;
                    self.migrated.report(
                        rewritten
                            .map_err(|error| format!("old objects cannot be rewritten: {error}")),
                    );
                }
                None => changes.any().await,
            }
        }
    }

    async fn rewrite(&self, before: &State) -> Result<(), CallError> {
        let classes = Api::<SecretClass>::all(self.client.clone());
        let params = PatchParams::default();
        for class in call(classes.list_metadata(&ListParams::default())).await? {
            // Any write stores the object anew, even one that changes nothing.
            match call(classes.patch_metadata(&class.name_any(), &params, &Patch::Merge(json!({}))))
                .await
            {
                Err(error) if !error.is_not_found() => return Err(error),
                _ => {}
            }
        }
        // If the CRD's spec changed meanwhile, objects may have been stored in another version.
        if let Some(now) = self
            .state()
            .filter(|now| now.generation == before.generation && now.has_old_objects)
        {
            let trimmed = json!({
                "metadata": {"resourceVersion": now.resource_version},
                "status": {"storedVersions": [Version::STORED.name()]},
            });
            call(self.crds().patch_status(
                SecretClass::crd_name(),
                &params,
                &Patch::Merge(trimmed),
            ))
            .await?;
            tracing::info!("every SecretClass is stored as {}", Version::STORED.name());
        }
        Ok(())
    }

    fn crds(&self) -> Api<CustomResourceDefinition> {
        Api::all(self.client.clone())
    }
}

impl State {
    fn of(crd: CustomResourceDefinition, namespace: &str) -> Self {
        let current = Version::STORED.name();
        let stores_current = crd
            .spec
            .versions
            .iter()
            .any(|version| version.storage && version.name == current);
        let stored = crd
            .status
            .and_then(|status| status.stored_versions)
            .unwrap_or_default();
        let config = crd
            .spec
            .conversion
            .and_then(|conversion| conversion.webhook?.client_config);
        let ours = config.filter(|config| {
            config
                .service
                .as_ref()
                .is_some_and(|to| to.name == crate::NAME && to.namespace == namespace)
        });
        Self {
            resource_version: crd.metadata.resource_version,
            generation: crd.metadata.generation,
            bundle: ours.map(|config| config.ca_bundle.unwrap_or_default().0),
            has_old_objects: stores_current && stored.iter().any(|version| version != current),
        }
    }
}
