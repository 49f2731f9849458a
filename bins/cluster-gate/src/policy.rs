//! Validates a CreationGate into a [`GatePolicy`]. All gates share one webhook configuration, which
//! a single bad selector would make invalid.

mod field;

use std::collections::BTreeMap;

use field::Field;
use keyrail_api::gate::{
    Action, CreationGate, Expression, GroupKind, Kind, Need, Operator, Requirement, Selector,
    WhenUnavailable,
};
use keyrail_volume::ObjectName;
use kube::ResourceExt;
use serde_json::Value;

use crate::subject::Subject;

pub const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";
/// Limited because the gate's name becomes part of a webhook's name.
const MAX_NAME_LEN: usize = 200;
const MAX_KINDS: usize = 32;

pub type Labels = BTreeMap<String, String>;

#[derive(Debug)]
pub struct GatePolicy {
    pub name: String,
    pub generation: i64,
    /// In lower case.
    pub kinds: Vec<GroupKind>,
    pub namespaces: Vec<Expression>,
    pub objects: Vec<Expression>,
    pub action: Action,
    pub when_unavailable: WhenUnavailable,
    rules: Vec<Rule>,
}

#[derive(Debug)]
struct Rule {
    kind: Kind,
    name: Name,
    keys: Vec<String>,
}

#[derive(Debug)]
enum Name {
    Fixed(ObjectName),
    From(Field),
}

/// Every fault, each with its fix.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.join("; "))]
pub struct BadPolicy(Vec<String>);

impl BadPolicy {
    pub fn unreadable() -> Self {
        Self(vec![
            "this release cannot read it: upgrade cluster-gate to match the CRD".to_owned(),
        ])
    }
}

impl GatePolicy {
    pub fn parse(gate: CreationGate) -> Result<Self, BadPolicy> {
        let name = gate.name_any();
        let spec = gate.spec;
        let mut faults = Faults::default();
        let kinds = faults.each("kinds", &spec.kinds, kind);
        let rules = faults.each("require", &spec.require, rule);
        let named = faults.each("namespaces", &spec.namespaces, |name| namespace(name));
        let mut namespaces = faults.selector("namespaceSelector", spec.namespace_selector);
        namespaces.extend(
            (!named.is_empty()).then(|| Expression::new(NAMESPACE_NAME, Operator::In, named)),
        );
        let objects = faults.selector("objectSelector", spec.object_selector);
        let only_pods = kinds
            .iter()
            .all(|it| it.group.is_empty() && it.kind == "pod");
        for (is_wrong, fault) in [
            (
                name.len() > MAX_NAME_LEN,
                format!("metadata.name: use at most {MAX_NAME_LEN} characters"),
            ),
            (
                !(1..=MAX_KINDS).contains(&spec.kinds.len()),
                format!("kinds: list 1 to {MAX_KINDS} kinds"),
            ),
            (
                spec.require.is_empty(),
                "require: list at least one thing".to_owned(),
            ),
            (
                spec.action == Action::Hold && !only_pods,
                "action: only Pods can be held, so use Deny or Warn".to_owned(),
            ),
            (
                spec.action == Action::Warn && spec.when_unavailable == WhenUnavailable::Deny,
                "whenUnavailable: a gate that only warns must Admit".to_owned(),
            ),
        ] {
            faults.0.extend(is_wrong.then_some(fault));
        }
        if !faults.0.is_empty() {
            return Err(BadPolicy(faults.0));
        }
        let generation = gate.metadata.generation.unwrap_or_default();
        let action = spec.action;
        Ok(Self {
            name,
            generation,
            kinds,
            namespaces,
            objects,
            action,
            when_unavailable: spec.when_unavailable,
            rules,
        })
    }

    pub fn covers_namespace(&self, labels: &Labels) -> bool {
        self.namespaces
            .iter()
            .all(|expression| expression.matches(labels))
    }

    pub fn covers_object(&self, Subject { id, labels, .. }: &Subject) -> bool {
        self.kinds
            .iter()
            .any(|it| it.group == id.group() && it.kind.eq_ignore_ascii_case(&id.kind))
            && self
                .objects
                .iter()
                .all(|expression| expression.matches(labels))
    }

    pub fn needs(&self, object: &Value) -> Vec<Need> {
        let of_rule = |rule: &Rule| {
            let (names, by) = match &rule.name {
                Name::Fixed(name) => (
                    vec![name.to_string()],
                    format!("CreationGate {}", self.name),
                ),
                Name::From(field) => (
                    field.names(object),
                    format!("{field} under CreationGate {}", self.name),
                ),
            };
            Vec::from_iter(
                names
                    .into_iter()
                    .flat_map(|name| Need::new(rule.kind, name, &by).with_keys(&rule.keys)),
            )
        };
        self.rules.iter().flat_map(of_rule).collect()
    }
}

