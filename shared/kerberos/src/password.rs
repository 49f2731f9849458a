//! The passwords of Active Directory users, and their keys.

use std::{fmt, num::NonZeroU32};

use aws_lc_rs::{
    cipher::{AES_256, EncryptingKey, UnboundCipherKey},
    digest::{SHA256, digest},
    pbkdf2, rand,
};
use serde::{Deserialize, Serialize, Serializer};
use zeroize::Zeroizing;

use crate::Principal;

/// Marks a password as Keyrail's own. It also has all four kinds of character that a password
/// policy can ask for.
const OWN: &str = "Kr1-";
/// RFC 3962's default.
const ROUNDS: NonZeroU32 = NonZeroU32::new(4096).expect("it is not zero");
/// "kerberos", folded to one block (RFC 3961, appendix A.1).
const FOLDED_CONSTANT: [u8; 16] = *b"kerberos\x7b\x9b\x5b\x2b\x93\x13\x2b\x93";

/// The password of an Active Directory user. It is wiped when dropped, and is never printed.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(from = "String")]
pub struct Password(Zeroizing<String>);

/// The cryptography library failed to give random bytes or to derive a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the crypto library failed to make a key")]
pub struct NoKey;

impl Password {
    /// A new password of 192 random bits, with a prefix that marks it as Keyrail's.
    pub fn generate() -> Result<Self, NoKey> {
        let mut random = Zeroizing::new([0; 24]);
        rand::fill(random.as_mut()).map_err(|_| NoKey)?;
        Ok(format!("{OWN}{}", *Zeroizing::new(hex::encode(random.as_ref()))).into())
    }

    /// The password in plain text. Keep it out of logs and messages.
    pub fn expose(&self) -> &str {
        &self.0
    }

    /// A digest to store on the directory's user, to show that it has this password. `None` unless
    /// Keyrail generated the password.
    ///
    /// Keyrail saves a password before it creates the user, so the saved one may not be the user's.
    /// A test login could lock the account, so the stamps are compared instead. With 192 random
    /// bits, the digest gives nothing away.
    pub fn stamp(&self) -> Option<String> {
        let tag = || hex::encode(&digest(&SHA256, self.0.as_bytes()).as_ref()[..12]);
        self.0
            .starts_with(OWN)
            .then(|| format!("Keyrail password {}", tag()))
    }

    /// The `aes256-cts-hmac-sha1-96` key, with the principal's default salt.
    pub(crate) fn key(&self, principal: &Principal) -> Result<Zeroizing<[u8; 32]>, NoKey> {
        let salt: String = [principal.realm()]
            .into_iter()
            .chain(principal.components())
            .collect();
        string_to_key(self.0.as_bytes(), salt.as_bytes(), ROUNDS)
    }
}

/// RFC 3962, section 4.
fn string_to_key(
    password: &[u8],
    salt: &[u8],
    rounds: NonZeroU32,
) -> Result<Zeroizing<[u8; 32]>, NoKey> {
    let mut key = Zeroizing::new([0; 32]);
    pbkdf2::derive(
        pbkdf2::PBKDF2_HMAC_SHA1,
        rounds,
        salt,
        password,
        key.as_mut(),
    );
    let cipher = UnboundCipherKey::new(&AES_256, key.as_ref())
        .and_then(EncryptingKey::ecb)
        .map_err(|_| NoKey)?;
    let mut block = Zeroizing::new(FOLDED_CONSTANT);
    for half in key.chunks_exact_mut(block.len()) {
        cipher.encrypt(block.as_mut()).map_err(|_| NoKey)?;
        half.copy_from_slice(block.as_ref());
    }
    Ok(key)
}

impl From<String> for Password {
    fn from(text: String) -> Self {
        Self(text.into())
    }
}

impl Serialize for Password {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.0)
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Password(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_those_of_rfc_3962() {
        let key = string_to_key(
            b"password",
            b"ATHENA.MIT.EDUraeburn",
            NonZeroU32::new(1200).unwrap(),
        )
        .unwrap();
        assert_eq!(
            hex::encode(*key),
            "55a6ac740ad17b4846941051e1e8b0a7548d93b0ab30a8bc3ff16280382b8c2a"
        );
    }

    #[test]
    fn only_our_own_passwords_have_a_stamp_and_each_has_another() {
        let [one, other] = [(); 2].map(|()| Password::generate().unwrap().stamp().unwrap());
        assert_ne!(one, other);
        assert_eq!(
            Password::from("chosen by a person".to_owned()).stamp(),
            None
        );
    }
}
