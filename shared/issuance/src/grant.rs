//! The one decision that all security rests on: which names a workload may have.

mod listeners;
pub(crate) mod requested;

use std::collections::HashSet;

use keyrail_volume::{
    Notice, ObjectName, Reason,
    address::{Address, ClusterDomain, MAX_NAMES, NameInputs},
    keys,
    options::Subject,
    scope::Scope,
};

use crate::{
    identity::{self, CertificateDefaults},
    policy::{Policy, Unlisted},
    request::{Facts, NameRequest, Workload},
    selector::Labels,
};

/// What a class allows, and what its backend does with names.
#[derive(Clone, Copy, Debug)]
pub struct ClassRules<'a> {
    /// The SecretClass's name.
    pub name: &'a ObjectName,
    /// Its policy.
    pub policy: &'a Policy,
    /// The labels of the workload's namespace, for the policy's selector. `None` if they are not known.
    pub namespace_labels: Option<&'a Labels>,
    /// Whether the scope `pod` includes the Pod's IP addresses.
    pub names_pod_ips: bool,
    /// Whether the backend puts names in what it makes. False for one that only copies Secrets,
    /// whose grants have no names.
    pub vouches_for_names: bool,
    /// `None` if the backend makes no certificates. Its grants then have no subject and no short
    /// names: a Kerberos principal for `localhost` would be every tenant's.
    pub certificates: Option<CertificateDefaults>,
}

/// Why there is no grant.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Denial {
    /// The class does not list the namespace, or a name. An administrator can add it while the Pod
    /// waits.
    #[error("{0}")]
    Unlisted(Notice),
    /// The workload asks for a name that it may not have.
    #[error("{0}")]
    Names(Notice),
}

/// Proof that a workload has passed a class's policy, with the names that it may have.
///
/// Only [`entitle`] and [`entitle_request`](crate::entitle_request) make one, and afterwards it can
/// only lose names.
#[derive(Debug)]
pub struct Grant {
    class: ObjectName,
    domain: ClusterDomain,
    addresses: Vec<Address>,
    /// Those of `addresses` that a limit removes with a warning, and not with an error.
    optional: HashSet<Address>,
    is_vouched_for: bool,
    common_name: Option<String>,
    domain_components: Vec<String>,
    warnings: Vec<Notice>,
}

/// Decides which names `workload` may have from `class`.
pub fn entitle(
    workload: &Workload<'_>,
    request: &NameRequest<'_>,
    class: &ClassRules<'_>,
    facts: &Facts<'_>,
) -> Result<Grant, Denial> {
    let extra_names = allowed_extra_names(workload, request, class)?;
    listeners::check(workload, request, class, facts)?;
    if let Some(unlisted) = unlisted_names(workload, request, class, facts).next() {
        return Err(class.deny(unlisted));
    }
    let inputs = NameInputs {
        pod: workload.pod,
        subdomain: workload.subdomain,
        pod_ips: if class.names_pod_ips {
            workload.ips
        } else {
            &[]
        },
        node: facts.node,
        node_ips: facts.node_ips,
        listeners: facts.listeners,
        domain: facts.domain,
    };
    let mut addresses = inputs.addresses(request.scopes);
    if request.scopes.contains(&Scope::Pod) && class.certificates.is_some() {
        addresses.extend(identity::host_name(workload, facts.domain));
    }
    let short_names = short_names(&addresses, workload, request, class, facts);
    addresses.extend(extra_names);
    let mut seen = HashSet::new();
    addresses.retain(|name| seen.insert(name.folded()));
    let mut optional: HashSet<_> = workload.ips.iter().copied().map(Address::Ip).collect();
    for name in short_names
        .into_iter()
        .filter(|name| seen.insert(name.folded()))
    {
        optional.insert(name.clone());
        addresses.push(name);
    }
    // An early bound on the work below. It leaves room for names that `narrow` may still remove.
    check_count(addresses.len(), MAX_NAMES + optional.len())?;

    let subject = class
        .certificates
        .map(|it| request.subject.unwrap_or(it.subject));
    let (common_name, shortened) = (subject == Some(Subject::ServiceAccount))
        .then(|| identity::common_name(workload))
        .unzip();
    let mut grant = Grant {
        class: class.name.clone(),
        domain: facts.domain.clone(),
        addresses,
        optional,
        is_vouched_for: class.vouches_for_names,
        common_name,
        domain_components: if request.domain_components {
            inputs.domain_components()
        } else {
            Vec::new()
        },
        warnings: shortened
            .flatten()
            .into_iter()
            .chain(ignored_options(request, class))
            .collect(),
    };
    let ranges = format!("policy.ipRanges of SecretClass {}", class.name);
    if let Err(name) = grant.narrow(|name| class.policy.allows(name), &ranges, "add them there") {
        return Err(not_allowed(format!(
            "{name} is outside {ranges}: remove the scope that asks for it"
        )));
    }
    check_count(grant.addresses.len(), MAX_NAMES)?;
    Ok(grant)
}

