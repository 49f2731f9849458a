//! The two webhook configurations. Every replica watches them, and the Lease holder writes them.

mod drift;

use std::{fmt, sync::Arc};

use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use keyrail_api::gate::webhooks::{CONFIGURATION, OWN_EXPRESSIONS, own_expressions};
use keyrail_kube::{CallError, Key, Mirror, call};
use keyrail_runtime::Server;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
    runtime::watcher,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::tokens::{self, NEXT_TOKEN};

pub struct Configurations {
    pub mutating: WebhookConfig<MutatingWebhookConfiguration>,
    pub validating: WebhookConfig<ValidatingWebhookConfiguration>,
}

impl Configurations {
    pub fn watch(server: &Server, client: &Client) -> Self {
        Self {
            mutating: WebhookConfig::watch(server, client),
            validating: WebhookConfig::watch(server, client),
        }
    }

    /// Whether both have `bundle`, which is in base64, as their `caBundle`.
    pub fn trust(&self, bundle: &str) -> bool {
        let both = [self.mutating.get(), self.validating.get()];
        both.into_iter()
            .all(|it| it.is_some_and(|it| drift::trusts(&it.webhooks, bundle)))
    }

    /// The tokens that the API server uses, or will use next.
    pub fn tokens(&self) -> impl Iterator<Item = String> {
        let both = [self.mutating.get(), self.validating.get()]
            .into_iter()
            .flatten();
        both.flat_map(|it| [it.token(), it.next_token.clone()])
            .flatten()
    }
}

pub struct Registered {
    version: Option<String>,
    webhooks: Vec<Value>,
    own_expressions: Option<String>,
    pub next_token: Option<String>,
}

impl Registered {
    /// `None` while there is no webhook.
    pub fn token(&self) -> Option<String> {
        self.webhooks.first()?["clientConfig"]["service"]["path"]
            .as_str()
            .and_then(tokens::in_path)
    }
}

pub struct WebhookConfig<K> {
    api: Api<K>,
    mirror: Mirror<Registered>,
}

impl<K> WebhookConfig<K>
where
    K: Resource<DynamicType = ()>
        + Clone
        + Serialize
        + DeserializeOwned
        + fmt::Debug
        + Send
        + 'static,
{
    fn watch(server: &Server, client: &Client) -> Self {
        let api = Api::all(client.clone());
        let by_name = watcher::Config::default().fields(&format!("metadata.name={CONFIGURATION}"));
        let project = |it: K| {
            Some(Registered {
                version: it.resource_version(),
                webhooks: json!(it)["webhooks"]
                    .as_array()
                    .cloned()
                    .unwrap_or_default(),
                own_expressions: it.annotations().get(OWN_EXPRESSIONS).cloned(),
                next_token: it.annotations().get(NEXT_TOKEN).cloned(),
            })
        };
        let mirror = Mirror::start(K::kind(&()), api.clone(), by_name, project);
        server.readiness.require(mirror.loaded());
        Self { mirror, api }
    }

    pub fn is_loaded(&self) -> bool {
        self.mirror.loaded().cause().is_none()
    }

    pub fn get(&self) -> Option<Arc<Registered>> {
        self.mirror.get(&Key::global(CONFIGURATION))
    }

    /// Writes the webhooks and the next token if they differ. Returns true if they were already up
    /// to date.
    ///
    /// Expressions that others have added are no reason to write, but a write drops them. A
    /// platform adds its own again, and a stray edit does not last.
    pub async fn reconcile(
        &self,
        webhooks: Vec<Value>,
        next_token: &str,
    ) -> Result<bool, CallError> {
        // Without this record, an expression that a CreationGate no longer has would pass for an
        // addition.
        let own = own_expressions(&webhooks);
        let version = match self.get() {
            Some(current)
                if drift::is_intact(&webhooks, &current.webhooks)
                    && current.own_expressions.as_ref() == Some(&own)
                    && current.next_token.as_deref() == Some(next_token) =>
            {
                return Ok(true);
            }
            Some(current) => current.version.clone(),
            None if !self.is_loaded() => return Ok(false),
            None => {
                let message = format!(
                    "{} {CONFIGURATION} does not exist: apply Keyrail's kustomization",
                    K::kind(&())
                );
                return Err(CallError::Status { code: 404, message });
            }
        };
        let annotations = json!({NEXT_TOKEN: next_token, OWN_EXPRESSIONS: own});
        let metadata = json!({"resourceVersion": version, "annotations": annotations});
        let patch = Patch::Merge(json!({"metadata": metadata, "webhooks": webhooks}));
        match call(
            self.api
                .patch_metadata(CONFIGURATION, &PatchParams::default(), &patch),
        )
        .await
        {
            Ok(_) => tracing::info!("wrote the {}", K::kind(&())),
            Err(error) if error.is_conflict() => {}
            Err(error) => return Err(error),
        }
        Ok(false)
    }
}
