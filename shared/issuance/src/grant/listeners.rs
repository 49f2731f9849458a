//! Holds the addresses of a workload's listeners against its class.

use keyrail_volume::{ObjectName, address::Address, scope::Scope};

use super::{ClassRules, Denial, not_allowed};
use crate::{
    listener,
    policy::Unlisted,
    request::{Facts, NameRequest, Workload},
};

/// Those that are not refused outright, and that need the class's consent.
pub(super) fn unlisted<'a>(
    namespace: &'a ObjectName,
    request: &'a NameRequest<'_>,
    class: &'a ClassRules<'_>,
    facts: &'a Facts<'_>,
) -> impl Iterator<Item = Unlisted> {
    listener_addresses(request, class, facts)
        .filter(|address| listener_fault(address, namespace, class, facts).is_none())
        .filter_map(|address| unlisted_address(address, namespace, class, facts))
}

fn unlisted_address(
    address: &Address,
    namespace: &ObjectName,
    class: &ClassRules<'_>,
    facts: &Facts<'_>,
) -> Option<Unlisted> {
    let hazard = listener::hazard(address, namespace, facts)?;
    let cause = format_args!(
        "the listener's address {address} {hazard}, and would be open to every namespace that may use the class"
    );
    Some(Unlisted::new(
        cause,
        class.policy.to_list(address, namespace)?,
    ))
}

/// The listeners' addresses that the backend would vouch for.
fn listener_addresses<'a>(
    request: &'a NameRequest<'_>,
    class: &'a ClassRules<'_>,
    facts: &'a Facts<'_>,
) -> impl Iterator<Item = &'a Address> {
    let is_asked = |volume: &ObjectName| {
        request
            .scopes
            .contains(&Scope::ListenerVolume(volume.clone()))
    };
    let listeners = facts.listeners.iter();
    listeners
        .filter(move |(volume, _)| class.vouches_for_names && is_asked(volume))
        .flat_map(|(_, addresses)| addresses)
}

/// Why a listener's address is refused outright.
fn listener_fault(
    address: &Address,
    namespace: &ObjectName,
    class: &ClassRules<'_>,
    facts: &Facts<'_>,
) -> Option<String> {
    if matches!(address, Address::Uri(_)) {
        Some("is no host name or IP address".to_owned())
    } else if address.is_service_outside(namespace, facts.domain) {
        Some("is a name in another namespace, whose keys this Pod may not have".to_owned())
    } else if !listener::can_be_listed(address)
        && unlisted_address(address, namespace, class, facts).is_some()
    {
        Some("is no host name, and no wildcard within one domain".to_owned())
    } else {
        (!class.policy.allows_listener(address, namespace)).then(|| {
            format!(
                "is outside policy.listenerNames of SecretClass {}",
                class.name
            )
        })
    }
}

pub(super) fn check(
    workload: &Workload<'_>,
    request: &NameRequest<'_>,
    class: &ClassRules<'_>,
    facts: &Facts<'_>,
) -> Result<(), Denial> {
    listener_addresses(request, class, facts).try_for_each(|address| {
        match listener_fault(address, &workload.pod.namespace, class, facts) {
            Some(fault) => Err(not_allowed(format!(
                "{address} {fault}: correct the listener's address"
            ))),
            None => Ok(()),
        }
    })
}
