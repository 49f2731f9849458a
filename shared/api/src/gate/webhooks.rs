//! Tells the gate's own selector expressions from those that others add to its webhooks.
//!
//! Platforms add some to keep webhooks out of their namespaces, and add them again after each write.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Expression, Selector};

/// The name of both webhook configurations.
pub const CONFIGURATION: &str = "keyrail-gate";
/// An annotation on each configuration, with a hash of each expression that the gate wrote. The
/// expressions themselves might not fit. Without it, the gate writes its webhooks anew.
pub const OWN_EXPRESSIONS: &str = "keyrail.dev/own-expressions";

/// What one webhook selects.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Selection {
    /// The webhook's name.
    pub webhook: String,
    /// Its `namespaceSelector`.
    pub namespaces: Vec<Expression>,
    /// Its `objectSelector`.
    pub objects: Vec<Expression>,
}

impl Selection {
    /// Reads an entry of a configuration's `webhooks`. A selector that cannot be read counts as
    /// empty.
    pub fn of(webhook: &Value) -> Self {
        let expressions = |field| {
            let selector = Selector::deserialize(&webhook[field]);
            selector.unwrap_or_default().into_expressions()
        };
        Self {
            webhook: webhook["name"].as_str().unwrap_or_default().to_owned(),
            namespaces: expressions("namespaceSelector"),
            objects: expressions("objectSelector"),
        }
    }

    /// Whether it has every expression of `other`.
    pub fn includes(&self, other: &Self) -> bool {
        let has_all =
            |ours: &[Expression], theirs: &[Expression]| theirs.iter().all(|it| ours.contains(it));
        has_all(&self.namespaces, &other.namespaces) && has_all(&self.objects, &other.objects)
    }

    /// Splits it into what the gate wrote and what others added, by the value of
    /// [`OWN_EXPRESSIONS`].
    pub fn split(&self, own_expressions: &str) -> (Self, Self) {
        let partition = |selector, expressions: &[Expression]| -> (Vec<_>, Vec<_>) {
            let is_own = |it: &Expression| own_expressions.contains(&self.hash(selector, it));
            expressions.iter().cloned().partition(is_own)
        };
        let with = |namespaces, objects| Self {
            webhook: self.webhook.clone(),
            namespaces,
            objects,
        };
        let (own_namespaces, added_namespaces) = partition("namespaces", &self.namespaces);
        let (own_objects, added_objects) = partition("objects", &self.objects);
        (
            with(own_namespaces, own_objects),
            with(added_namespaces, added_objects),
        )
    }

    fn hashes(&self) -> impl Iterator<Item = String> {
        let namespaces = self.namespaces.iter().map(|it| self.hash("namespaces", it));
        namespaces.chain(self.objects.iter().map(|it| self.hash("objects", it)))
    }

    /// FNV-1a, because every release must get the same value, which `DefaultHasher` does not promise.
    fn hash(&self, selector: &str, it: &Expression) -> String {
        let text = json!([self.webhook, selector, it.key, it.operator, it.values]).to_string();
        let hash = text.bytes().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
        });
        format!("{hash:016x}")
    }
}

/// The value of [`OWN_EXPRESSIONS`] for the webhooks that the gate writes.
pub fn own_expressions(webhooks: &[Value]) -> String {
    let selections: Vec<_> = webhooks.iter().map(Selection::of).collect();
    let hashes: Vec<_> = selections.iter().flat_map(Selection::hashes).collect();
    hashes.join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expression_is_the_gates_own_only_where_the_gate_wrote_it() {
        let selector = json!({"matchExpressions": [{"key": "a", "operator": "Exists"}]});
        let own = own_expressions(&[json!({"name": "pods", "namespaceSelector": selector})]);
        let other = json!({"matchLabels": {"a": "1"}});
        for (webhook, added) in [
            (json!({"name": "pods", "namespaceSelector": selector}), 0),
            (json!({"name": "pods", "namespaceSelector": other}), 1),
            (json!({"name": "pods", "objectSelector": selector}), 1),
            (json!({"name": "jobs", "namespaceSelector": selector}), 1),
        ] {
            let count = |it: Selection| it.namespaces.len() + it.objects.len();
            let (ours, theirs) = Selection::of(&webhook).split(&own);
            assert_eq!(
                (count(ours), count(theirs)),
                (1 - added, added),
                "{webhook}"
            );
        }
    }
}
