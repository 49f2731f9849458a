//! Principals whose host is not a name in the Pod's namespace. A machine or another namespace may have
//! their keys.

use futures::future::try_join_all;
use keyrail_issuance::{kerberos::is_machine_service, policy::Unlisted};
use keyrail_kerberos::Principal;
use keyrail_volume::address::Address;

use super::{Kerberos, settings::Admin};
use crate::backend::{NotServed, Order};

impl Kerberos {
    /// Checks that the Pod's namespace may have each such one of `principals`, and makes it the owner
    /// of those that have none.
    pub(super) async fn secure_outside_principals(
        &self,
        order: &Order<'_>,
        principals: &[Principal],
    ) -> Result<(), NotServed> {
        let (class, owners) = (&self.settings, &self.keytabs.owners);
        let (policy, namespace) = (&class.policy, &order.pod.id.namespace);
        let waiting = |unlisted: Unlisted| NotServed::Waiting(unlisted.notice(order.grant.class()));
        let mut unowned = Vec::new();
        for principal in principals {
            let (service, host) = service_and_host(principal);
            if Address::Dns(host.to_owned()).is_service_within(namespace, order.grant.domain()) {
                continue;
            }
            if is_machine_service(service) {
                policy.admit_machines(service, host).map_err(waiting)?;
            }
            match owners.of(class, principal).map_err(NotServed::Waiting)? {
                Some(owner) => policy
                    .share(principal, &owner, namespace)
                    .map_err(waiting)?,
                None => unowned.push(principal.clone()),
            }
        }
        if unowned.is_empty() {
            return Ok(());
        }
        owners
            .check_room(namespace, unowned.len())
            .map_err(NotServed::Waiting)?;

        // `ktadd` gives a principal new keys as it puts them on a machine, and Keyrail never does. Active
        // Directory needs no such test: it gives out only users whose password Keyrail has.
        if let Admin::Mit(_) = class.admin {
            let keytab = self.keytab(order, unowned.clone()).await?;
            for principal in unowned.iter().filter(|it| keytab.is_rekeyed(it)) {
                let (service, host) = service_and_host(principal);
                policy.admit_machines(service, host).map_err(waiting)?;
            }
        }
        let _permit = order
            .meter
            .charge_reads(unowned.len(), 0)
            .await
            .map_err(NotServed::Waiting)?;
        let claim = async |principal| {
            let owner = owners
                .claim(class, principal, namespace)
                .await
                .map_err(NotServed::Waiting)?;
            policy.share(principal, &owner, namespace).map_err(waiting)
        };
        try_join_all(unowned.iter().map(claim)).await.map(drop)
    }
}

fn service_and_host(principal: &Principal) -> (&str, &str) {
    principal.name().split_once('/').unwrap_or_default()
}
