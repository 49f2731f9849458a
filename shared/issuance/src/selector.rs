//! Label selectors.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// An object's labels.
pub type Labels = BTreeMap<String, String>;

/// A label selector, as everywhere in Kubernetes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Selector {
    /// Labels that must all be present, with these values.
    pub match_labels: BTreeMap<String, String>,
    /// Requirements that must all hold.
    pub match_expressions: Vec<Expression>,
}

/// A requirement on one label.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Expression {
    /// The label's key.
    pub key: String,
    /// How the label is tested: against `values`, or for being present.
    pub operator: Operator,
    /// The values for `In` and `NotIn`. Leave it empty for `Exists` and `DoesNotExist`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<String>,
}

/// How an expression tests its label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[expect(missing_docs, reason = "the variants are Kubernetes' own")]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl Selector {
    /// Whether `labels` meet every requirement.
    pub fn matches(&self, labels: &Labels) -> bool {
        let mut wanted = self.match_labels.iter();
        wanted.all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(|it| it.matches(labels))
    }

    /// The whole selector as expressions that must all hold, with each label as an `In`.
    pub fn into_expressions(self) -> Vec<Expression> {
        let labels = self
            .match_labels
            .into_iter()
            .map(|(key, value)| Expression::new(key, Operator::In, [value]));
        labels.chain(self.match_expressions).collect()
    }
}

impl Expression {
    /// The requirement `key operator (values)`.
    pub fn new<V: Into<String>>(
        key: impl Into<String>,
        operator: Operator,
        values: impl IntoIterator<Item = V>,
    ) -> Self {
        Self {
            key: key.into(),
            operator,
            values: values.into_iter().map(Into::into).collect(),
        }
    }

    /// Whether `labels` meet it. As in Kubernetes, a missing label meets `NotIn`.
    pub fn matches(&self, labels: &Labels) -> bool {
        let value = labels.get(&self.key);
        let is_listed = value.is_some_and(|value| self.values.contains(value));
        match self.operator {
            Operator::In => is_listed,
            Operator::NotIn => !is_listed,
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Operator::*, *};

    #[test]
    fn expressions_mean_what_they_do_in_kubernetes() {
        let labels = [[("a", "1")], [("a", "2")], [("b", "1")]]
            .map(|it| it.map(|(k, v)| (k.into(), v.into())).into());
        for (operator, expected) in [
            (In, [true, false, false]),
            (NotIn, [false, true, true]),
            (Exists, [true, true, false]),
            (DoesNotExist, [false, false, true]),
        ] {
            let expression = Expression::new("a", operator, ["1"]);
            assert_eq!(
                labels.each_ref().map(|labels| expression.matches(labels)),
                expected,
                "{operator:?}"
            );
        }
    }
}
