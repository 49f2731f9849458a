//! The two webhook configurations. Every replica watches them, and the Lease holder writes them.

use std::{fmt, sync::Arc};

use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use keyrail_kube::{CallError, Key, Mirror, call};
use keyrail_runtime::Server;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
    runtime::watcher,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::tokens::{self, NEXT_TOKEN, Token};

const CONFIGURATION: &str = "keyrail-gate";

pub struct Configurations {
    pub(super) mutating: WebhookConfig<MutatingWebhookConfiguration>,
    pub(super) validating: WebhookConfig<ValidatingWebhookConfiguration>,
}

impl Configurations {
    pub fn watch(server: &Server, client: &Client) -> Self {
        Self {
            mutating: WebhookConfig::watch(server, client),
            validating: WebhookConfig::watch(server, client),
        }
    }

    /// The tokens that the API server uses, or will use next.
    pub fn tokens(&self) -> impl Iterator<Item = Token> {
        let both = [self.mutating.get(), self.validating.get()]
            .into_iter()
            .flatten();
        both.flat_map(|it| [it.token(), it.next_token.clone().map(Some)])
            .flatten()
    }
}

pub(super) struct Registered {
    version: Option<String>,
    webhooks: Value,
    pub next_token: Option<String>,
}

impl Registered {
    /// `None` while there is no webhook.
    pub fn token(&self) -> Option<Token> {
        self.webhooks[0]["clientConfig"]["service"]["path"]
            .as_str()
            .map(tokens::in_path)
    }
}

pub(super) struct WebhookConfig<K> {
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
                webhooks: json!(it)["webhooks"].take(),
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
    pub async fn reconcile(&self, webhooks: Value, next_token: &str) -> Result<bool, CallError> {
        let version = match self.get() {
            Some(current)
                if current.webhooks == webhooks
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
        let patch = Patch::Merge(
            json!({"metadata": {"resourceVersion": version, "annotations": {NEXT_TOKEN: next_token}}, "webhooks": webhooks}),
        );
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
