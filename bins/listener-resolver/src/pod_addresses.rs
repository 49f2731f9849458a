//! One PodListeners object, reduced to addresses.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use keyrail_api::listeners::{Ingress, ListenerScope, PodListener, PodListenersSpec};
use keyrail_fair::weight;
use keyrail_volume::{
    ObjectName,
    address::{Address, ListenerAddresses, MAX_NAMES},
};

/// The limit for one request. It is above a certificate's, because listeners may share addresses.
const MAX_ADDRESSES: usize = MAX_NAMES * 2;

/// The addresses of one listener. `None` if one of them is not valid in a certificate.
pub struct Addresses(Option<Vec<Address>>);

/// The addresses of each volume that has them, as they were at the mount.
pub struct PodAddresses(BTreeMap<String, (ListenerScope, Arc<Addresses>)>);

/// The message completes "PodListeners x …". Any node can see it, so it quotes no address.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum AddressError {
    #[error("has no addresses for {0} yet: check listener-operator and the Listener's status")]
    NotYet(ObjectName),
    #[error(
        "has an address for {0} that is not a valid IP address or host name: check the Listener's status"
    )]
    BadAddress(ObjectName),
    #[error(
        "has more addresses than a certificate can hold, which is {MAX_NAMES}: check the Listener's status"
    )]
    TooMany,
}

impl From<PodListenersSpec> for PodAddresses {
    fn from(spec: PodListenersSpec) -> Self {
        let of = |(volume, listener): (String, PodListener)| {
            let addresses = Addresses::of(&listener.ingress_addresses?);
            Some((volume, (listener.scope, Arc::new(addresses))))
        };
        Self(spec.listeners.into_iter().filter_map(of).collect())
    }
}

impl Addresses {
    pub fn of(ingresses: &[Ingress]) -> Self {
        Self(ingresses.iter().map(Ingress::parse).collect())
    }

    pub fn weight(&self) -> usize {
        weight::of_strings(self.0.iter().flatten().map(Address::to_string))
    }
}

impl PodAddresses {
    pub fn weight(&self) -> usize {
        weight::of_strings(self.0.keys())
            + self.0.values().map(|(_, it)| it.weight()).sum::<usize>()
    }

    /// The addresses of all of `volumes`. It fails if any volume's are missing.
    ///
    /// `current` gives those of a volume's Listener. They count unless the Pod's node decides them.
    pub fn addresses(
        &self,
        volumes: &[ObjectName],
        current: impl Fn(&ObjectName) -> Option<Arc<Addresses>>,
    ) -> Result<ListenerAddresses, AddressError> {
        let (mut all, mut count) = (ListenerAddresses::new(), 0);
        for volume in BTreeSet::from_iter(volumes) {
            let addresses = match self.0.get(volume.as_str()) {
                None => return Err(AddressError::NotYet(volume.clone())),
                Some((ListenerScope::Node, at_mount)) => at_mount.clone(),
                Some((ListenerScope::Cluster, at_mount)) => {
                    current(volume).unwrap_or_else(|| at_mount.clone())
                }
            };
            let addresses = addresses
                .0
                .as_ref()
                .ok_or_else(|| AddressError::BadAddress(volume.clone()))?;
            count += addresses.len();
            if count > MAX_ADDRESSES {
                return Err(AddressError::TooMany);
            }
            all.insert(volume.clone(), addresses.clone());
        }
        Ok(all)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn name(text: &str) -> ObjectName {
        text.parse().unwrap()
    }

    fn addresses(volumes: &[&str]) -> Result<Vec<Address>, AddressError> {
        let ingress = |kind, address| json!({"addressType": kind, "address": address, "ports": {}});
        let spec = json!({"listeners": {
            "both": {"scope": "Cluster", "ingressAddresses": [ingress("Hostname", "a.test."), ingress("IP", "fd00::1")]},
            "empty": {"scope": "Cluster", "ingressAddresses": []},
            "many": {"scope": "Node", "ingressAddresses": vec![ingress("IP", "192.0.2.1"); MAX_ADDRESSES]},
            "pending": {"scope": "Node"},
            "bad": {"scope": "Node", "ingressAddresses": [ingress("IP", "192.0.2.1"), ingress("IP", "a.test")]},
        }});
        let pod_addresses =
            PodAddresses::from(serde_json::from_value::<PodListenersSpec>(spec).unwrap());
        let volumes: Vec<_> = volumes.iter().copied().map(name).collect();
        pod_addresses
            .addresses(&volumes, |_| None)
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
            Err(AddressError::NotYet(name("pending")))
        );
        assert_eq!(
            addresses(&["both", "absent"]),
            Err(AddressError::NotYet(name("absent")))
        );
        assert_eq!(
            addresses(&["both", "bad"]),
            Err(AddressError::BadAddress(name("bad")))
        );
        assert_eq!(addresses(&["both", "many"]), Err(AddressError::TooMany));
        assert_eq!(addresses(&["many", "many"]).unwrap().len(), MAX_ADDRESSES);
    }
}
