//! The kustomizations and the chart, rendered without a cluster.
#![cfg(test)]

mod chart;
mod equality;
mod kustomize;

use std::fs;

/// Every component but `signer-only`, which removes what most others change. They are in an order
/// that the manual allows.
fn components() -> Vec<String> {
    let entries = fs::read_dir("../deploy/kustomize/components").unwrap();
    let mut names: Vec<_> = entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .filter(|name| name != "signer-only")
        .collect();
    let last = [
        "secret-sync",
        "kubelet-dir",
        "existing-nats",
        "small",
        "autoscaling",
        "trusted-nodes",
    ];
    names.sort_by_key(|name| (last.iter().position(|it| it == name), name.clone()));
    names
}

/// `host-network` as the chart's values spell it: `hostNetwork`.
fn camel_case(name: &str) -> String {
    let mut words = name.split('-');
    let first = words.next().unwrap().to_owned();
    words.fold(first, |all, word| {
        all + &word[..1].to_uppercase() + &word[1..]
    })
}
