//! Where each kind of object has its `caBundle`, and the patch that changes nothing else.

use base64::prelude::{BASE64_STANDARD, Engine};
use keyrail_volume::{Notice, Reason};
use kube::core::{ApiResource, DynamicObject, GroupVersionKind};
use serde_json::{Value, json};

#[derive(Clone, Copy)]
pub struct Kind {
    pub name: &'static str,
    group: &'static str,
    /// The JSON pointers to the maps that take a `caBundle`, or why the object can have none.
    places: fn(&Value) -> Result<Vec<String>, &'static str>,
}

impl Kind {
    pub const ALL: [Self; 4] = [
        Self {
            name: "MutatingWebhookConfiguration",
            group: "admissionregistration.k8s.io",
            places: in_webhooks,
        },
        Self {
            name: "ValidatingWebhookConfiguration",
            group: "admissionregistration.k8s.io",
            places: in_webhooks,
        },
        Self {
            name: "APIService",
            group: "apiregistration.k8s.io",
            places: in_api_service,
        },
        Self {
            name: "CustomResourceDefinition",
            group: "apiextensions.k8s.io",
            places: in_conversion,
        },
    ];

    pub fn resource(self) -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk(self.group, "v1", self.name))
    }

    /// The JSON patch that gives this very version of `object` the bundle `pem`, unless it has it.
    pub fn patch(self, object: &DynamicObject, pem: &str) -> Result<Option<Value>, Notice> {
        let places = (self.places)(&object.data)
            .map_err(|cause| Notice::new(Reason::NothingToInject, cause))?;
        let bundle = Value::from(BASE64_STANDARD.encode(pem));
        let mut steps: Vec<_> = places
            .into_iter()
            .map(|place| place + "/caBundle")
            .filter(|path| object.data.pointer(path) != Some(&bundle))
            .map(|path| json!({"op": "add", "path": path, "value": bundle}))
            .collect();
        if steps.is_empty() {
            return Ok(None);
        }
        // Unlike a failed `test`, this is answered as a conflict.
        let version = &object.metadata.resource_version;
        steps.push(json!({"op": "replace", "path": "/metadata/resourceVersion", "value": version}));
        Ok(Some(steps.into()))
    }
}

fn in_webhooks(configuration: &Value) -> Result<Vec<String>, &'static str> {
    let count = configuration["webhooks"].as_array().map_or(0, Vec::len);
    Ok((0..count)
        .map(|index| format!("/webhooks/{index}/clientConfig"))
        .collect())
}

fn in_api_service(service: &Value) -> Result<Vec<String>, &'static str> {
    let spec = &service["spec"];
    if !spec["service"].is_object() {
        Err("it has no spec.service: add one, or remove the annotation")
    } else if spec["insecureSkipTLSVerify"] == true {
        Err("it can have none beside spec.insecureSkipTLSVerify: remove that")
    } else {
        Ok(vec!["/spec".to_owned()])
    }
}

fn in_conversion(crd: &Value) -> Result<Vec<String>, &'static str> {
    const PLACE: &str = "/spec/conversion/webhook/clientConfig";
    let place = crd.pointer(PLACE).map(|_| vec![PLACE.to_owned()]);
    place.ok_or("it has no conversion webhook: add one, or remove the annotation")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bundle_that_differs_is_patched() {
        let [webhooks, _, service, crd] = Kind::ALL;
        let (current, old) = (
            json!({"clientConfig": {"caBundle": "cGVt"}}),
            json!({"clientConfig": {}}),
        );
        let conversion = |webhook| json!({"spec": {"conversion": {"webhook": webhook}}});
        for (kind, mut object, expected) in [
            (webhooks, json!({}), Ok(None)),
            (webhooks, json!({"webhooks": [current]}), Ok(None)),
            (
                webhooks,
                json!({"webhooks": [current, old]}),
                Ok(Some("/webhooks/1/clientConfig/caBundle")),
            ),
            (
                service,
                json!({"spec": {"service": {}}}),
                Ok(Some("/spec/caBundle")),
            ),
            (service, json!({"spec": {}}), Err(())),
            (
                service,
                json!({"spec": {"service": {}, "insecureSkipTLSVerify": true}}),
                Err(()),
            ),
            (crd, conversion(&current), Ok(None)),
            (
                crd,
                conversion(&old),
                Ok(Some("/spec/conversion/webhook/clientConfig/caBundle")),
            ),
            (
                crd,
                json!({"spec": {"conversion": {"strategy": "None"}}}),
                Err(()),
            ),
        ] {
            object["metadata"] = json!({"resourceVersion": "7"});
            let patch = kind.patch(&serde_json::from_value(object.clone()).unwrap(), "pem");
            let at = |path| {
                json!([
                    {"op": "add", "path": path, "value": "cGVt"},
                    {"op": "replace", "path": "/metadata/resourceVersion", "value": "7"},
                ])
            };
            assert_eq!(
                patch.map_err(drop),
                expected.map(|it| it.map(at)),
                "{object}"
            );
        }
    }
}
