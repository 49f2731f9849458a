//! Objects of one kind, as JSON. Tests say what users write, not what Keyrail's types make of it.

use anyhow::{Context, ensure};
use keyrail_kube::CallError;
use kube::{
    Client,
    api::{DeleteParams, GetParams, ListParams, LogParams, Patch, PatchParams, PostParams},
    core::Request,
};
use serde_json::Value;

use crate::{eventually, kinds::Kind, until};

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

pub fn uid(object: &Value) -> &str {
    text(&object["metadata"]["uid"])
}

/// Null if it has none of that type.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    let mut all = object["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten();
    all.find(|it| it["type"] == kind).unwrap_or(&Value::Null)
}

#[derive(Clone)]
pub struct Objects {
    client: Client,
    kind: Kind,
    pub(crate) request: Request,
}

impl Objects {
    pub(crate) fn new(client: Client, kind: Kind, namespace: Option<&str>) -> Self {
        let Kind(version, _, plural) = kind;
        let root = if version.contains('/') { "apis" } else { "api" };
        let scope = namespace
            .map(|namespace| format!("namespaces/{namespace}/"))
            .unwrap_or_default();
        Self {
            client,
            kind,
            request: Request::new(format!("/{root}/{version}/{scope}{plural}")),
        }
    }

    /// Creates `object`, with its kind and name filled in.
    pub async fn try_create(&self, name: &str, mut object: Value) -> Result<Value, CallError> {
        (object["apiVersion"], object["kind"]) = (self.kind.0.into(), self.kind.1.into());
        object["metadata"]["name"] = name.into();
        Ok(self
            .client
            .request(
                self.request
                    .create(&PostParams::default(), object.to_string().into())
                    .unwrap(),
            )
            .await?)
    }

    pub async fn create(&self, name: &str, object: Value) -> Value {
        self.try_create(name, object)
            .await
            .unwrap_or_else(|error| panic!("cannot create {name}: {error}"))
    }

    pub async fn try_get(&self, name: &str) -> Result<Value, CallError> {
        Ok(self
            .client
            .request(self.request.get(name, &GetParams::default()).unwrap())
            .await?)
    }

    pub async fn get(&self, name: &str) -> Value {
        self.try_get(name)
            .await
            .unwrap_or_else(|error| panic!("cannot get {name}: {error}"))
    }

    pub async fn exists(&self, name: &str) -> bool {
        match self.try_get(name).await {
            Err(error) if error.is_not_found() => false,
            found => found.map(|_| true).unwrap(),
        }
    }

    pub async fn try_list(&self, params: &ListParams) -> Result<Vec<Value>, CallError> {
        let mut list: Value = self
            .client
            .request(self.request.list(params).unwrap())
            .await?;
        Ok(serde_json::from_value(list["items"].take()).unwrap())
    }

    pub async fn list(&self) -> Vec<Value> {
        self.try_list(&ListParams::default()).await.unwrap()
    }

    pub async fn try_patch(&self, name: &str, patch: Value) -> Result<Value, CallError> {
        let request = self
            .request
            .patch(name, &PatchParams::default(), &Patch::Merge(patch));
        Ok(self.client.request(request.unwrap()).await?)
    }

    pub async fn try_json_patch(&self, name: &str, steps: Value) -> Result<Value, CallError> {
        let patch = Patch::Json::<()>(serde_json::from_value(steps).unwrap());
        let request = self.request.patch(name, &PatchParams::default(), &patch);
        Ok(self.client.request(request.unwrap()).await?)
    }

    pub async fn try_replace(&self, object: Value) -> Result<Value, CallError> {
        let body = object.to_string().into();
        let request = self
            .request
            .replace(name(&object), &PostParams::default(), body);
        Ok(self.client.request(request.unwrap()).await?)
    }

    /// Puts back an earlier state of an object that exists, as `kubectl replace` does.
    pub async fn restore(&self, backup: &Value) {
        let mut backup = backup.clone();
        backup["metadata"]["resourceVersion"] = Value::Null;
        self.try_replace(backup).await.unwrap();
    }

    pub async fn patch(&self, name: &str, patch: Value) -> Value {
        self.try_patch(name, patch)
            .await
            .unwrap_or_else(|error| panic!("cannot patch {name}: {error}"))
    }

    pub async fn patch_status(&self, name: &str, status: Value) -> Value {
        self.try_patch_status(name, status).await.unwrap()
    }

    pub async fn try_patch_status(&self, name: &str, status: Value) -> Result<Value, CallError> {
        let patch = Patch::Merge(serde_json::json!({"status": status}));
        let request =
            self.request
                .patch_subresource("status", name, &PatchParams::default(), &patch);
        Ok(self.client.request(request.unwrap()).await?)
    }

    pub async fn post_to(&self, name: &str, subresource: &str, body: Value) -> Value {
        self.try_post_to(name, subresource, body).await.unwrap()
    }

    pub async fn try_post_to(
        &self,
        name: &str,
        subresource: &str,
        body: Value,
    ) -> Result<Value, CallError> {
        let request = self.request.create_subresource(
            subresource,
            name,
            &PostParams::default(),
            body.to_string().into(),
        );
        Ok(self.client.request(request.unwrap()).await?)
    }

    pub async fn logs(&self, name: &str) -> Result<String, CallError> {
        Ok(self
            .client
            .request_text(self.request.logs(name, &LogParams::default()).unwrap())
            .await?)
    }

    pub async fn delete(&self, name: &str) {
        self.delete_with(name, &DeleteParams::default()).await;
    }

    /// Deletes it even if Keyrail keeps it, as its refusal says to.
    pub async fn destroy(&self, name: &str) {
        if self
            .try_delete(name, &DeleteParams::default())
            .await
            .is_err()
        {
            let release =
                serde_json::json!({"metadata": {"annotations": {"keyrail.dev/keep": "false"}}});
            self.patch(name, release).await;
            self.delete(name).await;
        }
    }

    /// Deletes with no grace period, as the kubelet does once a Pod has stopped.
    pub async fn delete_now(&self, name: &str) {
        self.delete_with(name, &DeleteParams::default().grace_period(0))
            .await;
    }

    async fn delete_with(&self, name: &str, params: &DeleteParams) {
        self.try_delete(name, params)
            .await
            .unwrap_or_else(|error| panic!("cannot delete {name}: {error}"));
    }

    pub async fn try_delete(&self, name: &str, params: &DeleteParams) -> Result<(), CallError> {
        match self
            .client
            .request_text(self.request.delete(name, params).unwrap())
            .await
            .map_err(CallError::from)
        {
            Err(error) if !error.is_not_found() => Err(error),
            _ => Ok(()),
        }
    }

    pub async fn delete_all(&self) {
        self.delete_listed(&ListParams::default()).await;
    }

    pub async fn delete_listed(&self, params: &ListParams) {
        let request = self
            .request
            .delete_collection(&DeleteParams::default(), params);
        self.client.request_text(request.unwrap()).await.unwrap();
    }

    /// Waits until the object exists and `holds`, and returns it.
    pub async fn until(&self, name: &str, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(&format!("{} {name} {what}", self.kind.1), async || {
            let object = self.try_get(name).await.context("it cannot be read")?;
            ensure!(
                holds(&object),
                "it has {} and the status {}",
                object["metadata"]["annotations"],
                object["status"]
            );
            Ok(object)
        })
        .await
    }

    pub async fn until_gone(&self, name: &str) {
        until(&format!("{} {name} to go", self.kind.1), async || {
            !self.exists(name).await
        })
        .await;
    }
}
