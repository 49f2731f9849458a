//! Writes PKCS#12 (RFC 7292) as Java and OpenSSL 3 both read it.
//!
//! Existing crates use random salts and name every entry. A TrustStore needs equal bytes from equal
//! input, and Stackable's products need the aliases `1`, `2`, … that Java gives to entries with no
//! name.

use std::num::NonZeroU32;

use aws_lc_rs::{
    cipher::{AES_256, EncryptionContext, PaddedBlockEncryptingKey, UnboundCipherKey},
    digest::{SHA256, digest},
    error::Unspecified,
    hmac, pbkdf2, rand,
};
use yasna::{DERWriter, DERWriterSeq, Tag, construct_der};
use zeroize::Zeroizing;

use crate::{Certificate, Error, PrivateKey, leaf::write_oid};

/// OpenSSL's default. The stores lie next to their password, so more would only slow a mount.
const ROUNDS: NonZeroU32 = NonZeroU32::new(2048).unwrap();
const MAC_SALT: [u8; 16] = [0; 16];

mod oid {
    pub const DATA: &[u64] = &[1, 2, 840, 113_549, 1, 7, 1];
    pub const SHROUDED_KEY_BAG: &[u64] = &[1, 2, 840, 113_549, 1, 12, 10, 1, 2];
    pub const CERT_BAG: &[u64] = &[1, 2, 840, 113_549, 1, 12, 10, 1, 3];
    pub const X509_CERTIFICATE: &[u64] = &[1, 2, 840, 113_549, 1, 9, 22, 1];
    pub const LOCAL_KEY_ID: &[u64] = &[1, 2, 840, 113_549, 1, 9, 21];
    pub const JAVA_TRUSTED_FOR: &[u64] = &[2, 16, 840, 1, 113_894, 746_875, 1, 1];
    pub const ANY_PURPOSE: &[u64] = &[2, 5, 29, 37, 0];
    pub const PBES2: &[u64] = &[1, 2, 840, 113_549, 1, 5, 13];
    pub const PBKDF2: &[u64] = &[1, 2, 840, 113_549, 1, 5, 12];
    pub const HMAC_SHA256: &[u64] = &[1, 2, 840, 113_549, 2, 9];
    pub const AES_256_CBC: &[u64] = &[2, 16, 840, 1, 101, 3, 4, 1, 42];
    pub const SHA256: &[u64] = &[2, 16, 840, 1, 101, 3, 4, 2, 1];
}

/// One trusted entry for each root. Certificates are not encrypted, so Java sees them even with no
/// password.
pub fn truststore(roots: &[Certificate], password: &str) -> Vec<u8> {
    let trusted = attribute(oid::JAVA_TRUSTED_FOR, |der| {
        write_oid(der, oid::ANY_PURPOSE)
    });
    store(
        roots
            .iter()
            .map(|root| certificate_bag(root, Some(&trusted)))
            .collect(),
        password,
    )
}

/// One key entry. `certificates` are its chain, starting with its own.
pub fn keystore(
    key: &PrivateKey,
    certificates: &[&Certificate],
    password: &str,
) -> Result<Vec<u8>, Error> {
    let identifier = key.public_key().identifier()?;
    let pairing = attribute(oid::LOCAL_KEY_ID, |der| der.write_bytes(&identifier));
    let shrouded = shroud(key.pair().serialized_der(), password)
        .map_err(|_| Error::Crypto("cannot encrypt the key".into()))?;
    let certificates = certificates
        .iter()
        .enumerate()
        .map(|(position, it)| certificate_bag(it, (position == 0).then_some(&pairing)));
    Ok(store(
        [bag(oid::SHROUDED_KEY_BAG, &shrouded, Some(&pairing))]
            .into_iter()
            .chain(certificates)
            .collect(),
        password,
    ))
}

fn store(bags: Vec<Vec<u8>>, password: &str) -> Vec<u8> {
    let contents = construct_der(|der| {
        der.write_sequence(|der| bags.iter().for_each(|bag| der.next().write_der(bag)))
    });
    let safe = construct_der(|der| {
        der.write_sequence(|der| write_typed_bytes(der.next(), oid::DATA, &contents))
    });
    let mac = hmac::sign(&mac_key(password), &safe);
    construct_der(|der| {
        der.write_sequence(|der| {
            der.next().write_u8(3);
            write_typed_bytes(der.next(), oid::DATA, &safe);
            der.next().write_sequence(|der| {
                der.next().write_sequence(|der| {
                    write_typed(der.next(), oid::SHA256, |der| der.next().write_null());
                    der.next().write_bytes(mac.as_ref());
                });
                der.next().write_bytes(&MAC_SALT);
                der.next().write_u32(ROUNDS.get());
            });
        });
    })
}

