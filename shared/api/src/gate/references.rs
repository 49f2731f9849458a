//! What a Pod cannot start without, by its own spec.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    CSIVolumeSource, EnvFromSource, EnvVar, KeyToPath, PodSpec, Volume,
};
use keyrail_volume::{
    DRIVER, ObjectName, keys,
    options::{Format, Options, PasswordSource, RawOptions},
};

use super::{Kind, Need, Purpose};
use crate::{pod_certificate, secrets_store, socket};

/// What a Pod's spec refers to, and the mistakes in its volume options.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct References {
    /// What must exist. Optional references are left out, and so are image pull Secrets, since the
    /// kubelet goes on without them.
    pub needs: Vec<Need>,
    /// What its containers read as variables or files, also where that is optional.
    pub inputs: Vec<Need>,
    /// The Pod's SecretProviderClasses. The Secrets that they sync come only after it is on a node.
    pub providers: Vec<String>,
    /// Mistakes in volume options, which nothing that arrives later can mend.
    pub mistakes: Vec<String>,
}

impl References {
    /// Collects the references of every container and volume.
    pub fn of(pod: &PodSpec) -> Self {
        let mut found = Self::default();
        for container in pod.init_containers.iter().flatten().chain(&pod.containers) {
            found.environment(
                &container.name,
                container.env.as_deref(),
                container.env_from.as_deref(),
            );
        }
        for container in pod.ephemeral_containers.iter().flatten() {
            found.environment(
                &container.name,
                container.env.as_deref(),
                container.env_from.as_deref(),
            );
        }
        for volume in pod.volumes.iter().flatten() {
            let by = format!("volume {}", volume.name);
            found.files(volume, &by);
            found.storage_credentials(volume, &by);
            found.secrets_store(volume, &by);
            found.socket(volume, &by);
            found.keyrail(pod, volume, &by);
            let mistake = volume.csi.as_ref().and_then(mistaken_driver);
            found
                .mistakes
                .extend(mistake.map(|it| format!("{by}: {it}")));
        }
        found
    }

