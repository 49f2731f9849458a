//! Compares the webhooks that were read back with those that the gate wants.

use keyrail_api::gate::webhooks::Selection;
use serde_json::Value;

/// Whether `found` is `wanted`, apart from additions to the selectors. Undoing those would start a
/// fight with AKS, which adds its own again after each write.
pub fn is_intact(wanted: &[Value], found: &[Value]) -> bool {
    let is_same = |(wanted, found)| {
        other_fields(wanted).eq(other_fields(found))
            && Selection::of(found).includes(&Selection::of(wanted))
    };
    wanted.len() == found.len() && wanted.iter().zip(found).all(is_same)
}

/// All but the selectors, in the order of their names.
fn other_fields(webhook: &Value) -> impl Iterator<Item = (&String, &Value)> {
    let mut fields: Vec<_> = webhook.as_object().into_iter().flatten().collect();
    fields.retain(|(name, _)| !["namespaceSelector", "objectSelector"].contains(&name.as_str()));
    fields.sort_by_key(|(name, _)| *name);
    fields.into_iter()
}

/// Whether there are webhooks that call the gate, and all of them have this `caBundle`.
pub fn trusts(found: &[Value], bundle: &str) -> bool {
    let configs = found.iter().map(|webhook| &webhook["clientConfig"]);
    let mut ours = configs
        .filter(|config| config["service"]["name"] == crate::NAME)
        .peekable();
    ours.peek().is_some() && ours.all(|config| config["caBundle"] == bundle)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn webhook() -> Value {
        json!({
            "name": "pods",
            "clientConfig": {"service": {"name": crate::NAME}, "caBundle": "ca"},
            "namespaceSelector": {"matchExpressions": [{"key": "ours", "operator": "Exists"}]},
            "objectSelector": {},
            "failurePolicy": "Ignore",
        })
    }

    #[test]
    fn only_additions_to_selectors_are_left_alone() {
        let all = |keys: &[&str]| {
            let exists = |key| json!({"key": key, "operator": "Exists"});
            json!({"matchExpressions": Vec::from_iter(keys.iter().map(exists))})
        };
        let negated = json!({"matchExpressions": [{"key": "ours", "operator": "DoesNotExist"}]});
        let other_ca = json!({"service": {"name": crate::NAME}, "caBundle": "other"});
        for (field, value, is_left_alone, is_trusted) in [
            ("namespaceSelector", all(&["ours"]), true, true),
            ("namespaceSelector", all(&["ours", "aks"]), true, true),
            ("namespaceSelector", all(&["aks", "ours"]), true, true),
            ("objectSelector", all(&["aks"]), true, true),
            ("namespaceSelector", all(&["aks"]), false, true),
            ("namespaceSelector", negated, false, true),
            ("failurePolicy", json!("Fail"), false, true),
            ("matchConditions", json!([{"name": "never"}]), false, true),
            ("clientConfig", other_ca, false, false),
        ] {
            let mut found = [webhook()];
            found[0][field] = value;
            assert_eq!(is_intact(&[webhook()], &found), is_left_alone, "{found:?}");
            assert_eq!(trusts(&found, "ca"), is_trusted, "{found:?}");
        }
    }

    #[test]
    fn a_webhook_too_few_or_too_many_is_undone() {
        let one_more = [webhook(), json!({"name": "theirs"})];
        assert!(!is_intact(&[webhook()], &[]) && !trusts(&[], "ca"));
        assert!(!is_intact(&[webhook()], &one_more) && trusts(&one_more, "ca"));
    }
}
