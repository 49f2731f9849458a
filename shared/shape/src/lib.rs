//! Makes further files from those of an outside store: one for each field of a JSON value, and one for
//! each template.
//!
//! Tenants write these, so every size is bounded. No error has any part of a value.

#![warn(missing_docs)]

mod extract;
mod template;

use std::collections::{BTreeMap, BTreeSet};

use keyrail_volume::file_name::FileName;
use zeroize::Zeroizing;

pub use self::{extract::Extract, template::Template};
use self::{extract::Extraction, template::Allowance};

/// What a Secret can hold.
const LARGEST_VALUE: usize = 1 << 20;
const MOST_EXTRACTS: usize = 32;
const MOST_TEMPLATES: usize = 256;
const MOST_TEMPLATE_BYTES: usize = 256 << 10;
/// Of the JSON that one class splits.
const MOST_JSON_BYTES: usize = 2 << 20;
const MOST_FIELDS: usize = 2000;

/// What is wrong, and the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Fault(String);

/// Files by name.
pub type Inputs<'a> = BTreeMap<&'a FileName, &'a [u8]>;
/// The files that were made.
pub type Made = BTreeMap<FileName, Zeroizing<Vec<u8>>>;

/// A class's `extract` and `templates`, parsed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Shape {
    extractions: Vec<Extraction>,
    templates: BTreeMap<FileName, Template>,
    length: usize,
}

impl Shape {
    /// Checks all that can be checked without the values.
    pub fn parse(extract: &[Extract], templates: &BTreeMap<String, String>) -> Result<Self, Fault> {
        let length = templates
            .iter()
            .map(|(name, text)| name.len() + text.len())
            .sum();
        if extract.len() > MOST_EXTRACTS
            || templates.len() > MOST_TEMPLATES
            || length > MOST_TEMPLATE_BYTES
        {
            return Err(Fault(format!(
                "it may have {MOST_EXTRACTS} entries in extract, and {MOST_TEMPLATES} templates of {} KiB in all: spread them over several classes",
                MOST_TEMPLATE_BYTES >> 10
            )));
        }
        let extraction = |(position, it)| {
            Extraction::parse(it).map_err(|fault| Fault(format!("extract[{position}]: {fault}")))
        };
        let extractions: Vec<_> = extract
            .iter()
            .enumerate()
            .map(extraction)
            .collect::<Result<_, _>>()?;
        let template = |(name, text): (&String, &String)| {
            let fault =
                |fault: &dyn std::fmt::Display| Fault(format!("template {name:.64}: {fault}"));
            let name: FileName = name.trim().parse().map_err(|it| fault(&it))?;
            if extractions.iter().any(|it| it.source == name) {
                return Err(fault(
                    &"extract reads that file: give the template another name",
                ));
            }
            Ok((name, Template::parse(text).map_err(|it| fault(&it))?))
        };
        Ok(Self {
            templates: templates.iter().map(template).collect::<Result<_, _>>()?,
            extractions,
            length,
        })
    }

    /// Whether it makes nothing.
    pub fn is_empty(&self) -> bool {
        self.extractions.is_empty() && self.templates.is_empty()
    }

    /// About how many bytes it takes, at worst.
    pub fn weight(&self) -> usize {
        self.length * 32 + self.extractions.len() * 2048
    }

    /// The files that are split into fields.
    pub fn sources(&self) -> impl Iterator<Item = &FileName> {
        self.extractions.iter().map(|it| &it.source)
    }

    /// The files to add to a provider's. A template reads those and the fields, and may replace one.
    pub fn apply(&self, files: &Inputs<'_>) -> Result<Made, Fault> {
        let mut made = self.fields(files)?;
        if let Some(name) = made.keys().find(|it| files.contains_key(it)) {
            return Err(Fault(format!(
                "a field and a file are both called {name}: give extract a prefix"
            )));
        }
        let fields = made.iter().map(|(name, value)| (name, value.as_slice()));
        let inputs: Inputs<'_> = files.clone().into_iter().chain(fields).collect();
        let mut allowance = Allowance::default();
        let render = |(name, template): (&FileName, &Template)| {
            let text = template.render_within(&inputs, &mut allowance);
            Ok((
                name.clone(),
                text.map_err(|fault| Fault(format!("template {name}: {fault}")))?,
            ))
        };
        let rendered: Made = self
            .templates
            .iter()
            .map(render)
            .collect::<Result<_, Fault>>()?;
        made.extend(rendered);
        Ok(made)
    }

    /// The names of what [`Self::apply`] makes. `files` need only have the [sources](Self::sources).
    pub fn names(&self, files: &Inputs<'_>) -> Result<BTreeSet<FileName>, Fault> {
        let fields = self.fields(files)?.into_keys();
        Ok(fields.chain(self.templates.keys().cloned()).collect())
    }

    fn fields(&self, files: &Inputs<'_>) -> Result<Made, Fault> {
        let (mut made, mut read) = (Made::new(), 0);
        for extraction in &self.extractions {
            let source = &extraction.source;
            let fault =
                |what: &dyn std::fmt::Display| Fault(format!("extract of {source}: {what}"));
            let json = files
                .get(source)
                .ok_or_else(|| fault(&missing(source, files)))?;
            read += json.len();
            if read > MOST_JSON_BYTES {
                return Err(fault(&format_args!(
                    "with it there is over {} MiB of JSON",
                    MOST_JSON_BYTES >> 20
                )));
            }
            for (name, value) in extraction.fields(json).map_err(|it| fault(&it))? {
                if made.insert(name.clone(), value).is_some() {
                    return Err(fault(&format_args!(
                        "two fields are called {name}: rename one, or give each extract a prefix"
                    )));
                }
                if made.len() > MOST_FIELDS {
                    return Err(fault(&format_args!(
                        "with it there are over {MOST_FIELDS} fields"
                    )));
                }
            }
        }
        Ok(made)
    }
}