#[derive(Default)]
struct Faults(Vec<String>);

impl Faults {
    fn each<T, U>(
        &mut self,
        field: &str,
        items: &[T],
        parse: impl Fn(&T) -> Result<U, String>,
    ) -> Vec<U> {
        let read = |(at, item)| {
            parse(item)
                .map_err(|fix| self.0.push(format!("{field}[{at}]: {fix}")))
                .ok()
        };
        items.iter().enumerate().filter_map(read).collect()
    }

    fn selector(&mut self, field: &str, selector: Option<Selector>) -> Vec<Expression> {
        let expressions = selector.unwrap_or_default().into_expressions();
        self.0.extend(
            expressions
                .iter()
                .filter_map(|it| Some(format!("{field}: {}", check_expression(it).err()?))),
        );
        expressions
    }
}

/// Strips what editors and YAML blocks leave around a value.
pub fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

fn kind(typed: &GroupKind) -> Result<GroupKind, String> {
    let group = trim(&typed.group).to_ascii_lowercase();
    let kind = trim(&typed.kind).to_ascii_lowercase();
    if !group.is_empty() && group.parse::<ObjectName>().is_err() {
        return Err(format!(
            "{:?} is no API group: write one such as `apps`, with no version",
            typed.group
        ));
    }
    if kind.contains('.') || kind.parse::<ObjectName>().is_err() {
        return Err(format!(
            "{:?} is no kind: write one such as `StatefulSet`, and its group under `group`",
            typed.kind
        ));
    }
    if group.is_empty() && kind == "secret" {
        return Err(
            "Secrets cannot be covered, because the gate must not be sent their values".to_owned(),
        );
    }
    Ok(GroupKind { group, kind })
}

fn namespace(typed: &str) -> Result<String, String> {
    let name = ObjectName::typed(typed)
        .ok()
        .map(|name| name.to_string())
        .filter(|name| is_label_word(name));
    name.ok_or_else(|| {
        format!("{typed:?} is no namespace: write its exact name, or use namespaceSelector")
    })
}

fn rule(typed: &Requirement) -> Result<Rule, String> {
    let name = match (&typed.name, &typed.name_from) {
        (Some(name), None) => Name::Fixed(
            ObjectName::typed(name)
                .map_err(|fix| format!("name is {name:?}: {fix}, and takes no namespace"))?,
        ),
        (None, Some(path)) => Name::From(
            path.parse()
                .map_err(|fix| format!("nameFrom is {path:?}: {fix}"))?,
        ),
        _ => return Err("give either name or nameFrom".to_owned()),
    };
    let keys: Vec<_> = typed.keys.iter().map(|key| trim(key).to_owned()).collect();
    if !keys.is_empty() && !matches!(typed.kind, Kind::Secret | Kind::ConfigMap) {
        return Err(format!("a {} has no keys: remove them", typed.kind));
    }
    match keys
        .iter()
        .find(|key| key.is_empty() || !key.chars().all(is_key_character))
    {
        Some(key) => Err(format!(
            "{key:?} is no key: list each by itself, in letters, digits, `-`, `_` and `.`"
        )),
        None => Ok(Rule {
            kind: typed.kind,
            name,
            keys,
        }),
    }
}

fn is_key_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_.".contains(c)
}

fn is_label_word(text: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(plain)
        && text.ends_with(plain)
        && text.chars().all(is_key_character)
}

pub fn is_label_key(key: &str) -> bool {
    let is_part = |part: &str| part.parse::<ObjectName>().is_ok();
    match key.split_once('/') {
        Some((prefix, name)) => {
            is_part(prefix) && prefix.split('.').all(is_part) && is_label_word(name)
        }
        None => is_label_word(key),
    }
}

