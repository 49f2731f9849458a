//! The functions of templates. Each is pure, and checks its result's size before it can be large.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{Expression, Text, Value, check_length};
use crate::Fault;

/// Each name, and how many arguments it takes. `printf` takes as many as its format has verbs.
const ALL: [(&str, Function, usize); 22] = [
    ("b64dec", Function::Base64Decode, 1),
    ("b64enc", Function::Base64Encode, 1),
    ("default", Function::Default, 2),
    ("eq", Function::Equal, 2),
    ("indent", Function::Indent, 2),
    ("lower", Function::Lower, 1),
    ("ne", Function::Unequal, 2),
    ("nindent", Function::NewlineIndent, 2),
    ("not", Function::Not, 1),
    ("printf", Function::Printf, 1),
    ("quote", Function::Quote, 1),
    ("replace", Function::Replace, 3),
    ("shellQuote", Function::ShellQuote, 1),
    ("toJson", Function::Quote, 1),
    ("toString", Function::ToString, 1),
    ("toYaml", Function::Quote, 1),
    ("trim", Function::Trim, 1),
    ("trimPrefix", Function::TrimPrefix, 2),
    ("trimSuffix", Function::TrimSuffix, 2),
    ("upper", Function::Upper, 1),
    ("urlEscape", Function::UrlEscape, 1),
    ("urlquery", Function::UrlQuery, 1),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Function {
    Base64Decode,
    Base64Encode,
    Default,
    Equal,
    Indent,
    Lower,
    NewlineIndent,
    Not,
    Printf,
    Quote,
    Replace,
    ShellQuote,
    ToString,
    Trim,
    TrimPrefix,
    TrimSuffix,
    Unequal,
    Upper,
    UrlEscape,
    UrlQuery,
}

impl Function {
    pub fn named(name: &str) -> Result<Self, String> {
        let found = ALL.iter().find(|it| it.0 == name).map(|it| it.1);
        found.ok_or_else(|| match name {
            "range" | "with" | "define" | "template" | "block" => {
                format!("there is no `{name}`: templates have no loops, variables or definitions")
            }
            "fromJson" | "fromYaml" => {
                format!("there is no `{name}`: split the value with extract")
            }
            "squote" => "there is no `squote`, since it escapes nothing: use shellQuote or toYaml"
                .to_owned(),
            _ => format!(
                "there is no function {name:.64}. A key begins with a dot. There are: index, {}",
                ALL.map(|it| it.0).join(", ")
            ),
        })
    }

    pub(super) fn check(self, arguments: &[Expression]) -> Result<(), String> {
        let (name, _, mut wanted) = ALL.into_iter().find(|it| it.1 == self).unwrap_or(ALL[0]);
        match (self, arguments.first()) {
            (Self::Printf, Some(Expression::Text(format))) => {
                let verbs = pieces(format.as_bytes())
                    .filter_map(|it| it.1)
                    .filter(|it| *it != b"%");
                for verb in verbs {
                    if ![b"s", b"v", b"d", b"q"].iter().any(|it| *it == verb) {
                        return Err("printf has only %s, %v, %d, %q and %%".to_owned());
                    }
                    wanted += 1;
                }
            }
            // A value is never read as a template.
            (Self::Printf, _) => return Err("printf needs its format first, in quotes".to_owned()),
            (Self::Indent | Self::NewlineIndent, Some(width))
                if !matches!(width, Expression::Number(_)) =>
            {
                return Err(format!("{name} needs a number first"));
            }
            _ => {}
        }
        match arguments.len() {
            given if given == wanted => Ok(()),
            given => Err(format!(
                "{name} takes {wanted} here, and has {given} arguments"
            )),
        }
    }

    pub(super) fn call(self, mut arguments: Vec<Value>) -> Result<Value, Fault> {
        let mut width = 0;
        match (self, &arguments[..]) {
            (Self::Not, [value]) => return Ok(Value::Truth(!value.is_true())),
            (Self::Default, [_, value]) => {
                let chosen = usize::from(value.is_true());
                return Ok(arguments.swap_remove(chosen));
            }
            (_, [Value::Number(number), ..]) => width = usize::from(*number),
            _ => {}
        }
        let texts = Vec::from_iter(arguments.into_iter().map(Value::into_text));
        let bytes = match (self, &texts[..]) {
            (Self::Equal | Self::Unequal, [one, other]) => {
                return Ok(Value::Truth((one == other) == (self == Self::Equal)));
            }
            (Self::Base64Decode, [text]) => {
                let lines = Text::new(
                    text.iter()
                        .copied()
                        .filter(|it| !it.is_ascii_whitespace())
                        .collect(),
                );
                // The decoder's own words would quote a byte.
                BASE64_STANDARD
                    .decode(&*lines)
                    .map_err(|_| Fault("b64dec is given something that is not Base64".to_owned()))?
            }
            (Self::Base64Encode, [bytes]) => BASE64_STANDARD.encode(bytes).into(),
            (Self::Indent | Self::NewlineIndent, [_, text]) => {
                let start = format!("\n{}", " ".repeat(width));
                let first = &start[usize::from(self == Self::Indent)..];
                (first.to_owned() + &replace(utf8(text)?, "\n", &start)?).into()
            }
            (Self::Lower, [text]) => utf8(text)?.to_lowercase().into(),
            (Self::Upper, [text]) => utf8(text)?.to_uppercase().into(),
            (Self::Printf, [format, values @ ..]) => printf(format, values)?,
            (Self::Quote, [text]) => quote(text)?.into(),
            (Self::Replace, [old, new, text]) => {
                replace(utf8(text)?, utf8(old)?, utf8(new)?)?.into()
            }
            (Self::ShellQuote, [text]) => {
                format!("'{}'", replace(utf8(text)?, "'", r"'\''")?).into()
            }
            (Self::Trim, [text]) => utf8(text)?.trim().into(),
            (Self::TrimPrefix, [prefix, text]) => {
                text.strip_prefix(&prefix[..]).unwrap_or(text).into()
            }
            (Self::TrimSuffix, [suffix, text]) => {
                text.strip_suffix(&suffix[..]).unwrap_or(text).into()
            }
            (Self::UrlEscape, [bytes]) => url_query(bytes).replace('+', "%20").into(),
            (Self::UrlQuery, [bytes]) => url_query(bytes).into(),
            (Self::ToString, [text]) => text.to_vec(),
            _ => {
                return Err(Fault(
                    "a function has the wrong number of arguments".to_owned(),
                ));
            }
        };
        Ok(Value::Text(bytes.into()))
    }
}

fn utf8(bytes: &[u8]) -> Result<&str, Fault> {
    str::from_utf8(bytes).map_err(|_| {
        Fault("a function for text is given a value that is not UTF-8: use b64enc".to_owned())
    })
}

fn replace(text: &str, old: &str, new: &str) -> Result<String, Fault> {
    let count = text.matches(old).count();
    check_length((text.len() - count * old.len()).saturating_add(count.saturating_mul(new.len())))?;
    Ok(text.replace(old, new))
}

/// A string of JSON, of YAML and of Go. YAML forbids or folds some characters that JSON leaves as they are.
fn quote(bytes: &[u8]) -> Result<String, Fault> {
    let mut quoted = String::new();
    for character in serde_json::Value::from(utf8(bytes)?).to_string().chars() {
        match character {
            '\u{7f}'..='\u{9f}'
            | '\u{2028}'
            | '\u{2029}'
            | '\u{feff}'
            | '\u{fffe}'
            | '\u{ffff}' => {
                quoted += &format!("\\u{:04x}", u32::from(character));
            }
            _ => quoted.push(character),
        }
    }
    Ok(quoted)
}

/// Go differs from the web's forms in two characters.
fn url_query(bytes: &[u8]) -> String {
    String::from_iter(form_urlencoded::byte_serialize(bytes))
        .replace('*', "%2A")
        .replace("%7E", "~")
}

/// The text before each `%`, and the verb after it.
fn pieces(format: &[u8]) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
    let mut rest = Some(format);
    std::iter::from_fn(move || {
        let mut halves = rest?.splitn(2, |it| *it == b'%');
        let (text, after) = (
            halves.next()?,
            halves.next().map(|it| it.split_at(it.len().min(1))),
        );
        rest = after.map(|it| it.1);
        Some((text, after.map(|it| it.0)))
    })
}

fn printf(format: &[u8], values: &[Text]) -> Result<Vec<u8>, Fault> {
    let (mut output, mut values) = (Vec::new(), values.iter());
    for (text, verb) in pieces(format) {
        output.extend(text);
        match (
            verb,
            verb.filter(|it| *it != b"%").and_then(|_| values.next()),
        ) {
            (Some(b"q"), Some(value)) => output.extend(quote(value)?.bytes()),
            (_, Some(value)) => output.extend(value.iter()),
            (verb, None) => output.extend(verb.unwrap_or_default()),
        }
        check_length(output.len())?;
    }
    Ok(output)
}
