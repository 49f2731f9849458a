//! The shared secret that proves to a keytab-maker that a question comes from the issuer.

use aws_lc_rs::constant_time::verify_slices_are_equal;
use keyrail_messages::keytabs::Pass;

use crate::{
    Bus,
    credentials::{self, NoCredentials},
};

impl Bus {
    /// The pass that the issuer puts in its questions.
    pub fn pass(&self) -> Result<Pass, NoCredentials> {
        Ok(Pass::new(&credentials::read(
            &self.credentials,
            credentials::PASS,
        )?))
    }

    /// Whether a keytab-maker may act on a question with this pass.
    pub fn accepts(&self, shown: &Pass) -> Result<bool, NoCredentials> {
        let passes = credentials::read(&self.credentials, credentials::PASSES)?;
        let is_shown = |pass: &str| {
            verify_slices_are_equal(pass.as_bytes(), shown.expose().as_bytes()).is_ok()
        };
        Ok(passes.split_whitespace().any(is_shown))
    }
}
