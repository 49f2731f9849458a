//! Cuts a stream of JSON into its objects, so that only one is in memory at a time.

use super::{Lexer, Token};

/// Finds the objects in a list or watch response as it arrives, without parsing them.
pub struct Splitter {
    lexer: Lexer,
    /// The brackets that are open around each object.
    around: &'static [u8],
    open: Vec<u8>,
    object: Vec<u8>,
    envelope: Vec<u8>,
}

impl Splitter {
    /// For the events of a watch, which follow each other.
    pub fn of_events() -> Self {
        Self::within(b"")
    }

    /// For the `items` of a list.
    pub fn of_items() -> Self {
        Self::within(b"{[")
    }

    fn within(around: &'static [u8]) -> Self {
        Self {
            lexer: Lexer::default(),
            around,
            open: Vec::new(),
            object: Vec::new(),
            envelope: Vec::new(),
        }
    }

    /// Takes bytes off `input` up to the end of the next object, and returns that.
    pub fn next(&mut self, input: &mut &[u8]) -> Option<Vec<u8>> {
        while let Some((token, bytes)) = self.lexer.next(input) {
            if let Token::Open(bracket) = token {
                self.open.push(bracket);
            }
            match self.open.strip_prefix(self.around) {
                Some([_, ..]) => self.object.extend(bytes),
                // What stands between two objects is dropped.
                Some([]) if !matches!(token, Token::Open(_) | Token::Close) => {}
                _ => self.envelope.extend(bytes),
            }
            if token == Token::Close
                && self.open.pop().is_some()
                && self.open == self.around
                && !self.object.is_empty()
            {
                return Some(std::mem::take(&mut self.object));
            }
        }
        None
    }

    /// The list read so far, without its items.
    pub fn envelope(&self) -> &[u8] {
        &self.envelope
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
    use serde_json::{Value, json};

    use super::{super::tests::any_json, *};

    fn split(splitter: &mut Splitter, text: &str, piece: usize) -> Vec<Value> {
        let mut objects = Vec::new();
        for mut piece in text.as_bytes().chunks(piece) {
            while let Some(object) = splitter.next(&mut piece) {
                objects.push(serde_json::from_slice(&object).unwrap());
            }
        }
        objects
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::default() })]

        #[test]
        fn each_object_comes_out_whole_however_the_text_is_cut(specs in vec(any_json(), 0..4), piece in 1..40_usize) {
            let objects: Vec<_> = specs.iter().map(|spec| json!({"spec": spec})).collect();
            let lines: String = objects.iter().map(|object| format!("{object}\n")).collect();
            prop_assert_eq!(&split(&mut Splitter::of_events(), &lines, piece), &objects);

            let list = |items: &[Value]| json!({"apiVersion": "v1", "items": items, "metadata": {"continue": "[{"}});
            let mut splitter = Splitter::of_items();
            prop_assert_eq!(&split(&mut splitter, &format!("{:#}", list(&objects)), piece), &objects);
            prop_assert_eq!(serde_json::from_slice::<Value>(splitter.envelope()).unwrap(), list(&[]));
        }
    }
}
