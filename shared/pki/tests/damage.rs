//! Whatever is done to a stored CA, it is read or refused, and what is read can sign.
#![cfg(test)]

use std::sync::LazyLock;

use jiff::{SignedDuration, Timestamp};
use keyrail_pki::{Authority, Certificate, KeyType, Leaf, PublicKey, Usage};
use keyrail_volume::address::Address;
use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};
use secrecy::ExposeSecret;

static CA: LazyLock<Authority> = LazyLock::new(|| {
    Authority::generate(
        "ca",
        KeyType::P256,
        Timestamp::now(),
        Timestamp::now() + SignedDuration::from_hours(1),
    )
    .unwrap()
});

fn damaged(text: &str, changes: &[(Index, u8)]) -> String {
    let block = pem::parse(text).unwrap();
    let mut bytes = block.contents().to_vec();
    changes
        .iter()
        .for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
    pem::encode(&pem::Pem::new(block.tag(), bytes))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::with_cases(1500) })]

    #[test]
    fn damage_never_panics(in_certificate in vec(any::<(Index, u8)>(), 0..3), in_key in vec(any::<(Index, u8)>(), 0..2)) {
        let (certificate, public_key) = (damaged(&CA.certificate().to_pem(), &in_certificate), CA.key().public_key());
        if let Ok(read) = PublicKey::try_from(damaged(&String::from(public_key.clone()), &in_key)) {
            prop_assert!(read.key_type().is_some());
        }
        if let Ok(ca) = Authority::from_pem(certificate.as_bytes(), damaged(CA.key().to_pem().expose_secret(), &in_key).as_bytes()) {
            let (now, names) = (Timestamp::now(), [Address::Dns("a.example".to_owned())]);
            let leaf = Leaf { public_key: &public_key, common_name: "a", domain_components: &[], addresses: &names, usage: Usage::Both, now, not_after: now };
            prop_assert!(ca.permits(&names[0]));
            prop_assert!(ca.sign(&leaf).as_ref().map(Certificate::names).ok().is_none_or(|signed| signed == names));
        }
    }
}
