//! A SecretProviderClass, parsed.

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
    str::FromStr,
    sync::Arc,
};

use keyrail_fair::weight;
use keyrail_shape::Shape;
use keyrail_volume::{Notice, ObjectName, Reason};
use kube::ResourceExt;

use super::{
    REFRESH_ANNOTATION, ROTATION_ANNOTATION, Rotation, SyncedSecret,
    definition::SecretProviderClass,
};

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
    /// The files to make from the provider's.
    pub shape: Arc<Shape>,
    /// Its `tokenAudiences`.
    pub audiences: Vec<String>,
    /// How often its volumes are fetched again. `None` leaves it to the node's default.
    pub rotation: Option<Rotation>,
    /// The value of its [`REFRESH_ANNOTATION`].
    pub refresh: Option<String>,
    /// The usable entries of its `secretObjects`.
    pub secrets: Vec<SyncedSecret>,
    /// Faults that do not stop a mount.
    pub warnings: Vec<Notice>,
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

        let templates = spec.templates.clone().unwrap_or_default();
        let shape = Shape::parse(spec.extract.as_deref().unwrap_or_default(), &templates);
        let shape = Arc::new(shape.map_err(|it| fault(Reason::InvalidClass, it.to_string()))?);
        let audiences = spec.token_audiences.iter().flatten();

        let (mut secrets, mut names, mut warnings) = (Vec::new(), HashSet::new(), Vec::new());
        for (position, object) in spec.secret_objects.iter().flatten().enumerate() {
            match SyncedSecret::parse(object, &shape, &names) {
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
            shape,
            audiences: audiences.map(|it| it.trim().to_owned()).collect(),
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
            + self.shape.weight()
            + weight::of_strings(&self.audiences)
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
                json!({"secretName": "s", "type": " kubernetes.io/service-account-token", "data": data}),
                "never synced",
            ),
            (json!({"secretName": "s"}), "no data"),
            (
                json!({"secretName": "s", "data": [{"objectName": "a", "key": "a/b"}]}),
                "no key",
            ),
            (
                json!({"secretName": "s", "data": [{"objectName": "../a", "key": "a"}]}),
                "the file of key a",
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
