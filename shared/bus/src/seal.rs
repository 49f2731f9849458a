//! Exchanges that neither NATS nor another node can read, replay or forge.
//!
//! The question is sealed to the responder's key with HPKE (RFC 9180), and bound to its inbox. The
//! answer is encrypted with a key that both sides export from that exchange.
//!
//! ```text
//! question = responder's public key (32) ‖ encapsulated key (32) ‖ ciphertext
//! answer   = nonce (12) ‖ AES-256-GCM ciphertext
//! ```

use std::collections::HashSet;

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use hpke::{Deserializable, HpkeError, Kem as _, OpModeR, OpModeS, Serializable};
use parking_lot::Mutex;
use zeroize::Zeroizing;

type Kem = hpke::kem::X25519HkdfSha256;
type Kdf = hpke::kdf::HkdfSha256;
type Aead = hpke::aead::ChaCha20Poly1305;

const QUESTION: &[u8] = b"keyrail.v1 question";
const ANSWER: &[u8] = b"keyrail.v1 answer";
const KEY_LEN: usize = 32;
/// The least that the replay check remembers. An older question can be replayed, but only its first
/// sender can read the answer.
const REMEMBERED_QUESTIONS: usize = 1 << 15;

/// Why a message cannot be sealed or opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// A key in the credentials cannot be decoded.
    #[error("a sealing key file is damaged")]
    BadKey,
    /// The question is sealed to a key that is not in `sealing.keys`.
    #[error(
        "the caller seals to a key that the responder does not have; this passes once both have the current bus Secrets"
    )]
    UnknownKey,
    /// The message is cut short, or a cryptographic operation on it failed.
    #[error("the message is not sealed properly")]
    Broken,
    /// This replica has opened the same question before.
    #[error("the question was seen before")]
    Replayed,
}

impl From<HpkeError> for Error {
    fn from(_: HpkeError) -> Self {
        Self::Broken
    }
}

/// A new key pair: the content of `issuer.pub`, and a line of `sealing.keys`.
pub fn generate_key() -> (String, String) {
    let (private, public) = Kem::gen_keypair();
    let public = hex::encode(public.to_bytes());
    let line = format!("{public} {}\n", hex::encode(private.to_bytes()));
    (public, line)
}

fn decode_key<K: Deserializable>(text: &str) -> Result<K, Error> {
    let bytes = Zeroizing::new(hex::decode(text.trim()).map_err(|_| Error::BadKey)?);
    K::from_bytes(&bytes).map_err(|_| Error::BadKey)
}

/// Encrypts `question` to a responder's public key, given in hex, and binds it to `inbox`. Returns
/// the sealed bytes and the key that opens the answer.
pub fn seal(issuer_key: &str, inbox: &str, question: &[u8]) -> Result<(Vec<u8>, AnswerKey), Error> {
    let issuer = decode_key(issuer_key)?;
    let (encapsulated, mut context) =
        hpke::setup_sender::<Aead, Kdf, Kem>(&OpModeS::Base, &issuer, QUESTION)?;
    let ciphertext = context.seal(question, inbox.as_bytes())?;
    let sealed = [
        &issuer.to_bytes()[..],
        &encapsulated.to_bytes(),
        &ciphertext,
    ]
    .concat();
    Ok((
        sealed,
        AnswerKey::export(|key| context.export(ANSWER, key))?,
    ))
}

/// Opens sealed questions, and rejects replays.
#[derive(Default)]
pub(crate) struct Opener {
    /// The encapsulated keys seen, in two generations so that the older can be dropped whole.
    seen: Mutex<[HashSet<[u8; KEY_LEN]>; 2]>,
}

impl Opener {
    pub(crate) fn open(
        &self,
        keys: &str,
        inbox: &str,
        sealed: &[u8],
    ) -> Result<(Zeroizing<Vec<u8>>, AnswerKey), Error> {
        let (recipient, rest) = sealed.split_first_chunk::<KEY_LEN>().ok_or(Error::Broken)?;
        let (encapsulated, ciphertext) =
            rest.split_first_chunk::<KEY_LEN>().ok_or(Error::Broken)?;
        let recipient = hex::encode(recipient);
        let private = keys
            .lines()
            .find_map(|line| line.strip_prefix(&recipient))
            .ok_or(Error::UnknownKey)?;
        let exchange = Deserializable::from_bytes(encapsulated)?;
        let mut context = hpke::setup_receiver::<Aead, Kdf, Kem>(
            &OpModeR::Base,
            &decode_key(private)?,
            &exchange,
            QUESTION,
        )?;
        let question = Zeroizing::new(context.open(ciphertext, inbox.as_bytes())?);
        self.remember(encapsulated)?;
        Ok((
            question,
            AnswerKey::export(|key| context.export(ANSWER, key))?,
        ))
    }