/// The part of [`entitle`] that needs no facts. Call it first, so that a request that must fail
/// causes no look-ups.
pub fn screen(
    workload: &Workload<'_>,
    request: &NameRequest<'_>,
    class: &ClassRules<'_>,
) -> Result<(), Denial> {
    allowed_extra_names(workload, request, class).map(drop)
}

/// Whether [`entitle`] gives a grant whatever the facts are.
pub fn is_certain(
    workload: &Workload<'_>,
    request: &NameRequest<'_>,
    class: &ClassRules<'_>,
) -> bool {
    let depends_on_facts = |scope: &Scope| match scope {
        Scope::ListenerVolume(_) => true,
        Scope::Node => class.policy.limits_addresses(),
        Scope::Pod | Scope::Service(_) => false,
    };
    screen(workload, request, class).is_ok() && !request.scopes.iter().any(depends_on_facts)
}

/// Every name for which [`entitle`] has the workload wait until its class lists it.
pub fn unlisted_names<'a>(
    workload: &'a Workload<'_>,
    request: &'a NameRequest<'_>,
    class: &'a ClassRules<'_>,
    facts: &'a Facts<'_>,
) -> impl Iterator<Item = Unlisted> {
    let of_listeners = listeners::unlisted(&workload.pod.namespace, request, class, facts);
    node_address(workload, request, class)
        .into_iter()
        .chain(of_listeners)
}

/// On the host's network, the scope `pod` gives what the scope `node` does.
fn node_address(
    workload: &Workload<'_>,
    request: &NameRequest<'_>,
    class: &ClassRules<'_>,
) -> Option<Unlisted> {
    let gets_it = workload.is_on_host_network
        && class.names_pod_ips
        && class.vouches_for_names
        && request.scopes.contains(&Scope::Pod);
    let cause =
        "with hostNetwork, the scope pod gives the node's address, and so counts as the scope node";
    let addition = gets_it.then(|| class.policy.to_allow_node_scope())??;
    Some(Unlisted::new(cause, addition))
}

impl ClassRules<'_> {
    fn deny(&self, unlisted: Unlisted) -> Denial {
        Denial::Unlisted(unlisted.notice(self.name))
    }
}

fn allowed_extra_names(
    workload: &Workload<'_>,
    request: &NameRequest<'_>,
    class: &ClassRules<'_>,
) -> Result<Vec<Address>, Denial> {
    let ClassRules { name, policy, .. } = class;
    policy
        .admit(name, &workload.pod.namespace, class.namespace_labels)
        .map_err(|unlisted| class.deny(unlisted))?;
    let scopes = policy.check_scopes(name, request.scopes);
    let names = scopes
        .and_then(|()| policy.names_beyond_scopes(name, request, workload))
        .map_err(|it| Denial::Names(it.into()))?;
    node_address(workload, request, class).map_or(Ok(names), |it| Err(class.deny(it)))
}

