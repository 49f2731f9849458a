//! Durations in a class, and the rules by which the API server checks them.

use std::{borrow::Cow, fmt, time::Duration};

use keyrail_volume::duration::{self, BadDuration};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const SPACE: &str = r"[\s\x{feff}]*";
const NUMBER: &str = r"[0-9]+(\.[0-9]+)?";

/// A duration as it is written in a class, such as `15d`.
///
/// It is parsed only when it is used, so that one bad class cannot make the list of all classes
/// unreadable.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DurationText(pub String);

impl DurationText {
    /// The duration that it spells.
    pub fn parse(&self) -> Result<Duration, BadDuration> {
        duration::parse(&self.0)
    }

    /// A CEL rule for an object: the duration in `field` is at least `margin` longer than that in
    /// `other`, or than zero.
    pub(super) fn rule(field: &str, other: Option<&str>, margin: Duration, message: &str) -> Value {
        let seconds = |field: &str| {
            let units = [
                ("d", 86400.0),
                ("h", 3600.0),
                ("m([^s]|$)", 60.0),
                ("s", 1.0),
                ("ms", 0.001),
            ];
            let term = |(unit, seconds): (&str, f64)| {
                format!(
                    r"double('0' + self.{field}.find(r'(?i){NUMBER}\s*{unit}').find(r'{NUMBER}')) * {seconds:?}"
                )
            };
            units.map(term).join(" + ")
        };
        let is_wrong = |field| format!("!({}) || ", is_well_formed(&format!("self.{field}")));
        // A malformed duration has its own message.
        let unless: String = [field].into_iter().chain(other).map(is_wrong).collect();
        let least = other.map_or("0.0".to_owned(), seconds);
        let rule = format!(
            "{unless}{} >= {least} + {:?}",
            seconds(field),
            margin.as_secs_f64()
        );
        json!({"rule": rule, "message": message, "fieldPath": format!(".{}", other.unwrap_or(field))})
    }
}

/// CEL for what [`duration::parse`] reads. A leading `M` could mean months.
fn is_well_formed(text: &str) -> String {
    let groups = ["d", "h", "m", "s", "ms"]
        .map(|unit| format!(r"({NUMBER}\s*{unit}\s*)?"))
        .concat();
    format!(
        r"{text}.matches(r'(?i)^{SPACE}{groups}{SPACE}$') && !{text}.matches(r'^{SPACE}([0-9.]+\s*M([^sS]|$)|$)')"
    )
}

impl JsonSchema for DurationText {
    fn schema_name() -> Cow<'static, str> {
        "Duration".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let rule =
            json!({"rule": is_well_formed("self"), "message": BadDuration::Malformed.to_string()});
        json_schema!({"type": "string", "maxLength": 128, "x-kubernetes-validations": [rule]})
    }
}

impl From<&str> for DurationText {
    fn from(text: &str) -> Self {
        Self(text.to_owned())
    }
}

impl fmt::Display for DurationText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
