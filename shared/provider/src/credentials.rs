//! A caller's tokens and secrets: what a provider gets of them, and how they are kept
//! out of messages.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
};

use keyrail_api::secrets_store::Class;
use keyrail_csi::provider::MountRequest;
use serde_json::{Value, json};

pub const DEFAULT_MODE: u32 = 0o644;
/// The attribute with a ServiceAccount's tokens, by audience.
pub const TOKENS: &str = "csi.storage.k8s.io/serviceAccount.tokens";
/// Hiding every `1` or `yes` would only garble a message.
const SHORTEST_HIDDEN: usize = 4;

type Strings = HashMap<String, String>;

/// Who logs in to the store, in the terms of a kubelet's call.
pub struct Caller<'a> {
    /// The volume's context. It overrides the class's parameters.
    pub attributes: &'a HashMap<String, String>,
    /// The volume's `nodePublishSecretRef`.
    pub secrets: &'a HashMap<String, String>,
}

pub fn mount_request(call: &Caller<'_>, class: &Class, target: &Path) -> MountRequest {
    let attributes = attributes(
        class.provider.as_str(),
        &class.parameters,
        call.attributes,
        call.secrets,
    );
    MountRequest {
        attributes: json!(attributes).to_string(),
        secrets: json!(call.secrets).to_string(),
        target_path: target.display().to_string(),
        permission: DEFAULT_MODE.to_string(),
        // If it were told of a current version, a provider would look for that file in the
        // empty target.
        current_object_version: Vec::new(),
    }
}

/// Newer kubelets put the tokens among the secrets. Providers look for them only in the attributes.
fn tokens(context: &Strings, secrets: &Strings) -> BTreeMap<String, Value> {
    secrets
        .get(TOKENS)
        .or(context.get(TOKENS))
        .and_then(|text| serde_json::from_str(text).ok())
        .unwrap_or_default()
}

/// GCP's provider fails if it is given only tokens that are for others, and mints its own if it is
/// given none. Its audiences are GKE's and a fleet's identity pool, and a workload identity
/// federation's provider.
fn is_for_gcp(audience: &str) -> bool {
    audience.ends_with(".id.goog")
        || audience.starts_with("identitynamespace:")
        || audience.contains("iam.googleapis.com/")
}

fn attributes(
    provider: &str,
    parameters: &BTreeMap<String, String>,
    context: &Strings,
    secrets: &Strings,
) -> BTreeMap<String, String> {
    let (mut attributes, mut tokens) = (parameters.clone(), tokens(context, secrets));
    attributes.extend(context.clone());
    attributes.remove(TOKENS);
    tokens.retain(|audience, _| provider != "gcp" || is_for_gcp(audience));
    attributes.extend((!tokens.is_empty()).then(|| (TOKENS.to_owned(), json!(tokens).to_string())));
    attributes
}

/// A provider's message, without the credentials that it may have quoted.
pub fn redact(message: &str, context: &Strings, secrets: &Strings) -> String {
    let tokens = tokens(context, secrets);
    let tokens = tokens.values().filter_map(|entry| entry["token"].as_str());
    let mut hidden: Vec<_> = tokens
        .chain(secrets.values().map(|value| value.trim()))
        .collect();
    hidden.retain(|secret| secret.len() >= SHORTEST_HIDDEN);
    // The longest first, since one may hold another.
    hidden.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    hidden.iter().fold(message.to_owned(), |message, secret| {
        let quoted = json!(secret).to_string();
        message
            .replace(secret, "[hidden]")
            .replace(&quoted, "[hidden]")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn strings<T: FromIterator<(String, String)>>(pairs: &[(&str, &str)]) -> T {
        pairs
            .iter()
            .map(|(key, value)| ((*key).to_owned(), (*value).to_owned()))
            .collect()
    }

    #[test]
    fn the_volume_overrides_the_class_and_tokens_come_from_either_place() {
        let (aws, pool) = (
            r#"{"sts.amazonaws.com":{"token":"a"}}"#,
            r#"{"p.svc.id.goog":{"token":"g"}}"#,
        );
        let (added, federated) = (
            r#"{"vault":{"token":"v"}}"#,
            r#"{"//iam.googleapis.com/projects/1":{"token":"f"}}"#,
        );
        for (provider, in_context, in_secrets, passed) in [
            ("aws", Some(aws), None, Some(aws)),
            ("aws", Some(pool), Some(aws), Some(aws)),
            ("aws", None, None, None),
            ("gcp", Some(aws), None, None),
            ("gcp", Some(added), None, None),
            ("vault", Some(added), None, Some(added)),
            ("gcp", None, Some(pool), Some(pool)),
            ("gcp", None, Some(federated), Some(federated)),
        ] {
            let holding =
                |tokens: Option<&str>| strings::<Strings>(tokens.map(|it| (TOKENS, it)).as_slice());
            let mut context = holding(in_context);
            context.insert("role".to_owned(), "pod's".to_owned());
            let all = attributes(
                provider,
                &strings(&[("role", "class's")]),
                &context,
                &holding(in_secrets),
            );
            assert_eq!(
                (all["role"].as_str(), all.get(TOKENS).map(String::as_str)),
                ("pod's", passed)
            );
        }
    }

    #[test]
    fn credentials_are_hidden_also_when_quoted() {
        let context = strings(&[(TOKENS, r#"{"vault":{"token":"eyJ.abc"}}"#)]);
        let secrets = strings(&[
            ("id", "hunter"),
            ("password", "hunter2\n"),
            ("key", "a\"b\nc"),
            ("tries", "3"),
        ]);
        let said = redact(
            r#"403 for eyJ.abc, hunter2 and "a\"b\nc""#,
            &context,
            &secrets,
        );
        assert_eq!(said, "403 for [hidden], [hidden] and [hidden]");
    }
}
