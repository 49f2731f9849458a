//! Name constraints, as in RFC 5280, section 4.2.1.10.

use std::net::IpAddr;

use keyrail_volume::address::Address;
use x509_parser::prelude::{GeneralName, GeneralSubtree, NameConstraints};

use crate::Certificate;

fn check(ca: &Certificate, permit: impl Fn(&NameConstraints<'_>) -> bool) -> bool {
    let Ok(parsed) = ca.parsed() else { return true };
    parsed
        .name_constraints()
        .ok()
        .flatten()
        .is_none_or(|constraints| permit(constraints.value))
}

pub fn permit_name(ca: &Certificate, name: &Address) -> bool {
    let verdicts = |subtrees: &Option<Vec<GeneralSubtree<'_>>>| -> Vec<bool> {
        subtrees
            .iter()
            .flatten()
            .filter_map(|subtree| contains(&subtree.base, name))
            .collect()
    };
    check(ca, |constraints| {
        let (permitted, excluded) = (
            verdicts(&constraints.permitted_subtrees),
            verdicts(&constraints.excluded_subtrees),
        );
        (permitted.is_empty() || permitted.contains(&true)) && !excluded.contains(&true)
    })
}

pub fn permit_any_subject(ca: &Certificate) -> bool {
    let is_for_subjects =
        |subtree: &GeneralSubtree<'_>| matches!(subtree.base, GeneralName::DirectoryName(_));
    check(ca, |constraints| {
        !constraints
            .permitted_subtrees
            .iter()
            .flatten()
            .any(is_for_subjects)
    })
}

/// `None` when the subtree is about another kind of name.
fn contains(subtree: &GeneralName<'_>, name: &Address) -> Option<bool> {
    Some(match (subtree, name) {
        (GeneralName::DNSName(domain), Address::Dns(name)) => {
            domain.is_empty() || is_named(name, domain) || is_named(name, &format!(".{domain}"))
        }
        (GeneralName::URI(domain), Address::Uri(uri)) => {
            is_named(uri.split('/').nth(2).unwrap_or_default(), domain)
        }
        (GeneralName::IPAddress(range), Address::Ip(IpAddr::V4(ip))) => {
            is_in_range(&ip.octets(), range)
        }
        (GeneralName::IPAddress(range), Address::Ip(IpAddr::V6(ip))) => {
            is_in_range(&ip.octets(), range)
        }
        _ => return None,
    })
}

/// A pattern with a leading dot means any host below it.
fn is_named(host: &str, pattern: &str) -> bool {
    let (host, pattern) = (host.to_ascii_lowercase(), pattern.to_ascii_lowercase());
    if pattern.starts_with('.') {
        host.ends_with(&pattern)
    } else {
        host == pattern
    }
}

/// A range is an address and a mask of the same length.
fn is_in_range(ip: &[u8], range: &[u8]) -> bool {
    let (network, mask) = range.split_at(range.len() / 2);
    network.len() == ip.len()
        && ip
            .iter()
            .zip(network)
            .zip(mask)
            .all(|((ip, network), mask)| ip & mask == network & mask)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::default() })]

        #[test]
        fn a_range_holds_what_shares_its_prefix_and_a_damaged_one_nothing(ip: u32, flipped in 0..32u32, prefix in 0..=32u32, cut in 0..8usize) {
            let mask = u32::MAX.checked_shl(32 - prefix).unwrap_or(0);
            let range = [(ip ^ (1 << flipped)).to_be_bytes(), mask.to_be_bytes()].concat();
            prop_assert_eq!(is_in_range(&ip.to_be_bytes(), &range), flipped < 32 - prefix);
            prop_assert!(!is_in_range(&ip.to_be_bytes(), &range[..cut]));
        }
    }
}
