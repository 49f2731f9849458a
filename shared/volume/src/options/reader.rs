use std::fmt;

use super::{BadOption, RawOptions, trim};

const MAX_ITEMS: usize = 256;

/// Reads options one by one, and collects the faults.
pub(super) struct Reader<'a> {
    pub raw: &'a RawOptions,
    pub faults: Vec<BadOption>,
}

impl Reader<'_> {
    pub fn read<T, E: fmt::Display>(
        &mut self,
        key: &'static str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Option<T> {
        let value = self.raw.0.get(key)?;
        parse(value)
            .map_err(|fix| self.faults.push(BadOption::value(key, value, fix)))
            .ok()
    }

    pub fn choose<T: Copy>(&mut self, key: &'static str, choices: &[(&str, T)]) -> Option<T> {
        self.read(key, |value| {
            let chosen = choices
                .iter()
                .find(|(word, _)| word.eq_ignore_ascii_case(trim(value)));
            chosen.map(|(_, choice)| *choice).ok_or_else(|| {
                format!(
                    "write one of {}",
                    choices
                        .iter()
                        .map(|(word, _)| *word)
                        .collect::<Vec<_>>()
                        .join(", ")
                )
            })
        })
    }

    pub fn flag(&mut self, key: &'static str) -> bool {
        self.optional_flag(key).unwrap_or(false)
    }

    pub fn optional_flag(&mut self, key: &'static str) -> Option<bool> {
        self.choose(key, &[("true", true), ("false", false)])
    }

    /// Reads a comma-separated list, skipping empty items.
    pub fn list<T>(
        &mut self,
        key: &'static str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Option<Vec<T>> {
        self.read(key, |value| {
            let items: Vec<_> = value
                .split(',')
                .map(trim)
                .filter(|item| !item.is_empty())
                .take(MAX_ITEMS + 1)
                .collect();
            if items.len() > MAX_ITEMS {
                return Err(format!(
                    "it has more than {MAX_ITEMS} items: spread them over several volumes"
                ));
            }
            items.into_iter().map(&parse).collect()
        })
    }
}
