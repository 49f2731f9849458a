//! Removes from a response what Keyrail never reads, and what could make parsing fail.

use jiff::Timestamp;

use super::{Lexer, Token};

/// serde_json gives up at 128. No field that has a schema is anywhere near as deep.
const DEEPEST: usize = 100;
/// Longer than any key or time that matters here.
const LONGEST_WORD: usize = 48;
const EARLIEST: &[u8] = b"\"0000-01-01T00:00:00Z\"";
const LATEST: &[u8] = b"\"9999-01-01T00:00:00Z\"";

/// Rewrites JSON as it arrives in pieces:
///
/// - the `fieldsV1` of each managed-fields entry becomes `{}`;
/// - a map or list that is nested too deeply becomes an empty one;
/// - a time in an object's metadata or conditions that is out of range becomes the nearest that is
///   not.
///
/// Keys count only in those places, so a Secret's or ConfigMap's data is never changed.
#[derive(Default)]
pub struct Pruner {
    lexer: Lexer,
    /// For each open map or list, the key whose value is being read.
    path: Vec<Key>,
    /// How many maps and lists are open inside the one that is being emptied, itself included.
    emptying: usize,
    /// The start of the latest string.
    word: Vec<u8>,
    is_word_complete: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Key {
    /// In a list, or before a colon.
    None,
    Metadata,
    ManagedFields,
    Conditions,
    FieldsV1,
    Time,
    Other,
}

impl Key {
    fn of(quoted: &[u8]) -> Self {
        match quoted {
            b"\"metadata\"" => Self::Metadata,
            b"\"managedFields\"" => Self::ManagedFields,
            b"\"conditions\"" => Self::Conditions,
            b"\"fieldsV1\"" => Self::FieldsV1,
            b"\"time\"" => Self::Time,
            _ if quoted.ends_with(b"Time\"") || quoted.ends_with(b"Timestamp\"") => Self::Time,
            _ => Self::Other,
        }
    }
}

impl Pruner {
    /// Rewrites the next piece. Pieces may be cut anywhere, even inside a string.
    pub fn prune(&mut self, mut input: &[u8]) -> Vec<u8> {
        let mut output = Vec::with_capacity(input.len());
        while let Some((token, bytes)) = self.lexer.next(&mut input) {
            match token {
                Token::Open(_) if self.emptying > 0 => self.emptying += 1,
                Token::Close if self.emptying > 0 => self.emptying -= 1,
                _ if self.emptying > 0 => {}
                Token::Open(bracket) if self.is_unwanted() => {
                    output.extend(if bracket == b'{' { b"{}" } else { b"[]" });
                    self.emptying = 1;
                }
                Token::Text { is_last } if self.is_at_time() => {
                    self.note_word(bytes, is_last);
                    output.extend(if is_last {
                        within_range(&self.word)
                    } else {
                        &[]
                    });
                }
                _ => {
                    self.follow(token, bytes);
                    output.extend(bytes);
                }
            }
        }
        output
    }

    fn follow(&mut self, token: Token, bytes: &[u8]) {
        match (token, self.path.last_mut()) {
            (Token::Open(_), _) => self.path.push(Key::None),
            (Token::Close, _) => drop(self.path.pop()),
            (Token::Colon, Some(key)) => *key = Key::of(&self.word),
            (Token::Comma, Some(key)) => *key = Key::None,
            (Token::Text { is_last }, _) => self.note_word(bytes, is_last),
            _ => {}
        }
    }

    fn note_word(&mut self, bytes: &[u8], is_last: bool) {
        if std::mem::replace(&mut self.is_word_complete, is_last) {
            self.word.clear();
        }
        self.word
            .extend(&bytes[..bytes.len().min(LONGEST_WORD - self.word.len())]);
    }

    fn is_unwanted(&self) -> bool {
        self.path.len() >= DEEPEST
            || self
                .path
                .ends_with(&[Key::ManagedFields, Key::None, Key::FieldsV1])
    }

    fn is_at_time(&self) -> bool {
        matches!(
            self.path[..],
            [.., Key::Metadata, Key::Time]
                | [
                    ..,
                    Key::ManagedFields | Key::Conditions,
                    Key::None,
                    Key::Time
                ]
        )
    }
}

fn within_range(quoted: &[u8]) -> &[u8] {
    match serde_json::from_slice::<Timestamp>(quoted) {
        Ok(_) => quoted,
        Err(_) if quoted.starts_with(b"\"-") => EARLIEST,
        Err(_) => LATEST,
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::apps::v1::DaemonSet;
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::{Value, json};

    use super::{super::tests::any_json, *};

    fn pruned(text: &str, piece: usize) -> Vec<u8> {
        let mut pruner = Pruner::default();
        text.as_bytes()
            .chunks(piece)
            .flat_map(|piece| pruner.prune(piece))
            .collect()
    }

    #[test]
    fn an_object_can_be_read_whatever_its_times_and_managed_fields() {
        let deep = format!("{}1e999{}", r#"{"\ud800":"#.repeat(5000), "}".repeat(5000));
        for time in [
            "9999-12-31T23:59:59Z",
            "10000-01-01T22:59:59Z",
            "-0001-12-31T01:00:00Z",
        ] {
            let metadata = json!({"creationTimestamp": time, "managedFields": [{"time": time, "fieldsV1": "DEEP"}]});
            let set = json!({
                "metadata": metadata,
                "spec": {"template": {"metadata": metadata}},
                "status": {"conditions": [{"lastTransitionTime": time}]},
            });
            let text = set.to_string().replace("\"DEEP\"", &deep);
            assert!(serde_json::from_str::<DaemonSet>(&text).is_err());
            for piece in [1, 7, usize::MAX] {
                let set: DaemonSet = serde_json::from_slice(&pruned(&text, piece)).unwrap();
                let created = set.metadata.creation_timestamp.unwrap().0;
                assert_eq!(
                    created > Timestamp::UNIX_EPOCH,
                    !time.starts_with('-'),
                    "{time}"
                );
            }
        }
    }

    #[test]
    fn what_is_nested_too_deeply_is_emptied_and_its_neighbours_stay() {
        let text = format!(r#"{{"a":{}{},"b":1}}"#, "[".repeat(5000), "]".repeat(5000));
        assert_eq!(
            serde_json::from_slice::<Value>(&pruned(&text, 64)).unwrap()["b"],
            1
        );
    }

    #[test]
    fn data_and_annotations_are_never_changed() {
        let odd = json!({"time": "9999-12-31T23:59:59Z", "creationTimestamp": "soon", "fieldsV1": "x", "metadata": "y"});
        let text = json!({"metadata": {"annotations": odd, "creationTimestamp": "2026-01-01T00:00:00Z"}, "data": odd});
        assert_eq!(pruned(&text.to_string(), 3), text.to_string().as_bytes());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::default() })]

        #[test]
        fn other_json_passes_byte_for_byte(value in any_json(), piece in 1..40_usize) {
            let text = format!("{value:#}\n{value}");
            prop_assert_eq!(pruned(&text, piece), text.as_bytes());
        }
    }
}
