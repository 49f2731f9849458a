//! The fields of a JSON object, each as a file.

use std::collections::BTreeMap;

use keyrail_volume::file_name::{FileName, is_key, is_key_character};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use zeroize::Zeroizing;

use crate::{Fault, MOST_FIELDS};

const LONGEST_PROPERTY: usize = 256;
/// Each step reads its object again.
const MOST_STEPS: usize = 8;

/// A file with a JSON object, whose fields each become a file.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Extract {
    /// The provider's file, by its path in the volume.
    pub object_name: String,
    /// The object within it whose fields are wanted, with dots, such as `data.data`.
    pub property: Option<String>,
    /// What each field's name is to begin with.
    pub prefix: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Extraction {
    pub source: FileName,
    path: Vec<String>,
    prefix: String,
}

type Field = (FileName, Zeroizing<Vec<u8>>);
/// Numbers stay as they were written, which a float would not do.
type Object<'a> = BTreeMap<String, &'a RawValue>;

impl Extraction {
    pub fn parse(spec: &Extract) -> Result<Self, Fault> {
        let source = spec.object_name.trim().parse();
        let source =
            source.map_err(|fault| Fault(format!("its objectName cannot be used: {fault}")))?;
        let [property, prefix] =
            [&spec.property, &spec.prefix].map(|it| it.as_deref().unwrap_or_default().trim());
        if !is_key(&format!("{prefix}a")) {
            return Err(Fault(
                "its prefix may have only letters, digits, `-`, `_` and `.`".to_owned(),
            ));
        }
        let steps = property.split('.').filter(|it| !it.is_empty());
        if property.len() > LONGEST_PROPERTY || steps.clone().count() > MOST_STEPS {
            return Err(Fault(format!(
                "its property may have {MOST_STEPS} parts and {LONGEST_PROPERTY} bytes"
            )));
        }
        Ok(Self {
            source,
            path: steps.map(str::to_owned).collect(),
            prefix: prefix.to_owned(),
        })
    }

    pub fn fields(&self, json: &[u8]) -> Result<Vec<Field>, Fault> {
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        // The parser's own words would quote the value.
        let mut object: Object<'_> = serde_json::from_slice(json).map_err(|it| {
            Fault(format!(
                "it is no JSON object, from line {} and column {}",
                it.line(),
                it.column()
            ))
        })?;
        for step in &self.path {
            let inner = object
                .get(step)
                .and_then(|it| serde_json::from_str(it.get()).ok());
            object = inner.ok_or_else(|| {
                Fault(format!(
                    "it has no field {step} that is an object: correct property"
                ))
            })?;
        }
        // One too many is enough for the refusal.
        object
            .iter()
            .take(MOST_FIELDS + 1)
            .map(|(name, value)| Ok((self.name(name)?, text(value))))
            .collect()
    }

    /// With `_` for each character that a Secret's key cannot have.
    fn name(&self, field: &str) -> Result<FileName, Fault> {
        let name = self.prefix.clone() + &field.replace(|it| !is_key_character(it), "_");
        let parsed = name.parse().ok().filter(|_| is_key(&name));
        parsed.ok_or_else(|| {
            Fault(format!(
                "its field `{name:.64}` cannot be a key: rename it, or add a prefix"
            ))
        })
    }
}

fn text(value: &RawValue) -> Zeroizing<Vec<u8>> {
    let text = serde_json::from_str::<Option<String>>(value.get());
    text.map_or_else(|_| value.get().to_owned(), Option::unwrap_or_default)
        .into_bytes()
        .into()
}
