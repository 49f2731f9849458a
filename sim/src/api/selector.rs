//! Field and label selectors, in the forms that Keyrail sends: `a=b`, `a!=b` and `a`.

use serde_json::Value;

/// The default selects everything.
#[derive(Default)]
pub struct Selector(Vec<Term>);

struct Term {
    pointer: String,
    /// `None` asks only that the label is there.
    value: Option<String>,
    is_negated: bool,
}

impl Selector {
    /// An empty `namespace` stands for all.
    pub fn parse(namespace: &str, fields: &str, labels: &str) -> Self {
        let field = |key: &str| format!("/{}", key.replace('.', "/"));
        let label = |key: &str| format!("/metadata/labels/{}", key.replace('/', "~1"));
        let within = (!namespace.is_empty()).then(|| format!("metadata.namespace={namespace}"));
        let fields = fields.split_terminator(',').chain(within.as_deref());
        let fields = fields.map(|term| Term::parse(term, field));
        let labels = labels.split_terminator(',');
        Self(
            fields
                .chain(labels.map(|term| Term::parse(term, label)))
                .collect(),
        )
    }

    /// Whether it asks for this name.
    pub fn names(&self, name: &str) -> bool {
        let is_name = |term: &&Term| term.pointer == "/metadata/name";
        let mut names = self.0.iter().filter(is_name);
        names.any(|term| term.value.as_deref() == Some(name))
    }

    pub fn matches(&self, object: &Value) -> bool {
        self.0.iter().all(|term| {
            let found = object.pointer(&term.pointer).and_then(Value::as_str);
            match &term.value {
                Some(value) => (found.unwrap_or_default() == value) != term.is_negated,
                None => found.is_some(),
            }
        })
    }
}

impl Term {
    fn parse(text: &str, pointer: impl Fn(&str) -> String) -> Self {
        let (key, value) = text
            .split_once('=')
            .map_or((text, None), |(key, value)| (key, Some(value)));
        Self {
            pointer: pointer(key.trim_end_matches('!')),
            value: value.map(str::to_owned),
            is_negated: key.ends_with('!'),
        }
    }
}
