//! The path of a field that holds a name: `spec.users[*].secret`, `metadata.annotations['a.b/c']`.

use std::{fmt, str::FromStr};

use serde_json::Value;

/// The name given for a field that is not a string. It is invalid, so it gets reported.
const NOT_TEXT: &str = "<a field that is not text>";

#[derive(Debug)]
pub struct Field {
    text: String,
    segments: Vec<Segment>,
}

#[derive(Debug)]
enum Segment {
    Key(String),
    Index(usize),
    Each,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "write a path such as `spec.tls.secretName`, `spec.users[*].secret` or `metadata.labels['a.b/c']`"
)]
pub struct BadField;

impl FromStr for Field {
    type Err = BadField;

    fn from_str(typed: &str) -> Result<Self, BadField> {
        // People know paths from kubectl, as `{.spec.a}`, and from JSONPath, as `$.spec.a`.
        let text = super::trim(typed);
        let text = text
            .strip_prefix('{')
            .and_then(|inner| inner.strip_suffix('}'))
            .unwrap_or(text)
            .trim();
        let text = text
            .strip_prefix("$.")
            .or(text.strip_prefix('.'))
            .unwrap_or(text);
        let dotted = format!(".{text}");
        let mut segments = Vec::new();
        let mut rest = dotted.as_str();
        while !rest.is_empty() {
            let segment;
            (segment, rest) = Segment::first(rest).ok_or(BadField)?;
            segments.push(segment);
        }
        Ok(Self {
            text: text.to_owned(),
            segments,
        })
    }
}

impl Segment {
    fn first(path: &str) -> Option<(Self, &str)> {
        if let Some(path) = path.strip_prefix('.') {
            let end = path
                .find(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c))
                .unwrap_or(path.len());
            let (key, rest) = path.split_at(end);
            return (!key.is_empty()).then(|| (Self::Key(key.to_owned()), rest));
        }
        let (inside, rest) = path.strip_prefix('[')?.split_once(']')?;
        let quoted = |quote: char| inside.strip_prefix(quote)?.strip_suffix(quote);
        let segment = match (inside, quoted('\'').or(quoted('"'))) {
            ("" | "*", _) => Self::Each,
            (_, Some(key)) => Self::Key(key.to_owned()),
            _ => Self::Index(inside.parse().ok()?),
        };
        Some((segment, rest))
    }
}

impl Field {
    /// The names that `object` has there. A field that is absent or empty names nothing.
    pub fn names(&self, object: &Value) -> Vec<String> {
        let mut names = Vec::new();
        collect(object, &self.segments, &mut names);
        names
    }
}

fn collect(value: &Value, path: &[Segment], names: &mut Vec<String>) {
    match (value, path) {
        (Value::Null, _) => {}
        (Value::String(name), []) => names.extend((!name.is_empty()).then(|| name.clone())),
        (Value::Array(items), [Segment::Index(at), rest @ ..]) => {
            items
                .get(*at)
                .into_iter()
                .for_each(|item| collect(item, rest, names));
        }
        // A forgotten `[*]` must not turn the rule off.
        (Value::Array(items), [Segment::Each, rest @ ..] | rest) => {
            items.iter().for_each(|item| collect(item, rest, names))
        }
        (Value::Object(fields), [Segment::Each, rest @ ..]) => {
            fields.values().for_each(|item| collect(item, rest, names))
        }
        (Value::Object(_), [Segment::Key(key), rest @ ..]) => collect(&value[key], rest, names),
        (_, []) => names.push(NOT_TEXT.to_owned()),
        _ => {}
    }
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn object() -> Value {
        json!({"spec": {"a": "x", "none": "", "list": [{"s": "y"}, {}, {"s": "z"}], "map": {"a.b/c": "w"}, "n": 7}})
    }

    #[test]
    fn a_path_finds_the_names() {
        for (path, names) in [
            ("spec.a", &["x"][..]),
            (" {.spec.a}\r\n", &["x"]),
            ("$.spec.a", &["x"]),
            ("spec.list[*].s", &["y", "z"]),
            ("spec.list[].s", &["y", "z"]),
            ("spec.list.s", &["y", "z"]),
            ("spec.list[2].s", &["z"]),
            ("spec.list[9].s", &[]),
            ("spec.map['a.b/c']", &["w"]),
            ("spec.map[*]", &["w"]),
            ("spec.none", &[]),
            ("spec.absent.deeper", &[]),
            ("spec.n", &[NOT_TEXT]),
            ("spec.map", &[NOT_TEXT]),
        ] {
            assert_eq!(
                path.parse::<Field>().unwrap().names(&object()),
                names,
                "{path}"
            );
        }
    }

    #[test]
    fn other_syntax_is_refused() {
        for path in [
            "",
            ".",
            "spec.",
            "spec..a",
            "spec a",
            "spec[",
            "spec[a]",
            "spec[?(@.a)]",
            "spec/a",
            "spec[']",
        ] {
            assert!(path.parse::<Field>().is_err(), "{path}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_path_that_is_shown_reads_back_the_same(path in "(spec|list|s|é|[.\\[\\]*'{}$ 0]){0,8}") {
            if let Ok(field) = path.parse::<Field>() {
                prop_assert_eq!(field.to_string().parse::<Field>().unwrap().names(&object()), field.names(&object()));
            }
        }
    }
}