    fn add<'a>(
        &mut self,
        kind: Kind,
        name: &str,
        keys: impl IntoIterator<Item = &'a String>,
        optional: Option<bool>,
        by: &str,
    ) {
        if optional != Some(true) {
            self.needs.extend(Need::new(kind, name, by).with_keys(keys));
        }
    }

    /// Like [`Self::add`], for what a container reads.
    fn read<'a>(
        &mut self,
        kind: Kind,
        name: &str,
        keys: impl IntoIterator<Item = &'a String> + Clone,
        optional: Option<bool>,
        by: &str,
    ) {
        self.inputs
            .extend(Need::new(kind, name, by).with_keys(keys.clone()));
        self.add(kind, name, keys, optional, by);
    }

    fn environment(
        &mut self,
        container: &str,
        variables: Option<&[EnvVar]>,
        sources: Option<&[EnvFromSource]>,
    ) {
        for variable in variables.unwrap_or_default() {
            let Some(from) = &variable.value_from else {
                continue;
            };
            let by = format!("env {} of container {container}", variable.name);
            if let Some(it) = &from.secret_key_ref {
                self.read(Kind::Secret, &it.name, [&it.key], it.optional, &by);
            }
            if let Some(it) = &from.config_map_key_ref {
                let need = Need {
                    key: Some(it.key.clone()),
                    purpose: Purpose::Variable,
                    ..Need::new(Kind::ConfigMap, &it.name, &by)
                };
                self.needs
                    .extend((it.optional != Some(true)).then(|| need.clone()));
                self.inputs.push(need);
            }
        }
        for source in sources.unwrap_or_default() {
            let by = format!("envFrom of container {container}");
            if let Some(it) = &source.secret_ref {
                self.read(Kind::Secret, &it.name, [], it.optional, &by);
            }
            if let Some(it) = &source.config_map_ref {
                self.read(Kind::ConfigMap, &it.name, [], it.optional, &by);
            }
        }
    }

    fn files(&mut self, volume: &Volume, by: &str) {
        fn keys(items: &Option<Vec<KeyToPath>>) -> impl Iterator<Item = &String> + Clone {
            items.iter().flatten().map(|item| &item.key)
        }
        if let Some(it) = &volume.secret {
            self.read(
                Kind::Secret,
                it.secret_name.as_deref().unwrap_or_default(),
                keys(&it.items),
                it.optional,
                by,
            );
        }
        if let Some(it) = &volume.config_map {
            self.read(Kind::ConfigMap, &it.name, keys(&it.items), it.optional, by);
        }
        for source in volume
            .projected
            .iter()
            .flat_map(|projected| projected.sources.iter().flatten())
        {
            if let Some(it) = &source.secret {
                self.read(Kind::Secret, &it.name, keys(&it.items), it.optional, by);
            }
            if let Some(it) = &source.config_map {
                self.read(Kind::ConfigMap, &it.name, keys(&it.items), it.optional, by);
            }
            let certificate = source.pod_certificate.as_ref();
            if let Some(class) =
                certificate.and_then(|it| pod_certificate::class_of(&it.signer_name))
            {
                self.needs.push(Need {
                    purpose: Purpose::Signer,
                    ..Need::new(Kind::SecretClass, class.as_str(), by)
                });
            }
        }
    }

    fn storage_credentials(&mut self, volume: &Volume, by: &str) {
        let references = [
            volume
                .csi
                .as_ref()
                .and_then(|it| it.node_publish_secret_ref.as_ref()),
            volume
                .flex_volume
                .as_ref()
                .and_then(|it| it.secret_ref.as_ref()),
            volume.iscsi.as_ref().and_then(|it| it.secret_ref.as_ref()),
        ];
        let names = references
            .into_iter()
            .flatten()
            .map(|reference| &reference.name);
        for name in names.chain(volume.azure_file.iter().map(|it| &it.secret_name)) {
            self.add(Kind::Secret, name, [], None, by);
        }
    }

    fn secrets_store(&mut self, volume: &Volume, by: &str) {
        let Some(csi) = volume
            .csi
            .as_ref()
            .filter(|csi| csi.driver == secrets_store::DRIVER)
        else {
            return;
        };
        match csi
            .volume_attributes
            .as_ref()
            .and_then(|attributes| attributes.get("secretProviderClass"))
        {
            Some(class) => {
                self.add(Kind::SecretProviderClass, class, [], None, by);
                self.providers.push(class.clone());
            }
            None => self.mistakes.push(format!(
                "{by}: set the attribute secretProviderClass to the name of a class"
            )),
        }
    }

    fn socket(&mut self, volume: &Volume, by: &str) {
        let Some(csi) = volume.csi.as_ref().filter(|it| it.driver == socket::DRIVER) else {
            return;
        };
        let named = csi
            .volume_attributes
            .as_ref()
            .and_then(|it| it.get(keys::CLASS));
        match named.map(|name| ObjectName::typed(name)) {
            Some(Ok(class)) => self.add(Kind::SecretClass, class.as_str(), [], None, by),
            Some(Err(fix)) => self
                .mistakes
                .push(format!("{by}: option {}: {fix}", keys::CLASS)),
            None => self.needs.push(Need {
                purpose: Purpose::DefaultSocket,
                ..Need::new(Kind::SecretClass, socket::DEFAULT_CLASS, by)
            }),
        }
    }

    fn keyrail(&mut self, pod: &PodSpec, volume: &Volume, by: &str) {
        let Some(typed) = keyrail_options(volume) else {
            return;
        };
        // The class is a need even if other options are wrong, so that one report shows every
        // fault.
        if let Some(class) = typed
            .get(keys::CLASS)
            .and_then(|class| ObjectName::typed(class).ok())
        {
            self.add(Kind::SecretClass, class.as_str(), [], None, by);
        }
        let raw: RawOptions = typed.iter().collect();
        let mut mistakes: Vec<_> = raw.misspellings().map(|notice| notice.message).collect();
        let is_claim =
            |it: &&Volume| it.ephemeral.is_some() || it.persistent_volume_claim.is_some();
        let has_claim = |name: &str| {
            pod.volumes
                .iter()
                .flatten()
                .filter(is_claim)
                .any(|claim| claim.name == name)
        };
        let options = Options::parse(&raw);
        if let Ok(Options { output, .. }) = &options
            && let PasswordSource::Secret { name, key } = &output.password
            && output.format == Some(Format::TlsPkcs12)
        {
            self.add(Kind::Secret, name.as_str(), [key], None, by);
        }
        match options {
            Err(faults) => mistakes.extend(faults.0.iter().map(ToString::to_string)),
            Ok(options) => mistakes.extend(options.listener_volumes().filter(|it| !has_claim(it.as_str())).map(|it| {
                format!("its scope has listener-volume={it}, and no volume of that name has a claim: name the listener volume")
            })),
        }
        self.mistakes
            .extend(mistakes.iter().map(|mistake| format!("{by}: {mistake}")));
    }
}

