//! The change to a class that allows something which it does not allow now.

use std::fmt;

use keyrail_volume::{Notice, ObjectName, Reason};
use serde_json::{Value, json};

/// Items to add to one of the lists in a class's spec.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Addition {
    /// The list's path in the spec, with dots.
    field: &'static str,
    items: Vec<String>,
    is_field_set: bool,
}

/// A patch of a SecretClass.
#[derive(Clone, Debug, PartialEq)]
pub enum ClassPatch {
    /// A JSON merge patch, which sets a list.
    Merge(Value),
    /// A JSON patch, which appends. It does not repeat the list, which may name other tenants.
    Json(Value),
}

impl Addition {
    /// Adds `items` to `list`, which is at `field`.
    ///
    /// A list that is unset allows something too. `unset_means` spells that out, so that setting
    /// the list takes nothing away from anyone.
    pub(crate) fn to<T>(
        field: &'static str,
        list: Option<&[T]>,
        items: impl IntoIterator<Item: ToString>,
        unset_means: &[&str],
    ) -> Self {
        let kept = unset_means.iter().filter(|_| list.is_none());
        let items = items.into_iter().map(|item| item.to_string());
        Self {
            field,
            items: items.chain(kept.map(ToString::to_string)).collect(),
            is_field_set: list.is_some(),
        }
    }

    /// The list's path in the spec, such as `policy.namespaces`.
    pub fn field(&self) -> &'static str {
        self.field
    }

    /// Takes in the items of another addition to the same list.
    pub fn absorb(&mut self, other: Self) {
        self.items.extend(other.items);
        self.items.sort();
        self.items.dedup();
    }

    /// The patch that makes the change.
    pub fn patch(&self) -> ClassPatch {
        if self.is_field_set {
            let path = format!("/spec/{}/-", self.field.replace('.', "/"));
            let append = |item| json!({"op": "add", "path": path, "value": item});
            return ClassPatch::Json(self.items.iter().map(append).collect());
        }
        let nest = |inner: Value, key: &str| json!({key: inner});
        ClassPatch::Merge(json!({"spec": self.field.rsplit('.').fold(json!(self.items), nest)}))
    }

    /// The same patch, as a command to paste.
    pub fn command(&self, class: &ObjectName) -> String {
        let (kind, patch) = match self.patch() {
            ClassPatch::Merge(patch) => ("merge", patch.to_string()),
            ClassPatch::Json(patch) => ("json", patch.to_string()),
        };
        // Quoting fails only for a NUL, which JSON escapes.
        let patch = shlex::try_quote(&patch).unwrap_or_default();
        format!("kubectl patch secretclass {class} --type={kind} -p {patch}")
    }
}

/// Something that a workload may have only if its class lists it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unlisted {
    /// What the workload asks for, and why that is not allowed.
    pub cause: String,
    /// What would allow it.
    pub addition: Addition,
}

impl Unlisted {
    pub(crate) fn new(cause: impl fmt::Display, addition: Addition) -> Self {
        let cause = cause.to_string();
        Self { cause, addition }
    }

    /// The Event. The command comes last, so that it can be copied.
    pub fn notice(&self, class: &ObjectName) -> Notice {
        let Self { cause, addition } = self;
        let (field, command) = (addition.field, addition.command(class));
        Notice::new(
            Reason::NotAllowed,
            format_args!("{cause}. To allow it in {field}, an administrator can run: {command}"),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn command(list: Option<&[()]>, item: &str) -> String {
        Addition::to("policy.namespaces", list, [item], &["*"]).command(&"c".parse().unwrap())
    }

    #[test]
    fn a_list_is_appended_to_or_set_with_what_it_meant_before() {
        assert_eq!(
            command(None, "b"),
            r#"kubectl patch secretclass c --type=merge -p '{"spec":{"policy":{"namespaces":["b","*"]}}}'"#
        );
        assert_eq!(
            command(Some(&[]), "b"),
            r#"kubectl patch secretclass c --type=json -p '[{"op":"add","path":"/spec/policy/namespaces/-","value":"b"}]'"#
        );
    }

    #[test]
    fn an_item_stays_text_in_the_command() {
        let item = r#"a'; $(reboot) `id` "\"#;
        let words = shlex::split(&command(Some(&[]), item)).unwrap();
        let patch: Value = serde_json::from_str(&words[6]).unwrap();
        assert_eq!((words.len(), &patch[0]["value"]), (7, &json!(item)));
    }
}
