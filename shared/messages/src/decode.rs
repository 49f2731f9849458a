//! Decodes a message, and tells one from a newer release apart from a damaged one.

use serde::de::DeserializeOwned;

/// Why a message cannot be read. It never quotes the message, which may hold a token or a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    /// It is not JSON.
    #[error("cannot be read")]
    Malformed,
    /// It is JSON of a shape that this release does not know, such as a new variant.
    #[error("cannot be read, and is probably from a newer release: finish upgrading Keyrail")]
    Unknown,
}

/// Reads a message. Fields that this release does not know are ignored.
///
/// A variant that it does not know is an error and is never guessed at. The caller asks again, as
/// it does in an outage, until it meets a replica that understands or is upgraded itself.
pub fn decode<M: DeserializeOwned>(message: &[u8]) -> Result<M, DecodeError> {
    serde_json::from_slice(message).map_err(|error| {
        if error.is_data() {
            DecodeError::Unknown
        } else {
            DecodeError::Malformed
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::issue::Verdict;

    #[test]
    fn a_new_field_is_ignored_and_a_new_variant_is_not_guessed_at() {
        for (message, expected) in [
            (r#"{"changed": {"by": null, "addedLater": 1}}"#, Ok(())),
            (
                r#"{"waiting": {"reason": "AddedLater", "message": "why"}}"#,
                Ok(()),
            ),
            (r#""addedLater""#, Err(DecodeError::Unknown)),
            (
                r#"{"addedLater": {"token": "hunter2"}}"#,
                Err(DecodeError::Unknown),
            ),
            (r#"{"needsKey": "addedLater"}"#, Err(DecodeError::Unknown)),
            (r#"{"changed": {"by""#, Err(DecodeError::Malformed)),
            ("", Err(DecodeError::Malformed)),
        ] {
            assert_eq!(
                decode::<Verdict>(message.as_bytes()).map(drop),
                expected,
                "{message}"
            );
        }
    }
}
