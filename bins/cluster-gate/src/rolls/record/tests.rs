use std::sync::Arc;

use proptest::{collection, prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use super::*;
use crate::rolls::workload::KINDS;

/// Secrets by name. Their key `@` is their annotations.
struct Secrets(Value);

impl Lookup for Secrets {
    fn get(&self, kind: Kind, key: &Key) -> Result<Option<Arc<Source>>, String> {
        let found = self.0[&key.name]
            .as_object()
            .filter(|_| kind == Kind::Secret);
        Ok(found.map(|data| {
            let metadata = serde_json::from_value(json!({"annotations": data.get("@")})).unwrap();
            let values = data
                .iter()
                .filter_map(|(key, value)| Some((key.clone(), value.as_str()?.into())));
            Arc::new(Source::new(&metadata, values))
        }))
    }

    fn names(&self, _: Kind, _: &str) -> Vec<String> {
        self.0.as_object().unwrap().keys().cloned().collect()
    }
}

/// It needs the key `password` of `db`, and all of `env`. It can do without `extra`.
fn deployment(annotations: &Value) -> Value {
    let container = json!({
        "name": "main",
        "env": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "db", "key": "password"}}}],
        "envFrom": [{"secretRef": {"name": "env"}}, {"secretRef": {"name": "extra", "optional": true}}],
    });
    json!({"metadata": {"uid": "1", "annotations": annotations}, "spec": {"template": {"spec": {"containers": [container]}}}})
}

fn usual() -> Value {
    json!({"db": {"password": "1", "unused": "1"}, "env": {"A": "1"}, "app-1": {"a": "1"}})
}

fn auto() -> Value {
    json!({"reloader.stakater.com/auto": "True"})
}

/// Takes the step, and says what it was.
fn advance(object: &mut Value, secrets: &Value, key: &[u8]) -> String {
    let workload = Workload::read(&KINDS[0], serde_json::from_value(object.clone()).unwrap());
    match workload.map(|it| {
        step(
            &it,
            object["highest"].as_u64().unwrap_or(0),
            &Secrets(secrets.clone()),
            &DigestKey::new(key),
        )
    }) {
        None | Some(Step::Nothing) => String::new(),
        Some(Step::Hold { cause, .. }) => format!("held: {cause}"),
        Some(Step::Write(plan)) => {
            object["highest"] = plan.record.serial.into();
            object["metadata"]["annotations"][RECORD] = json!(plan.record).to_string().into();
            let unless = plan.unless_newer_than.filter(|_| !plan.changes.is_empty());
            plan.changes.join(", ") + unless.map_or("", |_| ", unless its Pods are newer")
        }
    }
}

#[test]
fn only_a_real_change_of_a_key_that_counts_rolls() {
    let listed = |list: &str| json!({"secret.reloader.stakater.com/reload": list});
    let (auto, search) = (auto(), json!({"reloader.stakater.com/search": "true"}));
    let excluding = json!({"secret.reloader.stakater.com/auto": "1", "secrets.exclude.reloader.stakater.com/reload": "x, db"});
    let password = json!({"password": "2", "unused": "1"});
    for (annotations, name, data, wanted) in [
        (
            &auto,
            "db",
            password.clone(),
            "key password of Secret db has changed",
        ),
        (
            &auto,
            "db",
            json!({"password": "1", "unused": "2", "@": {"a": "b"}}),
            "",
        ),
        (
            &auto,
            "db",
            json!({"unused": "1"}),
            "held: Secret db lacks the key password",
        ),
        (
            &auto,
            "db",
            json!({"password": "2", "@": {"reloader.stakater.com/ignore": "true"}}),
            "",
        ),
        (
            &auto,
            "env",
            json!({"B": "1"}),
            "key A of Secret env was removed, key B of Secret env was added",
        ),
        (&auto, "env", Value::Null, "held: Secret env does not exist"),
        (
            &auto,
            "extra",
            json!({"C": "1"}),
            "key C of Secret extra was added",
        ),
        (&auto, "app-1", json!({"a": "2"}), ""),
        (
            &json!({"reloader.stakater.com/auto": "false"}),
            "db",
            password.clone(),
            "",
        ),
        (
            &json!({"configmap.reloader.stakater.com/auto": "true"}),
            "db",
            password.clone(),
            "",
        ),
        (&excluding, "db", password.clone(), ""),
        (&search, "db", password.clone(), ""),
        (
            &listed("x, db"),
            "db",
            password.clone(),
            "key password of Secret db has changed",
        ),
        (&listed("db"), "env", json!({"A": "2"}), ""),
        (
            &listed(r"x,app-\d+"),
            "app-1",
            json!({"a": "2"}),
            "key a of Secret app-1 has changed",
        ),
        (&listed("pp.*"), "app-1", json!({"a": "2"}), ""),
        (&listed("app.*"), "app-2", json!({"a": "2"}), ""),
        (&listed("app-1"), "app-1", Value::Null, ""),
    ] {
        let (mut object, mut secrets) = (deployment(annotations), usual());
        assert_eq!(
            advance(&mut object, &secrets, b"key"),
            "",
            "the first sight only records"
        );
        secrets[name] = data;
        assert_eq!(
            advance(&mut object, &secrets, b"key"),
            wanted,
            "{annotations} {secrets}"
        );
    }
    let said = advance(&mut deployment(&listed("*")), &usual(), b"key");
    assert!(said.contains("no small regular expression"), "{said}");
}

