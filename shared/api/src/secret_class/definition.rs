//! The CRD, with both versions.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, CustomResourceDefinitionVersion,
};
use kube::CustomResourceExt;
use serde_json::json;

use super::{SecretClass, Version, version::RENAMED};

/// The CRD of SecretClass, with both versions and the conversion webhook.
///
/// It has no `caBundle`, so that applying it again keeps the one that the webhook wrote.
pub fn definition() -> serde_json::Result<CustomResourceDefinition> {
    let mut crd = SecretClass::crd();
    let ready = |field: &str| format!(".status.conditions[?(@.type==\"Ready\")].{field}");
    let columns = serde_json::from_value(json!([
        {"name": "Backend", "type": "string", "jsonPath": ".status.backend"},
        {"name": "Ready", "type": "string", "jsonPath": ready("status")},
        {"name": "Reason", "type": "string", "jsonPath": ready("reason")},
        {"name": "CA expires", "type": "string", "jsonPath": ".status.caExpiresAt"},
        {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
        {"name": "Message", "type": "string", "jsonPath": ready("message"), "priority": 1},
    ]))?;
    let stored = CustomResourceDefinitionVersion {
        additional_printer_columns: columns,
        ..crd.spec.versions.remove(0)
    };
    let respell = |text: String, (_, old, new): &(&str, &str, &str)| {
        text.replace(&format!("\"{new}\""), &format!("\"{old}\""))
    };
    let old = serde_json::from_str(
        &RENAMED
            .iter()
            .fold(serde_json::to_string(&stored)?, respell),
    )?;
    let old = CustomResourceDefinitionVersion {
        name: Version::V1Alpha1.name().to_owned(),
        storage: false,
        ..old
    };
    crd.spec.versions = vec![stored, old];

    let service = json!({"namespace": "keyrail-system", "name": "conversion-webhook", "path": "/convert", "port": 443});
    let webhook = json!({"conversionReviewVersions": ["v1"], "clientConfig": {"service": service}});
    crd.spec.conversion =
        serde_json::from_value(json!({"strategy": "Webhook", "webhook": webhook}))?;
    Ok(crd)
}