fn short_names(
    names: &[Address],
    workload: &Workload<'_>,
    request: &NameRequest<'_>,
    class: &ClassRules<'_>,
    facts: &Facts<'_>,
) -> Vec<Address> {
    if !class
        .certificates
        .is_some_and(|it| request.short_names.unwrap_or(it.short_names))
    {
        return Vec::new();
    }
    let mut short = identity::without_domain(names, workload, facts.domain);
    if class.policy.allows_unqualified_names() {
        short.extend(identity::unqualified(request.scopes, workload));
    }
    short
}

fn ignored_options(request: &NameRequest<'_>, class: &ClassRules<'_>) -> Option<Notice> {
    let is_asked =
        request.subject == Some(Subject::ServiceAccount) || request.short_names == Some(true);
    (is_asked && class.certificates.is_none()).then(|| {
        let (subject, short_names, class) = (keys::SUBJECT, keys::SHORT_NAMES, class.name);
        let message = format_args!(
            "options {subject} and {short_names} are ignored, since SecretClass {class} signs no certificates: remove them"
        );
        Notice::new(Reason::SuspiciousOption, message)
    })
}

fn check_count(names: usize, most: usize) -> Result<(), Denial> {
    if names <= most {
        return Ok(());
    }
    let cause = format_args!(
        "its scopes come to {names} names, and the most is {MAX_NAMES}: spread them over several volumes"
    );
    Err(Denial::Names(Notice::new(Reason::InvalidOption, cause)))
}

fn not_allowed(message: String) -> Denial {
    Denial::Names(Notice::new(Reason::NotAllowed, message))
}

impl Grant {
    /// The class whose policy it has passed.
    pub fn class(&self) -> &ObjectName {
        &self.class
    }

    /// The cluster's DNS suffix, which its Service names end in.
    pub fn domain(&self) -> &ClusterDomain {
        &self.domain
    }

    /// The names that a certificate or keytab may have, each once, in the order of the scopes.
    pub fn names(&self) -> &[Address] {
        if self.is_vouched_for {
            &self.addresses
        } else {
            &[]
        }
    }

    /// The `CN` that names the workload, if the certificate is to have one.
    pub fn common_name(&self) -> Option<&str> {
        self.common_name.as_deref()
    }

    /// The `DC` attributes of a certificate's subject.
    pub fn domain_components(&self) -> &[String] {
        &self.domain_components
    }

    /// What the Pod's owner should be told, such as that an address is left out.
    pub fn warnings(&self) -> &[Notice] {
        &self.warnings
    }

    /// The addresses and subject as text, to hash into a revision so that a change causes a renewal.
    ///
    /// They are given even where [`Self::names`] is empty, so never put them in a certificate.
    pub fn version(&self) -> impl Iterator<Item = String> {
        self.addresses
            .iter()
            .map(Address::to_string)
            .chain(self.common_name.clone())
    }

    /// For a certificate that cannot follow them.
    pub fn leave_out_ip_addresses(&mut self) {
        self.addresses.retain(|it| !matches!(it, Address::Ip(_)));
    }

    /// Applies a further limit, such as a CA's name constraints. `limit` completes "left out,
    /// because of …".
    ///
    /// Short names and the Pod's own IP addresses are left out with a warning. A class may add the
    /// first unasked, and a Pod has none of the second when its volumes are mounted, so refusing them
    /// would only break its renewals. Any other name that is not allowed is returned as the error.
    pub fn narrow(
        &mut self,
        is_allowed: impl Fn(&Address) -> bool,
        limit: &str,
        fix: &str,
    ) -> Result<(), Address> {
        let mut left_out = Vec::new();
        for name in self.addresses.extract_if(.., |name| !is_allowed(name)) {
            if !self.optional.contains(&name) {
                return Err(name);
            }
            left_out.push(name.to_string());
        }
        if !left_out.is_empty() {
            let names = left_out.join(", ");
            let message =
                format_args!("left out, because of {limit}: {names}. If clients need them, {fix}");
            self.warnings
                .push(Notice::new(Reason::NameLeftOut, message));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