/// The derivation of appendix B, for a key as long as one digest.
fn mac_key(password: &str) -> hmac::Key {
    const BLOCK: usize = 64;
    const FOR_A_MAC: [u8; BLOCK] = [3; BLOCK];
    let password = Zeroizing::new(
        password
            .encode_utf16()
            .chain([0])
            .flat_map(u16::to_be_bytes)
            .collect::<Vec<_>>(),
    );
    let fill = |bytes: &[u8]| {
        bytes
            .iter()
            .copied()
            .cycle()
            .take(bytes.len().next_multiple_of(BLOCK))
            .collect::<Vec<_>>()
    };
    let first = digest(
        &SHA256,
        &Zeroizing::new([FOR_A_MAC.to_vec(), fill(&MAC_SALT), fill(&password)].concat()),
    );
    hmac::Key::new(
        hmac::HMAC_SHA256,
        (1..ROUNDS.get())
            .fold(first, |last, _| digest(&SHA256, last.as_ref()))
            .as_ref(),
    )
}

/// An EncryptedPrivateKeyInfo with PBES2.
fn shroud(pkcs8: &[u8], password: &str) -> Result<Vec<u8>, Unspecified> {
    let (mut salt, mut iv, mut key) = ([0; 16], [0; 16], Zeroizing::new([0; 32]));
    rand::fill(&mut salt).and(rand::fill(&mut iv))?;
    pbkdf2::derive(
        pbkdf2::PBKDF2_HMAC_SHA256,
        ROUNDS,
        &salt,
        password.as_bytes(),
        key.as_mut(),
    );
    let mut encrypted = Vec::with_capacity(pkcs8.len() + iv.len());
    encrypted.extend(pkcs8);
    PaddedBlockEncryptingKey::cbc_pkcs7(UnboundCipherKey::new(&AES_256, key.as_ref())?)?
        .less_safe_encrypt(&mut encrypted, EncryptionContext::Iv128(iv.into()))?;
    let derivation = |der: &mut DERWriterSeq<'_>| {
        der.next().write_bytes(&salt);
        der.next().write_u32(ROUNDS.get());
        write_typed(der.next(), oid::HMAC_SHA256, |der| der.next().write_null());
    };
    let scheme = |der: &mut DERWriterSeq<'_>| {
        write_typed(der.next(), oid::PBKDF2, |der| {
            der.next().write_sequence(derivation)
        });
        write_typed(der.next(), oid::AES_256_CBC, |der| {
            der.next().write_bytes(&iv)
        });
    };
    Ok(construct_der(|der| {
        der.write_sequence(|der| {
            write_typed(der.next(), oid::PBES2, |der| {
                der.next().write_sequence(scheme)
            });
            der.next().write_bytes(&encrypted);
        });
    }))
}

fn certificate_bag(certificate: &Certificate, attribute: Option<&Vec<u8>>) -> Vec<u8> {
    bag(
        oid::CERT_BAG,
        &construct_der(|der| write_typed_bytes(der, oid::X509_CERTIFICATE, certificate.der())),
        attribute,
    )
}

fn bag(kind: &[u64], value: &[u8], attribute: Option<&Vec<u8>>) -> Vec<u8> {
    construct_der(|der| {
        write_typed(der, kind, |der| {
            der.next()
                .write_tagged(Tag::context(0), |der| der.write_der(value));
            if let Some(attribute) = attribute {
                der.next()
                    .write_set_of(|der| der.next().write_der(attribute));
            }
        });
    })
}

fn attribute(kind: &[u64], value: impl FnOnce(DERWriter<'_>)) -> Vec<u8> {
    construct_der(|der| {
        write_typed(der, kind, |der| {
            der.next().write_set_of(|der| value(der.next()))
        })
    })
}

/// A sequence that starts with an identifier of what follows.
fn write_typed(der: DERWriter<'_>, kind: &[u64], rest: impl FnOnce(&mut DERWriterSeq<'_>)) {
    der.write_sequence(|der| {
        write_oid(der.next(), kind);
        rest(der);
    });
}

fn write_typed_bytes(der: DERWriter<'_>, kind: &[u64], bytes: &[u8]) {
    write_typed(der, kind, |der| {
        der.next()
            .write_tagged(Tag::context(0), |der| der.write_bytes(bytes))
    });
}
