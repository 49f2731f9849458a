//! Seeded odd objects of every kind that Keyrail watches: a sound object, with a few of its values
//! made strange.

use fastrand::Rng;
use keyrail_api::{gate::SCHEDULING_GATE, search};
use keyrail_volume::DRIVER;
use serde_json::{Map, Value, json};

use super::Tenant;
use crate::{
    PodSpec,
    gate::idle,
    kinds::{
        CERTIFICATE, CERTIFICATE_REQUEST, CLAIM, CLASS, CONFIG_MAP, CREATION_GATE, CSI_NODE,
        DAEMON_SET, DEPLOYMENT, Kind, NAMESPACE, NODE, PERSISTENT_VOLUME, POD, POD_LISTENERS,
        POSTGRESQL, PROVIDER_CLASS, SECRET, SECRET_SYNC, TRUST_STORE,
    },
    syncs::{following, only, secret_sync},
    unique,
};

pub const LAST_SECOND: &str = "9999-12-31T23:59:59Z";
const TIMES: [&str; 3] = [
    LAST_SECOND,
    "0001-01-01T00:00:01Z",
    "2016-12-31T23:59:59.999999999+14:00",
];
/// Stands for a map of the depth that follows it, which [`spell`] writes out.
const DEEP: &str = "@deep:";

/// The object's text, with its kind and name filled in.
pub(super) fn spell(kind: Kind, name: &str, mut object: Value) -> String {
    (
        object["apiVersion"],
        object["kind"],
        object["metadata"]["name"],
    ) = (kind.0.into(), kind.1.into(), name.into());
    let text = object.to_string();
    let mut pieces = text
        .split(&format!("\"{DEEP}"))
        .map(str::to_owned)
        .collect::<Vec<_>>();
    for piece in pieces.iter_mut().skip(1) {
        let (depth, rest) = piece.split_once('"').unwrap();
        let depth = depth.parse().unwrap();
        *piece = format!(
            "{}{{}}{}{rest}",
            r#"{"f:a":"#.repeat(depth),
            "}".repeat(depth)
        );
    }
    pieces.concat()
}

/// Metadata with an entry in `managedFields`.
pub(super) fn managed(time: &str, depth: usize) -> Value {
    let fields = format!("{DEEP}{depth}");
    let entry = json!({"manager": "odd", "operation": "Update", "apiVersion": "v1", "time": time, "fieldsType": "FieldsV1", "fieldsV1": fields});
    json!({"managedFields": [entry]})
}

