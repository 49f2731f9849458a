//! The versions of SecretClass. They differ only in the names of two keys.

use serde_json::Value;

const GROUP: &str = "secrets.stackable.tech";

/// Each renamed key: the JSON pointer to its parent, and its names in `v1alpha1` and `v1alpha2`.
pub(super) const RENAMED: [(&str, &str, &str); 2] = [
    ("/spec/backend", "experimentalCertManager", "certManager"),
    (
        "/spec/backend/kerberosKeytab/admin/activeDirectory",
        "experimentalGenerateSamAccountName",
        "generateSamAccountName",
    ),
];

/// An API version of SecretClass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    /// The old version, served through the conversion webhook. Two keys start with `experimental`.
    V1Alpha1,
    /// The current version, which the types here describe.
    V1Alpha2,
}

impl Version {
    /// The version in which the API server stores classes.
    pub const STORED: Self = Self::V1Alpha2;

    /// Its name without the group, such as `v1alpha2`.
    pub fn name(self) -> &'static str {
        match self {
            Self::V1Alpha1 => "v1alpha1",
            Self::V1Alpha2 => "v1alpha2",
        }
    }

    /// The version that an `apiVersion` names, if it is one of these.
    pub fn of(api_version: &str) -> Option<Self> {
        [Self::V1Alpha1, Self::V1Alpha2]
            .into_iter()
            .find(|version| version.api_version() == api_version)
    }

    fn api_version(self) -> String {
        format!("{GROUP}/{}", self.name())
    }

    /// Converts `object` to this version. Values are not parsed, so none can fail, change or be
    /// lost.
    pub fn convert(self, mut object: Value) -> Value {
        if object["apiVersion"] == self.api_version() || !object.is_object() {
            return object;
        }
        object["apiVersion"] = self.api_version().into();
        for (parent, old, new) in RENAMED {
            if let Some(Value::Object(fields)) = object.pointer_mut(parent) {
                // Swapped rather than renamed, which also keeps a stray key of the other version.
                let swapped = [(new, fields.remove(old)), (old, fields.remove(new))];
                fields.extend(
                    swapped
                        .into_iter()
                        .filter_map(|(key, value)| Some((key.to_owned(), value?))),
                );
            }
        }
        object
    }
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::btree_map, option, prelude::*, sample::select, test_runner::RngSeed,
    };
    use serde_json::json;

    use super::{Version::*, *};
    use crate::secret_class::{Backend, SecretClass};

    fn anything() -> impl Strategy<Value = Value> {
        let keys = RENAMED
            .iter()
            .flat_map(|(_, old, new)| [*old, *new])
            .chain(["backend", "renewal", "unknown"]);
        let keys: Vec<_> = keys.map(str::to_owned).collect();
        let plain = prop_oneof![
            Just(Value::Null),
            any::<i64>().prop_map(Value::from),
            ".{0,6}".prop_map(Value::from)
        ];
        plain.prop_recursive(2, 12, 4, move |inner| {
            btree_map(select(keys.clone()), inner, 0..4).prop_map(|map| json!(map))
        })
    }

    prop_compose! {
        /// A class with its own keys, the other version's and unknown ones, at each level where one
        /// is renamed.
        fn class(version: Version)(mut spec in anything(), mut backend in anything(), directory in option::of(anything())) -> Value {
            if let (Some(backend), Some(directory)) = (backend.as_object_mut(), directory) {
                backend.insert("kerberosKeytab".into(), json!({"admin": {"activeDirectory": directory}}));
            }
            if let Some(spec) = spec.as_object_mut() {
                spec.insert("backend".into(), backend);
            }
            json!({"apiVersion": version.api_version(), "metadata": {"name": "a"}, "spec": spec, "status": {"backend": "x"}})
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), ..ProptestConfig::with_cases(1000) })]

        #[test]
        fn a_round_trip_loses_nothing(old in class(V1Alpha1), new in class(V1Alpha2)) {
            for (class, from, to) in [(old, V1Alpha1, V1Alpha2), (new, V1Alpha2, V1Alpha1)] {
                let converted = to.convert(class.clone());
                prop_assert_eq!(&converted["apiVersion"], &to.api_version());
                for (parent, old, new) in RENAMED {
                    let (before, after) = if from == V1Alpha1 { (old, new) } else { (new, old) };
                    prop_assert_eq!(class.pointer(&format!("{parent}/{before}")), converted.pointer(&format!("{parent}/{after}")));
                }
                prop_assert_eq!(&to.convert(converted.clone()), &converted);
                prop_assert_eq!(from.convert(converted), class);
            }
        }
    }

    #[test]
    fn an_old_class_is_readable_once_converted() {
        let backend =
            json!({"experimentalCertManager": {"issuer": {"kind": "Issuer", "name": "ca"}}});
        let old = json!({"apiVersion": V1Alpha1.api_version(), "kind": "SecretClass", "metadata": {}, "spec": {"backend": backend}});
        let class: SecretClass = serde_json::from_value(V1Alpha2.convert(old)).unwrap();
        assert!(matches!(class.spec.backend, Backend::CertManager(_)));
    }
}
