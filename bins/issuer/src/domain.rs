//! Finds the cluster's DNS suffix in the search list that the kubelet gives every Pod.

use keyrail_volume::{BadName, address::ClusterDomain};

pub fn detect() -> Result<ClusterDomain, BadName> {
    let resolv_conf = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    in_search_list(&resolv_conf).map_or_else(|| Ok(ClusterDomain::default()), str::parse)
}

/// The list starts with `<namespace>.svc.<domain> svc.<domain> <domain>`.
fn in_search_list(resolv_conf: &str) -> Option<&str> {
    let list = resolv_conf
        .lines()
        .rev()
        .find_map(|line| line.trim_start().strip_prefix("search"))?;
    list.split_whitespace().nth(1)?.strip_prefix("svc.")
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn the_domain_is_read_only_from_a_pods_search_list() {
        for (resolv_conf, domain) in [
            (
                "search keyrail-system.svc.k8s.corp svc.k8s.corp k8s.corp corp\nnameserver 10.0.0.10",
                Some("k8s.corp"),
            ),
            (
                "search svc.svc.cluster.local svc.cluster.local cluster.local",
                Some("cluster.local"),
            ),
            ("search example.com corp", None),
            ("", None),
        ] {
            assert_eq!(in_search_list(resolv_conf), domain, "{resolv_conf}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::default() })]

        #[test]
        fn a_pods_search_list_is_found_among_other_lines(domain in "[a-z.]{1,12}", other in "[a-r #é\n]{0,20}") {
            let resolv_conf = format!("{other}\nsearch a.svc.{domain} svc.{domain} {domain}\r\n{other}");
            prop_assert_eq!(in_search_list(&resolv_conf), Some(&*domain));
        }
    }
}
