//! Principals whose host is not a name in the Pod's namespace. A machine or another namespace may have
//! their keys.

use futures::future::try_join_all;
use keyrail_issuance::{kerberos::is_machine_service, policy::Unlisted};
use keyrail_kerberos::{Keytab, Principal};
use keyrail_volume::{ObjectName, address::Address};

use super::{Kerberos, settings::Admin};
use crate::backend::{NotServed, Order};

impl Kerberos {
    /// Checks that the Pod's namespace may have each such one of `principals`, and makes it the owner
    /// of those that have none.
    pub(super) async fn claim_outside_principals(
        &self,
        order: &Order<'_>,
        principals: &[Principal],
    ) -> Result<(), NotServed> {
        let (class, owners) = (&self.settings, &self.keytabs.owners);
        let namespace = &order.pod.id.namespace;
        let share = |principal, owner: &ObjectName| {
            let shared = class.policy.share(principal, owner, namespace);
            shared.map_err(|unlisted| waiting(order, &unlisted))
        };
        self.admit_machines(order, principals, |it| {
            is_machine_service(service_and_host(it).0)
        })?;
        let mut unowned = Vec::new();
        for principal in outside(order, principals) {
            match owners.of(class, principal).map_err(NotServed::Waiting)? {
                Some(owner) => share(principal, &owner)?,
                None => unowned.push(principal),
            }
        }
        if unowned.is_empty() {
            return Ok(());
        }
        let _permit = order
            .meter
            .charge_reads(unowned.len(), 0)
            .await
            .map_err(NotServed::Waiting)?;
        owners
            .check_room(namespace, unowned.len())
            .map_err(NotServed::Waiting)?;
        let claims = unowned.iter().map(|it| owners.claim(class, it, namespace));
        let found = try_join_all(claims).await.map_err(NotServed::Waiting)?;
        unowned
            .into_iter()
            .zip(found)
            .try_for_each(|(principal, owner)| share(principal, &owner))
    }

    /// `ktadd` gives a principal new keys as it puts them on a machine, and Keyrail never does. Active
    /// Directory needs no such test: it gives out only users whose password Keyrail has.
    pub(super) fn check_keys(
        &self,
        order: &Order<'_>,
        principals: &[Principal],
        keytab: &Keytab,
    ) -> Result<(), NotServed> {
        let is_mit = matches!(self.settings.admin, Admin::Mit(_));
        self.admit_machines(order, principals, |it| is_mit && keytab.is_rekeyed(it))
    }

    fn admit_machines(
        &self,
        order: &Order<'_>,
        principals: &[Principal],
        is_machines: impl Fn(&Principal) -> bool,
    ) -> Result<(), NotServed> {
        let machines = outside(order, principals).filter(|it| is_machines(it));
        machines
            .map(service_and_host)
            .try_for_each(|(service, host)| self.settings.policy.admit_machines(service, host))
            .map_err(|unlisted| waiting(order, &unlisted))
    }
}

fn outside<'a>(
    order: &Order<'_>,
    principals: &'a [Principal],
) -> impl Iterator<Item = &'a Principal> {
    principals.iter().filter(|principal| {
        let host = Address::Dns(service_and_host(principal).1.to_owned());
        !host.is_service_within(&order.pod.id.namespace, order.grant.domain())
    })
}

fn waiting(order: &Order<'_>, unlisted: &Unlisted) -> NotServed {
    NotServed::Waiting(unlisted.notice(order.grant.class()))
}

fn service_and_host(principal: &Principal) -> (&str, &str) {
    principal.name().split_once('/').unwrap_or_default()
}
