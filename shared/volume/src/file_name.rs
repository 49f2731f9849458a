//! The names of files in a volume.

use std::{fmt, path::Path, str::FromStr};

use serde::{Deserialize, Serialize};

const MAX_PART: usize = 255;
const MAX_PATH: usize = 1024;

/// A relative path that cannot leave its volume or touch the `..data` layout.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct FileName(String);

/// Why a text is not a [`FileName`]. It prints as the cause and the fix.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadFileName {
    /// It is empty, or names a directory.
    #[error("it names no file: write a path inside the volume, such as `certs/server.pem`")]
    NoFile,
    /// It starts with `/`.
    #[error("it starts with `/`: write a path relative to the volume")]
    Absolute,
    /// A part starts with `..`, so it could leave the volume or clash with `..data`.
    #[error(
        "a part of it starts with `..`: write a path inside the volume, such as `certs/server.pem`"
    )]
    Dots,
    /// It holds a control character.
    #[error("it holds a control character: remove it")]
    Control,
    /// The path, or one part of it, is too long.
    #[error("it is too long: keep it to {MAX_PATH} bytes, and each part to {MAX_PART}")]
    TooLong,
}

/// Whether a Secret can have this key.
pub fn is_key(text: &str) -> bool {
    (1..=253).contains(&text.len())
        && text.chars().all(is_key_character)
        && text != "."
        && !text.starts_with("..")
}

/// Whether a Secret's key can have this character.
pub fn is_key_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "-_.".contains(character)
}

impl FileName {
    /// Wraps a name from Keyrail's own code, without checking it.
    pub fn known(name: &'static str) -> Self {
        Self(name.to_owned())
    }

    /// The path, relative to the volume's root.
    pub fn as_path(&self) -> &Path {
        Path::new(&self.0)
    }

    /// The entry in the volume's own directory: the file itself, or its outermost folder.
    pub fn top(&self) -> &str {
        self.0.split_once('/').map_or(&self.0, |(top, _)| top)
    }

    /// Whether the two cannot both exist: they are equal, or one needs the other as a folder.
    pub fn collides_with(&self, other: &Self) -> bool {
        self.as_path().starts_with(other.as_path()) || other.as_path().starts_with(self.as_path())
    }
}

impl FromStr for FileName {
    type Err = BadFileName;

    fn from_str(text: &str) -> Result<Self, BadFileName> {
        let text = crate::options::trim(text);
        let parts: Vec<&str> = text
            .split('/')
            .filter(|part| !matches!(*part, "" | "."))
            .collect();
        if text.starts_with('/') {
            Err(BadFileName::Absolute)
        } else if parts.iter().any(|part| part.starts_with("..")) {
            Err(BadFileName::Dots)
        } else if parts.is_empty() || text.ends_with('/') {
            Err(BadFileName::NoFile)
        } else if text.contains(char::is_control) {
            Err(BadFileName::Control)
        } else if text.len() > MAX_PATH || parts.iter().any(|part| part.len() > MAX_PART) {
            Err(BadFileName::TooLong)
        } else {
            Ok(Self(parts.join("/")))
        }
    }
}

impl TryFrom<String> for FileName {
    type Error = BadFileName;

    fn try_from(text: String) -> Result<Self, BadFileName> {
        text.parse()
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Component;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn names_are_cleaned_or_refused() {
        for (text, result) in [
            ("tls.crt", Ok("tls.crt")),
            (" ./certs//a.pem\n", Ok("certs/a.pem")),
            ("../a", Err(BadFileName::Dots)),
            ("a/../../b", Err(BadFileName::Dots)),
            ("..data", Err(BadFileName::Dots)),
            ("/etc/passwd", Err(BadFileName::Absolute)),
            ("", Err(BadFileName::NoFile)),
            ("certs/", Err(BadFileName::NoFile)),
            ("a\0b", Err(BadFileName::Control)),
            (&"a".repeat(256), Err(BadFileName::TooLong)),
        ] {
            assert_eq!(
                text.parse::<FileName>(),
                result.map(FileName::known),
                "{text:?}"
            );
        }
    }

    #[test]
    fn a_file_collides_with_itself_and_with_a_folder_of_its_name() {
        let collide = |a, b| FileName::known(a).collides_with(&FileName::known(b));
        assert!(collide("a", "a") && collide("a", "a/b") && collide("a/b", "a"));
        assert!(!collide("a", "ab") && !collide("a/b", "a/c"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_accepted_name_stays_inside_the_volume(text in "[a./ ]{0,10}") {
            if let Ok(name) = text.parse::<FileName>() {
                prop_assert!(name.as_path().components().all(|part| matches!(part, Component::Normal(_))));
            }
        }
    }
}
