//! The answer while a watch has not finished its first list.

use keyrail_runtime::Check;
use keyrail_volume::{Notice, Reason};

/// Fails until `loaded` passes, since "not in the cache" does not mean "absent" before then.
pub fn check_listed(loaded: &Check, what: &str) -> Result<(), Notice> {
    loaded.cause().map_or(Ok(()), |cause| {
        let message = format_args!("the issuer has not listed {what} yet ({cause})");
        Err(Notice::new(Reason::KeyrailUnavailable, message))
    })
}
