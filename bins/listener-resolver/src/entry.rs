//! One PodListeners object, reduced to addresses.

use std::collections::BTreeMap;

use keyrail_api::listeners::{AddressType, Ingress, PodListenersSpec};
use keyrail_volume::{
    ObjectName,
    address::{Address, ListenerAddresses},
};

pub enum Entry {
    /// The volumes whose addresses are known. `None` for one with an address that no certificate can hold.
    Volumes(BTreeMap<String, Option<Vec<Address>>>),
    Unreadable,
}

/// Completes "PodListeners x …". Every node can overhear it, so it quotes no address.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("has no addresses for {0} yet: check listener-operator and the Listener's status")]
    NotYet(ObjectName),
    #[error(
        "has an address for {0} that is not a valid IP address or host name: check the Listener's status"
    )]
    BadAddress(ObjectName),
    #[error("cannot be read: check that listener-operator is a supported release")]
    Unreadable,
}

impl From<PodListenersSpec> for Entry {
    fn from(spec: PodListenersSpec) -> Self {
        let known = spec
            .listeners
            .into_iter()
            .filter_map(|(volume, listener)| Some((volume, listener.ingress_addresses?)));
        Self::Volumes(
            known
                .map(|(volume, ingresses)| (volume, ingresses.iter().map(address).collect()))
                .collect(),
        )
    }
}

fn address(ingress: &Ingress) -> Option<Address> {
    match ingress.address_type {
        AddressType::Hostname => Address::host_name(&ingress.address),
        AddressType::Ip => ingress.address.trim().parse().ok().map(Address::Ip),
    }
}

impl Entry {
    /// The addresses of all of `volumes`, or of none.
    pub fn addresses(&self, volumes: &[ObjectName]) -> Result<ListenerAddresses, Fault> {
        let Self::Volumes(known) = self else {
            return Err(Fault::Unreadable);
        };
        let of = |volume: &ObjectName| match known.get(volume.as_str()) {
            Some(Some(addresses)) => Ok((volume.clone(), addresses.clone())),
            Some(None) => Err(Fault::BadAddress(volume.clone())),
            None => Err(Fault::NotYet(volume.clone())),
        };
        volumes.iter().map(of).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn name(text: &str) -> ObjectName {
        text.parse().unwrap()
    }

    fn addresses(volumes: &[&str]) -> Result<Vec<Address>, Fault> {
        let ingress = |kind, address| json!({"addressType": kind, "address": address, "ports": {}});
        let spec = json!({"listeners": {
            "both": {"scope": "Cluster", "ingressAddresses": [ingress("Hostname", "a.test."), ingress("IP", "fd00::1")]},
            "empty": {"scope": "Cluster", "ingressAddresses": []},
            "pending": {"scope": "Node"},
            "bad": {"scope": "Node", "ingressAddresses": [ingress("IP", "192.0.2.1"), ingress("IP", "a.test")]},
        }});
        let entry = Entry::from(serde_json::from_value::<PodListenersSpec>(spec).unwrap());
        let volumes: Vec<_> = volumes.iter().copied().map(name).collect();
        entry
            .addresses(&volumes)
            .map(|addresses| addresses.into_values().flatten().collect())
    }

    #[test]
    fn an_empty_list_is_an_answer() {
        let both = vec![
            Address::Dns("a.test".into()),
            Address::Ip("fd00::1".parse().unwrap()),
        ];
        assert_eq!(addresses(&["both", "empty"]), Ok(both));
    }

    #[test]
    fn a_pod_never_gets_only_some_of_its_addresses() {
        assert_eq!(
            addresses(&["both", "pending"]),
            Err(Fault::NotYet(name("pending")))
        );
        assert_eq!(
            addresses(&["both", "absent"]),
            Err(Fault::NotYet(name("absent")))
        );
        assert_eq!(
            addresses(&["both", "bad"]),
            Err(Fault::BadAddress(name("bad")))
        );
    }
}