pub(super) fn claim() -> Value {
    let spec = json!({"storageClassName": DRIVER, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1"}}});
    json!({"metadata": {"annotations": {format!("{DRIVER}/class"): "tls"}}, "spec": spec})
}

/// It looks like a provider, and runs nowhere.
pub(super) fn daemon_set() -> Value {
    let sockets = json!({"path": "/var/run/secrets-store-csi-providers"});
    let pod = idle("odd")
        .with("nodeSelector", json!({"no": "where"}))
        .volume("providers", "hostPath", sockets);
    let (labels, mut template) = (json!({"app": "odd"}), pod.manifest);
    template["metadata"] = json!({"labels": labels, "creationTimestamp": "2020-01-01T00:00:00Z"});
    json!({"spec": {"selector": {"matchLabels": labels}, "template": template}})
}

impl Tenant {
    /// Offers the API server one odd object of each kind, and returns the kinds of which it took
    /// one.
    pub async fn offer_odd_objects(&self, chance: &mut Rng) -> Vec<&'static str> {
        let mut taken = Vec::new();
        let tenants = self.of_tenants().map(|(kind, object)| (kind, object, true));
        // No tenant can write these. Their metadata is made odd all the same.
        let others = self
            .of_administrators()
            .map(|(kind, object)| (kind, object, false));
        for (kind, mut object, is_namespaced) in tenants.into_iter().chain(others) {
            let name = unique("odd");
            for _ in 0..if is_namespaced { chance.usize(..3) } else { 0 } {
                change_a_value(&mut object, chance);
            }
            add_odd_metadata(&mut object, kind, chance);
            taken.extend(
                self.try_put(kind, is_namespaced, &name, spell(kind, &name, object))
                    .await
                    .map(|_| kind.1),
            );
        }
        taken
    }

    fn of_tenants(&self) -> [(Kind, Value); 14] {
        let options = [
            ("scope", "pod,node,service=web"),
            ("backend.autotls.cert.lifetime", "1h"),
            ("format", "tls-pem"),
        ];
        let pod = PodSpec::new("odd")
            .inline("a", &options)
            .claim("b", &options);
        let held = idle("odd").volume("login", "secret", json!({"secretName": "absent"}));
        let address =
            json!({"address": "a.example", "addressType": "Hostname", "ports": {"https": 443}});
        let synced =
            json!({"secretName": "a", "type": "Opaque", "data": [{"key": "a", "objectName": "a"}]});
        let ours = json!({"labels": {"keyrail.dev/volume-certificate": "true"}, "annotations": {"keyrail.dev/unused-retention": "1h"}});
        let status = json!({"notAfter": "2030-01-01T00:00:00Z", "conditions": [{"type": "Ready", "status": "True", "observedGeneration": 1}]});
        let labels = json!({search::CLASS: self.search, "keyrail.dev/trust-store": "true", "keyrail.dev/volume-certificate": "true"});
        let variable =
            json!({"name": "A", "valueFrom": {"secretKeyRef": {"name": "a", "key": "a"}}});
        let mut deployment = following("odd", "odd", "key");
        deployment["spec"]["paused"] = true.into();
        [
            (SECRET_SYNC, secret_sync("odd", only("key"))),
            (DEPLOYMENT, deployment),
            (POD, super::declaring(pod).manifest),
            (
                POD,
                held.with("schedulingGates", json!([{"name": SCHEDULING_GATE}]))
                    .manifest,
            ),
            (CLAIM, claim()),
            (DAEMON_SET, daemon_set()),
            (
                SECRET,
                json!({"metadata": {"labels": labels}, "stringData": {"tls.crt": "a", "tls.key": "b"}}),
            ),
            (
                CONFIG_MAP,
                json!({"metadata": {"labels": labels}, "data": {"ca.crt": "a"}}),
            ),
            (
                TRUST_STORE,
                json!({"spec": {"secretClassName": "tls", "format": "tls-pem", "tlsPemCaName": "ca.crt"}}),
            ),
            (
                POD_LISTENERS,
                json!({"spec": {"listeners": {"listener": {"scope": "Cluster", "ingressAddresses": [address]}}}}),
            ),
            (
                PROVIDER_CLASS,
                json!({"spec": {"provider": "vault", "parameters": {"a": "b"}, "secretObjects": [synced]}}),
            ),
            (
                POSTGRESQL,
                json!({"spec": {"env": [variable], "sidecars": [{"name": "a"}]}, "status": {"PostgresClusterStatus": "Running"}}),
            ),
            (
                CERTIFICATE,
                json!({"metadata": ours, "spec": {"secretName": "a"}, "status": status}),
            ),
            (
                CERTIFICATE_REQUEST,
                json!({"metadata": ours, "spec": {}, "status": status}),
            ),
        ]
    }

    fn of_administrators(&self) -> [(Kind, Value); 6] {
        let volume = json!({"capacity": {"storage": "1"}, "accessModes": ["ReadWriteOnce"], "storageClassName": "odd", "csi": {"driver": DRIVER, "volumeHandle": "odd"}});
        let gate = json!({
            "kinds": [{"group": "apps", "kind": "StatefulSet"}], "namespaces": [self.sandbox.namespace], "action": "Warn",
            "require": [{"kind": "Secret", "name": "a"}],
        });
        let class =
            json!({"backend": {"certManager": {"issuer": {"kind": "Issuer", "name": "a"}}}});
        [
            (NAMESPACE, json!({})),
            (NODE, json!({"spec": {"unschedulable": true}})),
            (CSI_NODE, json!({"spec": {"drivers": []}})),
            (PERSISTENT_VOLUME, json!({"spec": volume})),
            (CLASS, json!({"spec": class})),
            (CREATION_GATE, json!({"spec": gate})),
        ]
    }
}

fn add_odd_metadata(object: &mut Value, kind: Kind, chance: &mut Rng) {
    let (time, depth) = (
        TIMES[chance.usize(..TIMES.len())],
        [1, 127, 150, 3000][chance.usize(..4)],
    );
    let metadata = &mut object["metadata"];
    metadata["managedFields"] = managed(time, depth)["managedFields"].take();
    metadata["managedFields"][0]["apiVersion"] = kind.0.into();
    match chance.usize(..4) {
        0 => metadata["annotations"]["keyrail.dev/odd"] = "\"\\{[\u{0}".repeat(40_000).into(),
        1 => (0..3000).for_each(|number| metadata["labels"][format!("l{number}")] = "".into()),
        _ => {}
    }
}

/// Goes down by lot, and replaces the value at which it stops.
fn change_a_value(value: &mut Value, chance: &mut Rng) {
    let children: Vec<_> = match value {
        Value::Object(fields) => fields.values_mut().collect(),
        Value::Array(items) => items.iter_mut().collect(),
        _ => Vec::new(),
    };
    if let Some(child) = chance.choice(children) {
        return change_a_value(child, chance);
    }
    *value = match chance.usize(..10) {
        0 => TIMES[chance.usize(..TIMES.len())].into(),
        1 => "a".repeat(1 << chance.usize(6..18)).into(),
        2 => "\u{feff} ../\u{202e}é*>.,=\n".into(),
        3 => json!([i64::MAX, i64::MIN, -1][chance.usize(..3)]),
        4 => "99999999999999999999d".into(),
        5 => format!("{DEEP}{}", chance.usize(100..3000)).into(),
        6 => vec![Value::Object(Map::new()); 20_000].into(),
        7 => "service=a,".repeat(10_000).into(),
        8 => "".into(),
        _ => Value::Null,
    };
}
