//! A SecretProviderClass, parsed.

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
    str::FromStr,
    sync::Arc,
};

use keyrail_fair::weight;
use keyrail_volume::{Notice, ObjectName, Reason, file_name::FileName};
use kube::ResourceExt;

use super::{
    REFRESH_ANNOTATION, ROTATION_ANNOTATION, Rotation,
    definition::{SecretObject, SecretProviderClass},
};

/// The control plane would fill such a Secret with a token of any ServiceAccount that it names.
const TOKEN_TYPE: &str = "kubernetes.io/service-account-token";

/// A cap on a class's warnings, because each becomes an Event for every volume of the class.
const MOST_WARNINGS: usize = 16;

/// The name of a provider. It becomes its socket's file name, so it must not be a path.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ProviderName(String);

/// A text that is not a [`ProviderName`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("write the provider's name, such as `vault`: 1 to 30 letters, digits, `-` and `_`")]
pub struct BadProviderName;

impl ProviderName {
    /// The checked text, such as `vault`.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for ProviderName {
    type Err = BadProviderName;

    fn from_str(text: &str) -> Result<Self, BadProviderName> {
        let text = text.trim();
        let is_plain = text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_'));
        (is_plain && (1..=30).contains(&text.len()))
            .then(|| Self(text.to_owned()))
            .ok_or(BadProviderName)
    }
}

impl fmt::Display for ProviderName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A SecretProviderClass, parsed and checked.
#[derive(Clone, PartialEq)]
pub struct Class {
    /// Its name, without the namespace.
    pub name: String,
    /// Its UID and generation, so it changes whenever the `spec` does.
    pub version: String,
    /// The provider that fetches the secrets.
    pub provider: ProviderName,
    /// What to fetch, in the provider's own terms. Never empty.
    pub parameters: BTreeMap<String, String>,
    /// How often its volumes are fetched again. `None` leaves it to the node's default.
    pub rotation: Option<Rotation>,
    /// The value of its [`REFRESH_ANNOTATION`].
    pub refresh: Option<String>,
    /// The usable entries of its `secretObjects`.
    pub secrets: Vec<SyncedSecret>,
    /// Faults that do not stop a mount.
    pub warnings: Vec<Notice>,
}

/// A Kubernetes Secret that is kept in sync with a volume's files.
#[derive(Clone, Debug, PartialEq)]
pub struct SyncedSecret {
    /// The Secret's name, in the Pod's namespace.
    pub name: ObjectName,
    /// Its type. `Opaque` if the class gives none.
    pub type_: String,
    /// The labels that the class gives it.
    pub labels: BTreeMap<String, String>,
    /// The annotations that the class gives it.
    pub annotations: BTreeMap<String, String>,
    /// For each of its keys, the file that holds the value.
    pub keys: BTreeMap<String, FileName>,
}

/// Why an entry of `secretObjects` is not synced.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadSecretObject {
    /// Its `secretName` is missing or invalid.
    #[error("its secretName cannot be used: {0}")]
    Name(#[from] keyrail_volume::BadName),
    /// An earlier entry has the same `secretName`.
    #[error("an earlier entry has the same secretName: list all keys in one entry")]
    Repeated,
    /// It asks for a ServiceAccount token, which could be that of any ServiceAccount.
    #[error("the type {TOKEN_TYPE} is never synced: use `Opaque`")]
    TokenType,
    /// It lists no keys.
    #[error("it has no data: list an objectName and a key")]
    NoData,
    /// This key is not valid in a Secret.
    #[error("{0:?} is no key of a Secret: write 1 to 253 letters, digits, `-`, `_` and `.`")]
    Key(String),
    /// The `objectName` of this key is not a path inside the volume.
    #[error("the objectName of key {0} cannot be used: {1}")]
    File(String, keyrail_volume::file_name::BadFileName),
}

impl Class {
    /// Checks `class`. A bad entry of `secretObjects`, or a bad rotation, is only a warning.
    pub fn parse(class: &SecretProviderClass) -> Result<Arc<Self>, Notice> {
        let (name, spec) = (class.name_any(), &class.spec);
        let fault = |reason, fault: String| {
            Notice::new(reason, format_args!("SecretProviderClass {name}: {fault}"))
        };
        let provider = spec.provider.as_deref().unwrap_or_default();
        let provider = provider.parse().map_err(|fix| {
            fault(
                Reason::InvalidClass,
                format!("spec.provider is {provider:?}: {fix}"),
            )
        })?;
        let parameters = spec
            .parameters
            .clone()
            .filter(|parameters| !parameters.is_empty());
        let parameters = parameters.ok_or_else(|| {
            fault(
                Reason::InvalidClass,
                "spec.parameters is empty: say what the provider is to fetch".into(),
            )
        })?;

        let (mut secrets, mut names, mut warnings) = (Vec::new(), HashSet::new(), Vec::new());
        for (position, object) in spec.secret_objects.iter().flatten().enumerate() {
            match SyncedSecret::parse(object, &names) {
                Ok(secret) => {
                    names.insert(secret.name.clone());
                    secrets.push(secret);
                }
                Err(_) if warnings.len() >= MOST_WARNINGS => {}
                Err(cause) => warnings.push(fault(
                    Reason::SecretNotSynced,
                    format!("secretObjects[{position}]: {cause}"),
                )),
            }
        }
        // Off is the safe reading, since some stores mint credentials on each read.
        let rotation = class.annotations().get(ROTATION_ANNOTATION).map(|text| {
            text.parse().unwrap_or_else(|fix| {
                let cause =
                    format!("rotation is off, because {ROTATION_ANNOTATION} is {text:?}: {fix}");
                warnings.push(fault(Reason::InvalidRotation, cause));
                Rotation::Never
            })
        });
        let version = format!(
            "{}/{}",
            class.uid().unwrap_or_default(),
            class.metadata.generation.unwrap_or_default()
        );
        let refresh = class.annotations().get(REFRESH_ANNOTATION).cloned();
        Ok(Arc::new(Self {
            name,
            version,
            provider,
            parameters,
            rotation,
            refresh,
            secrets,
            warnings,
        }))
    }

