//! The Secret that keeps the passwords of Active Directory users, in secret-operator's layout.
//!
//! A password is saved before its user is created. So a crash at any point leaves either no user,
//! or one whose password is known.

use std::collections::BTreeMap;

use k8s_openapi::{ByteString, api::core::v1::Secret};
use keyrail_kerberos::{Password, Principal};
use keyrail_kube::{CallError, Key, call, save};
use keyrail_messages::keytabs::Account;
use keyrail_volume::{Notice, Reason};
use kube::{Api, Client};

use crate::watches::ObjectData;

const LONGEST_KEY: usize = 253;

/// A Secret's key cannot hold the colons of an IPv6 address, or a `$`.
fn key(principal: &Principal) -> String {
    principal.shortened(
        &principal
            .to_string()
            .replace(['/', '@'], "__")
            .replace([':', '$'], "-"),
        LONGEST_KEY,
    )
}

/// The accounts, or `None` if one of them has no password yet.
pub fn find(
    saved: &BTreeMap<String, Vec<u8>>,
    principals: &[Principal],
) -> Option<Result<Vec<Account>, Notice>> {
    let account = |principal: &Principal| {
        let key = key(principal);
        let text = String::from_utf8(saved.get(&key)?.clone()).map_err(|_| {
            let cause = format_args!(
                "key {key} of the class's passwordCacheSecret is not text: store the password"
            );
            Notice::new(Reason::WaitingForSecret, cause)
        });
        Some(text.map(|text| Account {
            principal: principal.clone(),
            password: Some(text.into()),
        }))
    };
    principals.iter().map(account).collect()
}

/// Generates and saves the missing passwords. The write names the version that was read, so none is
/// ever replaced.
pub async fn provide(
    client: &Client,
    cache: &Key,
    principals: &[Principal],
) -> Result<Vec<Account>, Notice> {
    let contended = || {
        Notice::new(
            Reason::WaitingForKdc,
            format_args!("waiting to save passwords in Secret {cache}"),
        )
    };
    let failed = |error: CallError| match error.is_conflict() {
        true => contended(),
        false => Notice::new(
            Reason::KerberosFailed,
            format_args!("cannot save passwords in Secret {cache}: {error}"),
        ),
    };
    let api = Api::<Secret>::namespaced(client.clone(), &cache.namespace);
    let mut secret = call(api.get(&cache.name)).await.map_err(failed)?;
    let data = secret.data.get_or_insert_default();
    let missing: Vec<_> = principals
        .iter()
        .map(key)
        .filter(|key| !data.contains_key(key))
        .collect();
    for key in &missing {
        let password =
            Password::generate().map_err(|error| Notice::new(Reason::KeyrailUnavailable, error))?;
        data.insert(key.clone(), ByteString(password.expose().into()));
    }
    if !missing.is_empty() {
        secret = save(&api, &secret).await.map_err(failed)?;
    }
    find(&ObjectData::from(secret).data, principals).ok_or_else(contended)?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_secret_operators_and_always_fit_a_secret() {
        let key = |host: &str| {
            key(&Principal::of_service("HTTP", host, &"R.TEST".parse().unwrap()).unwrap())
        };
        assert_eq!(key("web.ns.svc"), "HTTP__web.ns.svc__R.TEST");
        assert_eq!(key("2001:db8::1"), "HTTP__2001-db8--1__R.TEST");
        let [one, other] = ["1", "2"].map(|end| key(&("a".repeat(250) + end)));
        assert!(one != other && one.len() == LONGEST_KEY);
    }
}