#[test]
fn a_lost_key_or_a_copy_only_records_and_an_edit_leaves_it_to_the_pods() {
    let (mut first, mut changed) = (deployment(&auto()), usual());
    advance(&mut first, &usual(), b"key");
    changed["db"]["password"] = "2".into();
    assert_eq!(advance(&mut first.clone(), &changed, b"another"), "");

    let mut copy = first.clone();
    copy["metadata"]["uid"] = "2".into();
    assert_eq!(advance(&mut copy.clone(), &changed, b"key"), "");
    advance(&mut copy, &usual(), b"key");
    let digests = |it: &Value| {
        serde_json::from_str::<Record>(it["metadata"]["annotations"][RECORD].as_str().unwrap())
            .unwrap()
            .objects
    };
    assert_ne!(digests(&copy)["Secret db"], digests(&first)["Secret db"]);

    first["spec"]["template"]["spec"]["containers"][0]["env"][0]["name"] = "B".into();
    assert_eq!(advance(&mut first.clone(), &usual(), b"key"), "");
    assert!(advance(&mut first, &changed, b"key").ends_with("unless its Pods are newer"));
}

#[test]
fn an_undo_stands_until_the_next_change() {
    let (mut object, mut secrets) = (deployment(&auto()), usual());
    advance(&mut object, &secrets, b"key");
    let old = object["metadata"].clone();
    secrets["db"]["password"] = "2".into();
    assert_ne!(advance(&mut object, &secrets, b"key"), "");
    object["metadata"] = old;
    assert_eq!(advance(&mut object, &secrets, b"key"), "");
    secrets["db"]["password"] = "3".into();
    assert_ne!(advance(&mut object, &secrets, b"key"), "");
}

#[test]
fn a_new_key_is_not_lost_beside_an_edit_nor_a_setting_on_the_template() {
    let (mut object, mut secrets) = (
        deployment(&json!({"configmap.reloader.stakater.com/reload": "a"})),
        usual(),
    );
    object["spec"]["template"]["metadata"] = json!({"annotations": auto()});
    advance(&mut object, &secrets, b"key");
    object["metadata"]["annotations"]["deployment.reloader.stakater.com/pause-period"] =
        "5s".into();
    secrets["env"]["B"] = "1".into();
    assert_eq!(
        advance(&mut object, &secrets, b"key"),
        "key B of Secret env was added, unless its Pods are newer"
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(64) })]

    /// Each event is a password or its absence, and whether we are running then.
    #[test]
    fn it_rolls_exactly_when_it_sees_another_value_than_the_pods_have(
        events in collection::vec((proptest::option::of(0..3_u8), any::<bool>()), 1..12),
    ) {
        let (mut object, mut secrets, mut held) = (deployment(&auto()), usual(), 1);
        advance(&mut object, &secrets, b"key");
        for (password, _) in events.into_iter().filter(|it| it.1) {
            secrets["db"]["password"] = json!(password.map(|it| it.to_string()));
            let rolls = advance(&mut object, &secrets, b"key").starts_with("key ");
            prop_assert_eq!(rolls, password.is_some_and(|it| it != held));
            held = password.unwrap_or(held);
        }
    }
}