    /// About how many bytes it takes.
    pub fn weight(&self) -> usize {
        let of_secret = |it: &SyncedSecret| {
            let keys = it.keys.iter().map(|(key, file)| (key, file.to_string()));
            it.type_.len()
                + weight::of_map(&it.labels)
                + weight::of_map(&it.annotations)
                + weight::of_map(keys)
        };
        weight::of_map(&self.parameters)
            + self.secrets.iter().map(of_secret).sum::<usize>()
            + weight::of_strings(
                self.warnings
                    .iter()
                    .map(|warning| &warning.message)
                    .chain(&self.refresh),
            )
    }

    /// The synced Secret of this name, if the class lists it.
    pub fn secret(&self, name: &ObjectName) -> Option<&SyncedSecret> {
        self.secrets.iter().find(|secret| secret.name == *name)
    }
}

/// The class called `name`, from what a cache holds under that name.
pub fn find_class(
    name: &ObjectName,
    cached: Option<&Result<Arc<Class>, Notice>>,
) -> Result<Arc<Class>, Notice> {
    cached.cloned().unwrap_or_else(|| {
        let cause = format_args!(
            "there is no SecretProviderClass {name} in the Pod's namespace: create it"
        );
        Err(Notice::new(Reason::WaitingForClass, cause))
    })
}

impl SyncedSecret {
    fn parse(
        object: &SecretObject,
        earlier: &HashSet<ObjectName>,
    ) -> Result<Self, BadSecretObject> {
        let trimmed = |text: &Option<String>| text.as_deref().unwrap_or_default().trim().to_owned();
        let name: ObjectName = trimmed(&object.secret_name).parse()?;
        if earlier.contains(&name) {
            return Err(BadSecretObject::Repeated);
        }
        let type_ = match trimmed(&object.type_) {
            type_ if type_.eq_ignore_ascii_case(TOKEN_TYPE) => {
                return Err(BadSecretObject::TokenType);
            }
            type_ if type_.is_empty() => "Opaque".to_owned(),
            type_ => type_,
        };
        let mut keys = BTreeMap::new();
        for entry in object.data.iter().flatten() {
            let key = trimmed(&entry.key);
            if !(1..=253).contains(&key.len())
                || !key
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
            {
                return Err(BadSecretObject::Key(key));
            }
            let file = trimmed(&entry.object_name)
                .parse()
                .map_err(|fix| BadSecretObject::File(key.clone(), fix))?;
            keys.insert(key, file);
        }
        if keys.is_empty() {
            return Err(BadSecretObject::NoData);
        }
        let (labels, annotations) = (
            object.labels.clone().unwrap_or_default(),
            object.annotations.clone().unwrap_or_default(),
        );
        Ok(Self {
            name,
            type_,
            labels,
            annotations,
            keys,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::{Value, json};

    use super::*;

    fn parse(spec: Value) -> Result<Arc<Class>, Notice> {
        Class::parse(&SecretProviderClass::new(
            "app",
            serde_json::from_value(spec).unwrap(),
        ))
    }

    #[test]
    fn a_class_needs_a_provider_that_is_no_path_and_parameters() {
        for (spec, words) in [
            (json!({"parameters": {"a": "b"}}), "spec.provider"),
            (
                json!({"provider": "../csi", "parameters": {"a": "b"}}),
                "spec.provider",
            ),
            (
                json!({"provider": "vault", "parameters": {}}),
                "spec.parameters",
            ),
        ] {
            assert!(parse(spec).err().unwrap().message.contains(words));
        }
    }

    #[test]
    fn a_bad_secret_object_costs_only_itself() {
        let data = json!([{"objectName": " a/b ", "key": " k "}]);
        for (bad, words) in [
            (json!({"data": data}), "secretName"),
            (
                json!({"secretName": "good", "data": data}),
                "same secretName",
            ),
            (
                json!({"secretName": "s", "type": format!(" {TOKEN_TYPE}"), "data": data}),
                "never synced",
            ),
            (json!({"secretName": "s"}), "no data"),
            (
                json!({"secretName": "s", "data": [{"objectName": "a", "key": "a/b"}]}),
                "no key",
            ),
            (
                json!({"secretName": "s", "data": [{"objectName": "../a", "key": "a"}]}),
                "objectName",
            ),
        ] {
            let objects = json!([{"secretName": " good ", "data": data}, bad]);
            let class =
                parse(json!({"provider": "p", "parameters": {"a": "b"}, "secretObjects": objects}))
                    .unwrap();
            assert_eq!(
                (class.secrets.len(), class.secrets[0].type_.as_str()),
                (1, "Opaque")
            );
            assert_eq!(class.secrets[0].keys["k"].to_string(), "a/b");
            assert!(
                class.warnings[0].message.contains(words),
                "{:?}",
                class.warnings
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::default() })]

        #[test]
        fn a_providers_name_is_never_a_path(text in "[a./ é_-]{0,5}") {
            if let Ok(name) = text.parse::<ProviderName>() {
                prop_assert!(!name.as_str().is_empty() && !name.as_str().contains(['/', '.', ' ']));
            }
        }
    }
}
