//! JSON from the API server, which a tenant has partly written.
//!
//! The API server accepts objects that a parser chokes on: times that no clock type can hold,
//! nesting beyond any recursion limit, and megabytes of tiny maps. So a response is pruned as it
//! streams in, a list is split into its objects without being parsed, and each object is measured
//! before it is parsed alone.

mod prune;
mod split;

use bytes::Bytes;
pub use prune::Pruner;
use serde::de::DeserializeOwned;
pub use split::Splitter;

/// A parsed map or struct takes up to 3 KiB, whatever its size as text.
const MOST_MAPS: usize = 10_000;
const MOST_VALUES: usize = 200_000;

/// Why an object cannot be read. It quotes nothing of the object, which may be a Secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    /// Parsing it would take too much memory.
    #[error("it has over {MOST_MAPS} nested objects or {MOST_VALUES} values: make it smaller")]
    TooComplex,
    /// It does not fit the type that it is parsed as.
    #[error(
        "a field of it has a value that this release of Keyrail cannot read: compare it with its schema"
    )]
    Malformed,
}

/// Parses one object, unless it would take too much memory.
pub fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, Unreadable> {
    check_size(json)?;
    serde_json::from_slice(json).map_err(|_| Unreadable::Malformed)
}

/// Like [`parse`], for text that has not come through our client, and so has not been pruned.
pub fn prune_and_parse<T: DeserializeOwned>(json: Bytes) -> Result<T, Unreadable> {
    let pruned = Pruner::default().prune(&json);
    drop(json);
    parse(&pruned)
}

fn check_size(mut json: &[u8]) -> Result<(), Unreadable> {
    let (mut lexer, mut maps, mut values) = (Lexer::default(), 0, 0);
    while let Some((token, _)) = lexer.next(&mut json) {
        maps += usize::from(token == Token::Open(b'{'));
        values += usize::from(matches!(token, Token::Open(_) | Token::Comma));
    }
    if maps > MOST_MAPS || values > MOST_VALUES {
        Err(Unreadable::TooComplex)
    } else {
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Token {
    /// With its bracket.
    Open(u8),
    Close,
    Comma,
    Colon,
    /// A piece of a string, quotes included.
    Text {
        is_last: bool,
    },
    /// A byte of anything else.
    Other,
}

/// Tells structure from strings, in text that arrives in pieces. It checks nothing.
#[derive(Default)]
struct Lexer {
    is_in_string: bool,
    is_escaped: bool,
}

impl Lexer {
    /// Takes the next token off `input`, and returns it with its bytes.
    fn next<'a>(&mut self, input: &mut &'a [u8]) -> Option<(Token, &'a [u8])> {
        let (token, length) = match input.first()? {
            _ if self.is_in_string => self.rest_of_string(input, 0),
            b'"' => self.rest_of_string(input, 1),
            bracket @ (b'{' | b'[') => (Token::Open(*bracket), 1),
            b'}' | b']' => (Token::Close, 1),
            b',' => (Token::Comma, 1),
            b':' => (Token::Colon, 1),
            _ => (Token::Other, 1),
        };
        Some((token, input.split_off(..length)?))
    }

    fn rest_of_string(&mut self, input: &[u8], mut at: usize) -> (Token, usize) {
        self.is_in_string = true;
        while self.is_in_string && at < input.len() {
            match input[at] {
                _ if self.is_escaped => self.is_escaped = false,
                b'\\' => self.is_escaped = true,
                b'"' => self.is_in_string = false,
                _ => {}
            }
            at += 1;
        }
        (
            Token::Text {
                is_last: !self.is_in_string,
            },
            at,
        )
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection, prelude::*};
    use serde_json::{Value, json};

    use super::*;

    /// Any JSON, with strings that look like structure.
    pub fn any_json() -> impl Strategy<Value = Value> {
        const TEXT: &str = "[a\"\\\\{}\\[\\],: é\n]{0,5}|items|time";
        let plain = prop_oneof![
            Just(Value::Null),
            any::<i32>().prop_map(Value::from),
            TEXT.prop_map(Value::from)
        ];
        plain.prop_recursive(4, 24, 4, |inner| {
            let (list, map) = (
                collection::vec(inner.clone(), 0..4),
                collection::btree_map(TEXT, inner, 0..4),
            );
            prop_oneof![list.prop_map(Value::from), map.prop_map(|map| json!(map))]
        })
    }

    #[test]
    fn an_object_is_measured_by_its_structure_and_not_by_its_strings() {
        let size = |value: Value| parse::<Value>(value.to_string().as_bytes()).err();
        assert_eq!(size(json!(vec![json!({}); MOST_MAPS])), None);
        assert_eq!(
            size(json!(vec![json!({}); MOST_MAPS + 1])),
            Some(Unreadable::TooComplex)
        );
        assert_eq!(
            size(json!(vec![0; MOST_VALUES + 1])),
            Some(Unreadable::TooComplex)
        );
        assert_eq!(size(json!("{,".repeat(MOST_VALUES))), None);
    }
}
