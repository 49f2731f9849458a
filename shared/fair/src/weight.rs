//! Estimates of the memory that values take, for what is counted against a budget.

use std::io;

use serde::Serialize;

/// A `String`, its allocation, and its share of the collection that it is in.
const PER_STRING: usize = 64;
/// The first node of a `BTreeMap`, or a large struct.
const PER_MAP: usize = 640;

/// The bytes that a collection of these strings takes, with overhead.
pub fn of_strings(strings: impl IntoIterator<Item: AsRef<[u8]>>) -> usize {
    strings
        .into_iter()
        .map(|string| PER_STRING + string.as_ref().len())
        .sum()
}

/// The bytes that a map of these keys and values takes, with overhead.
pub fn of_map<K: AsRef<[u8]>, V: AsRef<[u8]>>(entries: impl IntoIterator<Item = (K, V)>) -> usize {
    PER_MAP
        + entries
            .into_iter()
            .map(|(key, value)| of_strings([key.as_ref(), value.as_ref()]))
            .sum::<usize>()
}

/// The bytes that a nested value takes, estimated from its JSON form.
pub fn of_json(value: &impl Serialize) -> usize {
    let mut scale = Scale(0);
    // Nothing can fail in a writer that only counts.
    let _ = serde_json::to_writer(&mut scale, value);
    scale.0
}

struct Scale(usize);

impl io::Write for Scale {
    /// serde_json writes each bracket and separator by itself.
    fn write(&mut self, piece: &[u8]) -> io::Result<usize> {
        self.0 += match piece {
            b"{" => PER_MAP,
            b"[" | b"," | b":" => PER_STRING,
            _ => piece.len(),
        };
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn many_tiny_parts_weigh_far_more_than_their_text() {
        assert!(of_json(&vec![json!({"a": 1}); 100]) > 100 * PER_MAP);
        assert!((1000..1100).contains(&of_json(&"x".repeat(1000))));
        assert_eq!(of_map([("a", "bc")]), PER_MAP + 2 * PER_STRING + 3);
    }
}