    fn remember(&self, exchange: &[u8; KEY_LEN]) -> Result<(), Error> {
        let [recent, older] = &mut *self.seen.lock();
        if older.contains(exchange) || !recent.insert(*exchange) {
            return Err(Error::Replayed);
        }
        if recent.len() >= REMEMBERED_QUESTIONS {
            *older = std::mem::take(recent);
        }
        Ok(())
    }
}

/// The key of one exchange's answer. Two issuers may both answer, so its nonces are random.
pub struct AnswerKey(RandomizedNonceKey);

impl AnswerKey {
    fn export(fill: impl FnOnce(&mut [u8]) -> Result<(), HpkeError>) -> Result<Self, Error> {
        let mut key = Zeroizing::new([0; KEY_LEN]);
        fill(key.as_mut())?;
        RandomizedNonceKey::new(&AES_256_GCM, key.as_ref())
            .map(Self)
            .map_err(|_| Error::Broken)
    }

    pub(crate) fn seal(&self, answer: &[u8]) -> Result<Vec<u8>, Error> {
        let mut ciphertext = answer.to_vec();
        let nonce = self
            .0
            .seal_in_place_append_tag(Aad::empty(), &mut ciphertext)
            .map_err(|_| Error::Broken)?;
        Ok([&nonce.as_ref()[..], &ciphertext].concat())
    }

    /// Decrypts an answer. It fails for one that was altered, or that belongs to another exchange.
    pub fn open(&self, sealed: &[u8]) -> Result<Zeroizing<Vec<u8>>, Error> {
        let (nonce, ciphertext) = sealed
            .split_first_chunk::<NONCE_LEN>()
            .ok_or(Error::Broken)?;
        let mut answer = Zeroizing::new(ciphertext.to_vec());
        let length = self
            .0
            .open_in_place(Nonce::from(nonce), Aad::empty(), &mut answer)
            .map_err(|_| Error::Broken)?
            .len();
        answer.truncate(length);
        Ok(answer)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn an_exchange_opens_with_any_of_the_issuers_keys_and_only_once() {
        let ((_, old), (public, new), opener) = (generate_key(), generate_key(), Opener::default());
        let keys = old + &new;
        let (sealed, node_key) = seal(&public, "inbox", b"question").unwrap();
        let (question, issuer_key) = opener.open(&keys, "inbox", &sealed).unwrap();
        assert_eq!(*question, b"question");
        assert_eq!(
            *node_key.open(&issuer_key.seal(b"answer").unwrap()).unwrap(),
            b"answer"
        );
        assert_eq!(
            opener.open(&keys, "inbox", &sealed).err(),
            Some(Error::Replayed)
        );
    }

    #[test]
    fn a_question_that_is_redirected_changed_or_cut_short_does_not_open() {
        let ((public, keys), opener) = (generate_key(), Opener::default());
        let (sealed, _) = seal(&public, "inbox", b"question").unwrap();
        assert_eq!(
            opener.open(&keys, "another inbox", &sealed).err(),
            Some(Error::Broken)
        );
        assert_eq!(
            opener.open(&generate_key().1, "inbox", &sealed).err(),
            Some(Error::UnknownKey)
        );
        for position in 0..sealed.len() {
            let mut changed = sealed.clone();
            changed[position] ^= 1;
            assert!(opener.open(&keys, "inbox", &changed).is_err());
            assert!(opener.open(&keys, "inbox", &sealed[..position]).is_err());
        }
        assert!(opener.open(&keys, "inbox", &sealed).is_ok());
    }

    #[test]
    fn an_answer_from_another_exchange_does_not_open() {
        let (public, _) = generate_key();
        let [(_, ours), (_, theirs)] =
            [(); 2].map(|()| seal(&public, "inbox", b"question").unwrap());
        assert_eq!(
            ours.open(&theirs.seal(b"answer").unwrap()).err(),
            Some(Error::Broken)
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::default() })]

        #[test]
        fn made_up_bytes_open_as_neither_question_nor_answer(bytes in vec(any::<u8>(), 0..80)) {
            let (public, keys) = generate_key();
            let (sealed, answer_key) = seal(&public, "inbox", b"question").unwrap();
            let to_our_key = [&sealed[..KEY_LEN], &bytes].concat();
            prop_assert!(Opener::default().open(&keys, "inbox", &to_our_key).is_err());
            prop_assert!(answer_key.open(&bytes).is_err());
        }
    }
}