/// Set if an inline volume was meant for one of Keyrail's drivers, and names another.
pub fn mistaken_driver(csi: &CSIVolumeSource) -> Option<String> {
    const OURS: [&str; 3] = [DRIVER, secrets_store::DRIVER, socket::DRIVER];
    let typed = csi.driver.as_str();
    let mut attributes = csi.volume_attributes.iter().flatten();
    let is_for_us = typed.contains("keyrail") || attributes.any(|(key, _)| key == keys::CLASS);
    let near = OURS.into_iter().find(|it| keys::is_slip_for(typed, it));
    let meant = near
        .or(is_for_us.then_some(DRIVER))
        .filter(|_| !OURS.contains(&typed))?;
    Some(format!(
        "its driver is {:?}: write {meant}",
        keys::shown(typed)
    ))
}

fn keyrail_options(volume: &Volume) -> Option<BTreeMap<String, String>> {
    if let Some(csi) = &volume.csi {
        return (csi.driver == DRIVER).then(|| csi.volume_attributes.clone().unwrap_or_default());
    }
    let claim = volume.ephemeral.as_ref()?.volume_claim_template.as_ref()?;
    let annotations = claim
        .metadata
        .as_ref()
        .and_then(|metadata| metadata.annotations.clone())
        .unwrap_or_default();
    // Users may have StorageClasses of their own for our driver.
    let has_options = !annotations.iter().collect::<RawOptions>().is_empty();
    (has_options || claim.spec.storage_class_name.as_deref() == Some(DRIVER)).then_some(annotations)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(spec: Value) -> References {
        References::of(&serde_json::from_value(spec).unwrap())
    }

    fn needs(spec: Value) -> Vec<String> {
        let line = |it: &Need| {
            format!(
                "{} {}/{}: {}",
                it.kind,
                it.name,
                it.key.as_deref().unwrap_or(""),
                it.needed_by
            )
        };
        read(spec).needs.iter().map(line).collect()
    }

    /// Every place that takes `optional`, with what it needs without that.
    fn places(optional: Value) -> Vec<(Value, &'static str)> {
        let (whole, key) = (
            json!({"name": "n", "optional": optional}),
            json!({"name": "n", "key": "k", "optional": optional}),
        );
        let items = json!({"name": "n", "secretName": "n", "items": [{"key": "k", "path": "p"}], "optional": optional});
        let env = |list: &str, from: &str| json!({list: [{"name": "c", "env": [{"name": "E", "valueFrom": {from: key}}]}]});
        let env_from =
            |list: &str, from: &str| json!({list: [{"name": "c", "envFrom": [{from: whole}]}]});
        let volume = |kind: &str, source: &Value| json!({"volumes": [{"name": "v", kind: source}]});
        vec![
            (
                env("containers", "secretKeyRef"),
                "Secret n/k: env E of container c",
            ),
            (
                env("initContainers", "configMapKeyRef"),
                "ConfigMap n/k: env E of container c",
            ),
            (
                env("ephemeralContainers", "secretKeyRef"),
                "Secret n/k: env E of container c",
            ),
            (
                env_from("containers", "secretRef"),
                "Secret n/: envFrom of container c",
            ),
            (
                env_from("initContainers", "configMapRef"),
                "ConfigMap n/: envFrom of container c",
            ),
            (volume("secret", &items), "Secret n/k: volume v"),
            (volume("configMap", &whole), "ConfigMap n/: volume v"),
            (
                volume("projected", &json!({"sources": [{"secret": whole}]})),
                "Secret n/: volume v",
            ),
            (
                volume("projected", &json!({"sources": [{"configMap": items}]})),
                "ConfigMap n/k: volume v",
            ),
        ]
    }

    #[test]
    fn every_reference_is_a_need_unless_it_is_optional() {
        for (spec, need) in places(json!(null)).into_iter().chain(places(json!(false))) {
            assert_eq!(needs(spec), [need]);
        }
        for (spec, need) in places(json!(true)) {
            assert!(needs(spec).is_empty(), "{need}");
        }
    }

    #[test]
    fn drivers_need_their_classes_and_credentials() {
        let claim = |annotations: Value| json!({"volumeClaimTemplate": {"metadata": {"annotations": annotations}, "spec": {}}});
        let store = json!({"driver": secrets_store::DRIVER, "volumeAttributes": {"secretProviderClass": "vault"}, "nodePublishSecretRef": {"name": "login"}});
        let spec = json!({"imagePullSecrets": [{"name": "pull"}], "volumes": [
            {"name": "a", "csi": {"driver": DRIVER, "volumeAttributes": {keys::CLASS: " TLS\r\n"}}},
            {"name": "b", "ephemeral": claim(json!({keys::CLASS: "other"}))},
            {"name": "c", "ephemeral": claim(json!({"team": "x"}))},
            {"name": "d", "csi": store},
        ]});
        let expected = [
            "SecretClass tls/: volume a",
            "SecretClass other/: volume b",
            "Secret login/: volume d",
            "SecretProviderClass vault/: volume d",
        ];
        assert_eq!(needs(spec.clone()), expected);
        let References {
            providers,
            mistakes,
            ..
        } = read(spec);
        assert_eq!((providers, mistakes), (vec!["vault".to_owned()], vec![]));
    }

    #[test]
    fn mistakes_in_options_are_named() {
        for (options, words) in [
            (json!({}), "class is missing"),
            (
                json!({keys::CLASS: "tls", keys::SCOPE: "nodes"}),
                "\"nodes\"",
            ),
            (
                json!({keys::CLASS: "tls", "secrets.stackable.tech/scopes": "node"}),
                "Did you mean",
            ),
            (
                json!({keys::CLASS: "tls", keys::SCOPE: "listener-volume=in"}),
                "listener-volume=in",
            ),
        ] {
            let found = read(
                json!({"volumes": [{"name": "v", "csi": {"driver": DRIVER, "volumeAttributes": options}}]}),
            );
            assert!(
                matches!(&found.mistakes[..], [it] if it.starts_with("volume v: ") && it.contains(words)),
                "{found:?}"
            );
        }
    }

    #[test]
    fn a_sockets_class_a_password_and_a_variables_text_are_needs() {
        let csi = |name: &str, driver: &str, attributes| json!({"name": name, "csi": {"driver": driver, "volumeAttributes": attributes}});
        let store =
            json!({keys::CLASS: "tls", keys::FORMAT: "tls-pkcs12", keys::PASSWORD_SECRET: "login"});
        let variable =
            json!({"name": "A", "valueFrom": {"configMapKeyRef": {"name": "app", "key": "a"}}});
        let spec = json!({
            "containers": [{"name": "main", "env": [variable]}],
            "volumes": [
                csi("named", socket::DRIVER, json!({keys::CLASS: "mesh"})),
                csi("plain", socket::DRIVER, json!({})),
                csi("store", DRIVER, store),
            ],
        });
        let needs = References::of(&serde_json::from_value(spec).unwrap()).needs;
        let found = Vec::from_iter(
            needs
                .iter()
                .map(|it| (&*it.name, it.key.as_deref(), it.purpose)),
        );
        let expected = [
            ("app", Some("a"), Purpose::Variable),
            ("mesh", None, Purpose::Any),
            ("spiffe", None, Purpose::DefaultSocket),
            ("tls", None, Purpose::Any),
            ("login", Some("password"), Purpose::Any),
        ];
        assert_eq!(found, expected);
        let binary = |need: &Need| need.missing_key(|it| it.starts_with("binary:")).is_some();
        assert_eq!([&needs[0], &needs[4]].map(binary), [true, false]);
    }

    #[test]
    fn a_driver_that_was_meant_to_be_ours_is_named() {
        for (driver, key, meant) in [
            ("secret.stackable.tech", "a", Some(DRIVER)),
            ("keyrail.dev", "class", Some(DRIVER)),
            ("csi.cert-manager.io", keys::CLASS, Some(DRIVER)),
            ("secret-store.csi.k8s.io", "a", Some(secrets_store::DRIVER)),
            ("csi.spife.io", keys::CLASS, Some(socket::DRIVER)),
            (socket::DRIVER, keys::CLASS, None),
            ("listeners.stackable.tech", "a", None),
            ("secrets-store-gke.csi.k8s.io", "secretProviderClass", None),
        ] {
            let csi = json!({"driver": driver, "volumeAttributes": {key: "tls"}});
            let mistake = mistaken_driver(&serde_json::from_value(csi).unwrap());
            assert_eq!(
                mistake.as_deref().and_then(|it| it.rsplit(' ').next()),
                meant,
                "{driver}"
            );
        }
    }
}
