//! Which namespaces may use a class.

use keyrail_volume::ObjectName;

use super::{Addition, BadPolicy, fits};
use crate::selector::{Labels, Operator, Selector};

const FIELD: &str = "policy.namespaces";

/// The namespaces that may use a class. The default is all.
#[derive(Clone, Debug, Default)]
pub struct Namespaces {
    patterns: Option<Vec<String>>,
    selector: Option<Selector>,
    /// With neither of those, the only one that may.
    home: Option<ObjectName>,
}

impl Namespaces {
    pub(super) fn new(
        patterns: Option<Vec<String>>,
        selector: Option<Selector>,
    ) -> Result<Self, BadPolicy> {
        selector.as_ref().map(check).transpose()?;
        Ok(Self {
            patterns,
            selector,
            home: None,
        })
    }

    /// For a class that gives out what belongs to `home`: others may use it only if it says so.
    pub fn default_to(&mut self, home: ObjectName) {
        self.home = Some(home).filter(|_| !self.is_written());
    }

    /// Whether the policy says who may use the class.
    pub fn is_written(&self) -> bool {
        self.patterns.is_some() || self.selector.is_some()
    }

    /// Whether every namespace may.
    pub fn admits_all(&self) -> bool {
        self.lists("*") || !(self.is_written() || self.home.is_some())
    }

    /// The names and patterns that are admitted whatever their labels, or `None` if nothing is written.
    pub fn patterns(&self) -> Option<Vec<String>> {
        self.is_written()
            .then(|| self.patterns.clone().unwrap_or_default())
    }

    /// The policy's `namespaceSelector`.
    pub fn selector(&self) -> Option<&Selector> {
        self.selector.as_ref()
    }

    /// Whether `namespace` may use the class. No selector matches while its labels are not known.
    pub fn admits(&self, namespace: &ObjectName, labels: Option<&Labels>) -> bool {
        if !self.is_written() {
            return self.home.as_ref().is_none_or(|home| home == namespace);
        }
        let mut patterns = self.patterns.iter().flatten();
        patterns.any(|pattern| fits(pattern, namespace.as_str()))
            || (self.selector.as_ref().zip(labels)).is_some_and(|(it, labels)| it.matches(labels))
    }

    /// What would list each of `namespaces` by name, or `None` if they all are.
    pub fn to_list(&self, namespaces: &[&ObjectName]) -> Option<Addition> {
        let missing = namespaces.iter().filter(|it| !self.lists(it.as_str()));
        let missing: Vec<_> = missing.collect();
        let unset_means = match (&self.selector, &self.home) {
            (Some(_), _) => None,
            (None, Some(home)) => Some(home.as_str()),
            (None, None) => Some("*"),
        };
        let list = self.patterns.as_deref();
        (!missing.is_empty()).then(|| Addition::to(FIELD, list, missing, unset_means.as_slice()))
    }

    fn lists(&self, item: &str) -> bool {
        self.patterns.iter().flatten().any(|it| it == item)
    }
}

/// Refuses what would match every namespace by mistake. The API server drops a misspelt
/// `matchLabels`, which leaves an empty selector.
fn check(selector: &Selector) -> Result<(), BadPolicy> {
    let bad = |value: &str, fix: &str| {
        Err(BadPolicy {
            field: "policy.namespaceSelector",
            value: value.to_owned(),
            fix: fix.to_owned(),
        })
    };
    if *selector == Selector::default() {
        let fix = "give it matchLabels or matchExpressions. For all, write `namespaces: [\"*\"]`";
        return bad("{}", fix);
    }
    let mut expressions = selector.match_expressions.iter();
    match expressions
        .find(|it| matches!(it.operator, Operator::In | Operator::NotIn) == it.values.is_empty())
    {
        Some(odd) => bad(
            &odd.key,
            "give values with In and NotIn, and only with those",
        ),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::policy::{ClassPatch, Policy};

    fn parse(policy: &Value, home: Option<&str>) -> Result<Namespaces, BadPolicy> {
        let mut namespaces = Policy::parse(from_value(policy.clone()).unwrap())?.namespaces;
        home.inspect(|home| namespaces.default_to(home.parse().unwrap()));
        Ok(namespaces)
    }

    #[test]
    fn a_namespace_is_admitted_by_name_by_label_or_by_default() {
        let teams = json!({"matchLabels": {"team": "b"}});
        let unlabelled = json!({"matchExpressions": [{"key": "team", "operator": "DoesNotExist"}]});
        // The labels of `c` are not known yet.
        let labels = [
            Some([].into()),
            Some([("team".into(), "b".into())].into()),
            None,
        ];
        for (policy, home, admitted) in [
            (json!({}), None, "abc"),
            (json!({}), Some("a"), "a"),
            (json!({"scopes": ["pod"]}), Some("a"), "a"),
            (json!({"namespaces": ["*"]}), Some("a"), "abc"),
            (json!({"namespaces": ["b"]}), Some("a"), "b"),
            (json!({"namespaces": []}), None, ""),
            (json!({"namespaceSelector": teams}), Some("a"), "b"),
            (
                json!({"namespaceSelector": teams, "namespaces": ["c"]}),
                None,
                "bc",
            ),
            (json!({"namespaceSelector": unlabelled}), None, "a"),
        ] {
            let namespaces = parse(&policy, home).unwrap();
            let found: String = (["a", "b", "c"].into_iter().zip(&labels))
                .filter(|(it, labels)| namespaces.admits(&it.parse().unwrap(), labels.as_ref()))
                .map(|(name, _)| name)
                .collect();
            assert_eq!(found, admitted, "{policy}");
            assert_eq!(namespaces.admits_all(), admitted == "abc", "{policy}");
        }
    }

    #[test]
    fn listing_a_namespace_shuts_out_no_other() {
        let selector = json!({"namespaceSelector": {"matchLabels": {"team": "b"}}});
        for (policy, home, list) in [
            (json!({}), None, json!(["b", "*"])),
            (json!({}), Some("a"), json!(["b", "a"])),
            (selector, Some("a"), json!(["b"])),
        ] {
            let addition = parse(&policy, home)
                .unwrap()
                .to_list(&[&"b".parse().unwrap()]);
            let patch = json!({"spec": {"policy": {"namespaces": list}}});
            assert_eq!(addition.unwrap().patch(), ClassPatch::Merge(patch));
        }
    }

    #[test]
    fn a_selector_that_would_match_all_by_mistake_is_refused() {
        for selector in [
            json!({}),
            json!({"team": "b"}),
            json!({"matchExpressions": [{"key": "team", "operator": "NotIn"}]}),
            json!({"matchExpressions": [{"key": "team", "operator": "Exists", "values": ["b"]}]}),
        ] {
            let fault = parse(&json!({"namespaceSelector": selector}), None).unwrap_err();
            assert_eq!(fault.field, "policy.namespaceSelector");
        }
    }
}