fn check_expression(
    Expression {
        key,
        operator,
        values,
    }: &Expression,
) -> Result<(), String> {
    const FORM: &str = "use up to 63 letters, digits, `-`, `_` and `.`";
    if !is_label_key(key) {
        return Err(format!(
            "{key:?} is no label key: {FORM}, after an optional `domain/`"
        ));
    }
    if matches!(operator, Operator::In | Operator::NotIn) == values.is_empty() {
        return Err(format!(
            "{key}: In and NotIn need values, and Exists and DoesNotExist take none"
        ));
    }
    match values
        .iter()
        .find(|value| !value.is_empty() && !is_label_word(value))
    {
        Some(value) => Err(format!("{value:?} is no label value: {FORM}")),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::json;

    use super::*;

    fn parse(changes: Value) -> Result<GatePolicy, BadPolicy> {
        let mut spec = json!({"kinds": [{"kind": "Pod"}], "require": [{"kind": "Secret", "name": "s"}], "action": "Deny"});
        spec.as_object_mut()
            .unwrap()
            .extend(changes.as_object().unwrap().clone());
        GatePolicy::parse(CreationGate::new(
            "g",
            serde_json::from_value(spec).unwrap(),
        ))
    }

    #[test]
    fn each_mistake_is_named_with_its_fix() {
        let require = |requirement: Value| json!({"require": [requirement]});
        let expression = |it: Value| json!({"objectSelector": {"matchExpressions": [it]}});
        for (changes, words) in [
            (json!({"kinds": []}), "kinds: list 1 to 32"),
            (
                json!({"kinds": [{"group": "apps/v1", "kind": "StatefulSet"}]}),
                "with no version",
            ),
            (
                json!({"kinds": [{"kind": "*"}]}),
                "kinds[0]: \"*\" is no kind",
            ),
            (
                json!({"kinds": [{"kind": "StatefulSet.apps"}]}),
                "under `group`",
            ),
            (json!({"kinds": [{"kind": "Secret"}]}), "cannot be covered"),
            (
                json!({"kinds": [{"kind": "Service"}], "action": "Hold"}),
                "only Pods",
            ),
            (
                json!({"action": "Warn", "whenUnavailable": "Deny"}),
                "must Admit",
            ),
            (json!({"namespaces": ["team-*"]}), "use namespaceSelector"),
            (json!({"require": []}), "at least one"),
            (
                require(json!({"kind": "Secret"})),
                "either name or nameFrom",
            ),
            (
                require(json!({"kind": "Secret", "name": "other/s"})),
                "takes no namespace",
            ),
            (
                require(json!({"kind": "Secret", "nameFrom": "spec..a"})),
                "nameFrom is",
            ),
            (
                require(json!({"kind": "Secret", "name": "s", "keys": ["a, b"]})),
                "each by itself",
            ),
            (
                require(json!({"kind": "SecretClass", "name": "s", "keys": ["a"]})),
                "has no keys",
            ),
            (
                json!({"namespaceSelector": {"matchLabels": {"a..b/c": "d"}}}),
                "no label key",
            ),
            (
                json!({"namespaceSelector": {"matchLabels": {"a": "b "}}}),
                "no label value",
            ),
            (
                expression(json!({"key": "a", "operator": "In"})),
                "need values",
            ),
            (
                expression(json!({"key": "a", "operator": "Exists", "values": ["b"]})),
                "take none",
            ),
        ] {
            let said = parse(changes).unwrap_err().to_string();
            assert!(said.contains(words), "{said}");
        }
    }

    #[test]
    fn a_policy_is_read_as_people_type_it() {
        let policy = parse(json!({
            "kinds": [{"group": "Apps ", "kind": "\u{feff}statefulset"}],
            "namespaces": [" Team\r\n"],
            "objectSelector": {"matchLabels": {"tier": "db"}},
            "require": [{"kind": "Secret", "name": "Login\n", "keys": [" User "]}, {"kind": "ConfigMap", "nameFrom": "spec.c"}],
        }))
        .unwrap();
        let subject = |version, tier: &str| {
            Subject::new(
                version,
                "StatefulSet",
                "team",
                json!({"metadata": {"labels": {"tier": tier}}}),
            )
        };
        assert!(policy.covers_object(&subject("apps/v1", "db")));
        assert!(
            !policy.covers_object(&subject("apps/v1", "web"))
                && !policy.covers_object(&subject("other/v1", "db"))
        );
        let namespace = |name: &str| [(NAMESPACE_NAME.to_owned(), name.to_owned())].into();
        assert!(
            policy.covers_namespace(&namespace("team"))
                && !policy.covers_namespace(&namespace("other"))
        );
        let needs = policy.needs(&json!({"spec": {"c": "settings"}}));
        let needs: Vec<_> = needs
            .iter()
            .map(|need| (need.name.as_str(), need.key.as_deref()))
            .collect();
        assert_eq!(needs, [("login", Some("User")), ("settings", None)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::default() })]

        #[test]
        fn a_label_key_adds_nothing_to_a_selector(key in "[a./,=! é-]{0,5}") {
            prop_assert!(!is_label_key(&key) || (!key.contains([',', '=', '!', ' ']) && key.matches('/').count() <= 1));
        }
    }
}
