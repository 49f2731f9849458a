use std::time::Duration;

use keyrail_pki::KeyType;
use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::Bundle;

const NOW: Timestamp = Timestamp::constant(1000, 0);
const ID: &str = "spiffe://ours.example/ns/shop/sa/web";

fn key(key_type: KeyType) -> SigningKey {
    SigningKey::new(&PrivateKey::generate(key_type).unwrap()).unwrap()
}

fn trusting(keys: &[(&str, &SigningKey)]) -> Bundles {
    let bundle = |key: &SigningKey| Bundle {
        jwt_authorities: vec![key.public.clone()],
        ..Bundle::default()
    };
    keys.iter()
        .map(|(domain, key)| (domain.parse().unwrap(), bundle(key)))
        .collect()
}

fn claims() -> Claims {
    Claims {
        sub: ID.parse().unwrap(),
        aud: vec!["db".to_owned(), "api".to_owned()].try_into().unwrap(),
        iat: NOW,
        exp: NOW + Duration::from_secs(300),
        iss: None,
        jti: "1".to_owned(),
    }
}

fn part(token: &str, number: usize) -> Value {
    let encoded = token.split('.').nth(number).unwrap();
    serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(encoded).unwrap()).unwrap()
}

#[test]
fn a_token_has_only_what_the_standard_allows_and_validates() {
    for (key_type, algorithm) in [(KeyType::P256, "ES256"), (KeyType::Rsa2048, "RS256")] {
        let key = key(key_type);
        let token = key.sign(&claims()).unwrap();
        let header = json!({"typ": "JWT", "alg": algorithm, "kid": key.public.id()});
        let said = json!({"sub": ID, "aud": ["api", "db"], "iat": 1000, "exp": 1300, "jti": "1"});
        assert_eq!([part(&token, 0), part(&token, 1)], [header, said.clone()]);

        let bundles = trusting(&[("ours.example", &key)]);
        let (id, claims) = validate(&token, "db", &bundles, NOW).unwrap();
        assert_eq!((id.to_string(), json!(claims)), (ID.to_owned(), said));
    }
}

#[test]
fn each_fault_of_the_claims_is_named() {
    let (ours, theirs) = (key(KeyType::P256), key(KeyType::P256));
    let bundles = trusting(&[("ours.example", &ours), ("theirs.example", &theirs)]);
    for (key, claim, value, expected) in [
        (&ours, "aud", json!("db"), Ok(())),
        (&ours, "nbf", json!(1030), Ok(())),
        (&theirs, "sub", json!("spiffe://theirs.example/a"), Ok(())),
        // A federated domain must not speak for ours.
        (&theirs, "sub", json!(ID), Err(BadToken::UnknownKey)),
        (
            &ours,
            "sub",
            json!("spiffe://other.example/a"),
            Err(BadToken::UnknownDomain),
        ),
        (&ours, "sub", json!("web"), Err(BadToken::Malformed)),
        (&ours, "aud", json!(["api"]), Err(BadToken::Audience)),
        (&ours, "aud", json!([]), Err(BadToken::Audience)),
        (&ours, "aud", json!(null), Err(BadToken::Malformed)),
        (&ours, "exp", json!(1000), Err(BadToken::Expired)),
        (&ours, "exp", json!(null), Err(BadToken::Malformed)),
        (&ours, "nbf", json!(1100), Err(BadToken::Early)),
    ] {
        let (mut claims, mut header) = (json!(claims()), Header::new(key.algorithm));
        (claims[claim], header.kid) = (value, Some(key.public.kid.clone()));
        let token = jsonwebtoken::encode(&header, &claims, &key.private).unwrap();
        assert_eq!(
            validate(&token, "db", &bundles, NOW).map(drop),
            expected,
            "{claims}"
        );
    }
}

#[test]
fn a_token_cannot_choose_how_it_is_checked() {
    let key = key(KeyType::P256);
    let (token, bundles) = (
        key.sign(&claims()).unwrap(),
        trusting(&[("ours.example", &key)]),
    );
    for (member, value, expected) in [
        ("alg", json!("none"), BadToken::Malformed),
        ("alg", json!("HS256"), BadToken::Algorithm),
        ("alg", json!("RS256"), BadToken::Algorithm),
        ("typ", json!("wit+jwt"), BadToken::Malformed),
        ("crit", json!(["b64"]), BadToken::Malformed),
        ("typ", json!("JOSE"), BadToken::Signature),
    ] {
        let mut header = part(&token, 0);
        header[member] = value;
        let (_, rest) = token.split_once('.').unwrap();
        let changed = format!(
            "{}.{rest}",
            BASE64_URL_SAFE_NO_PAD.encode(header.to_string())
        );
        assert_eq!(
            validate(&changed, "db", &bundles, NOW),
            Err(expected),
            "{header}"
        );
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn no_changed_token_is_valid(at: prop::sample::Index, other: char) {
        let key = key(KeyType::P256);
        let token = key.sign(&claims()).unwrap();
        let (mut changed, at) = (token.clone(), at.index(token.len()));
        changed.replace_range(at..=at, &other.to_string());
        let outcome = validate(&changed, "db", &trusting(&[("ours.example", &key)]), NOW);
        prop_assert_eq!(outcome.is_ok(), changed == token);
    }
}