fn missing(key: &FileName, files: &Inputs<'_>) -> Fault {
    const SHOWN: usize = 10;
    let mut there = Vec::from_iter(
        files
            .keys()
            .take(SHOWN)
            .map(|it| format!("{:.64}", it.to_string())),
    );
    there.extend((files.len() > SHOWN).then(|| format!("and {} more", files.len() - SHOWN)));
    Fault(format!(
        "there is no key {key}. There are: {}",
        there.join(", ")
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn apply(extract: Value, templates: Value, files: &[(&str, &str)]) -> Result<Value, String> {
        let extract: Vec<_> = serde_json::from_value(extract).unwrap();
        let shape = Shape::parse(&extract, &serde_json::from_value(templates).unwrap())
            .map_err(|it| it.0)?;
        let files = Vec::from_iter(
            files
                .iter()
                .map(|(name, text)| (name.parse().unwrap(), text.as_bytes())),
        );
        let inputs = files.iter().map(|(name, bytes)| (name, *bytes)).collect();
        let made = shape.apply(&inputs).map_err(|it| it.0)?;
        assert!(made.keys().eq(&shape.names(&inputs).unwrap()));
        let text = |(name, bytes): (&FileName, &Zeroizing<Vec<u8>>)| {
            (name.to_string(), String::from_utf8(bytes.to_vec()).unwrap())
        };
        Ok(made.iter().map(text).collect())
    }

    #[test]
    fn each_field_is_a_file_with_its_value_as_it_was_written() {
        let json = "\u{feff} {\"user\": \"a\\nb\", \"id\": 12345678901234567890123, \"v\": 1.10, \"on\": true, \"none\": null, \"API key/1\": [1, {\"a\": 2}]}\r\n";
        let wanted = json!({"user": "a\nb", "id": "12345678901234567890123", "v": "1.10", "on": "true", "none": "", "API_key_1": "[1, {\"a\": 2}]"});
        assert_eq!(
            apply(json!([{"objectName": "db"}]), json!({}), &[("db", json)]),
            Ok(wanted)
        );
    }

    #[test]
    fn a_template_reads_fields_and_files_and_no_value_is_a_template() {
        let extract = json!([{"objectName": " db ", "property": "data.data", "prefix": "DB_"}]);
        let files = [
            ("db", r#"{"data": {"data": {"user": "{{ .host }}"}}}"#),
            ("host", "aG9zdA=="),
        ];
        let templates =
            json!({"url": "{{ .DB_user }}@{{ .host }}", "host": "{{ .host | b64dec }}"});
        let wanted =
            json!({"DB_user": "{{ .host }}", "url": "{{ .host }}@aG9zdA==", "host": "host"});
        assert_eq!(apply(extract, templates, &files), Ok(wanted));
    }

    #[test]
    fn a_fault_names_its_place_and_no_value() {
        let (db, none) = (json!([{"objectName": "db"}]), json!({}));
        let many =
            Value::from_iter((0..=MOST_FIELDS).map(|it| (format!("k{it}"), "hunter2"))).to_string();
        let large = Value::from_iter((0..9).map(|it| (format!("t{it}"), "{{ .db }}")));
        let megabyte = "x".repeat(LARGEST_VALUE);
        for (extract, templates, value, words) in [
            (&db, &none, "hunter2", "extract of db: it is no JSON object"),
            (&db, &none, "\"hunter2\"", "no JSON object"),
            (&db, &none, "{\"a\": \"hunter2\",\n}", "line 2"),
            (&db, &none, r#"{"db": "hunter2"}"#, "both called db"),
            (
                &db,
                &none,
                r#"{"a b": 1, "a/b": "hunter2"}"#,
                "two fields are called a_b",
            ),
            (&db, &none, r#"{"..data": "hunter2"}"#, "cannot be a key"),
            (&db, &none, &many, "over 2000 fields"),
            (
                &json!([{"objectName": "bd"}]),
                &none,
                "{}",
                "there is no key bd. There are: db",
            ),
            (
                &json!([{"objectName": "db", "property": "a.b"}]),
                &none,
                r#"{"a": {"c": "hunter2"}}"#,
                "no field b",
            ),
            (
                &json!([{"objectName": "db", "prefix": "a/"}]),
                &none,
                "{}",
                "extract[0]: its prefix",
            ),
            (&db, &json!({"db": ""}), "{}", "extract reads that file"),
            (&db, &json!({"../x": ""}), "{}", "starts with `..`"),
            (
                &db,
                &json!({"url": "\n{{ .usr }}"}),
                r#"{"user": "hunter2"}"#,
                "template url: line 2: there is no key usr. There are: db, user",
            ),
            (&json!([]), &large, &megabyte, "MiB of values in all"),
        ] {
            let said = apply(extract.clone(), templates.clone(), &[("db", value)]).unwrap_err();
            assert!(said.contains(words) && !said.contains("hunter2"), "{said}");
        }
    }
}
