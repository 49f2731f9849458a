//! When an autoTls class changes by time alone. The issuer sleeps until the next of these.

use std::time::Duration;

use jiff::Timestamp;
use keyrail_issuance::pod_certificate::SHORTEST;

use super::class::AutoTls;

const SECOND: Duration = Duration::from_secs(1);

impl AutoTls {
    /// Those of Vault's intermediates are left out, since the keeper reports after each round.
    pub(super) fn all_milestones(&self, now: Timestamp) -> Vec<Timestamp> {
        let (mut times, policy) = (Vec::new(), &self.settings.rotation_policy);
        if let Ok(Some(Ok(cas))) = self.ca_secret() {
            let windows = cas.windows(self.settings.is_generated);
            times = policy.milestones(&windows, now);
            // Whether a CA can sign for kubelets in its last hour also depends on the Pods, so
            // that hour is looked at each second.
            let ends = windows.iter().map(|ca| policy.retires(ca));
            let ends = ends.filter(|end| self.kubelets.is_some() && now < *end);
            let last_hours = ends.filter_map(|end| end.checked_sub(SHORTEST).ok());
            times.extend(last_hours.map(|start| start.max(now + SECOND)));
        }
        for source in &self.settings.roots {
            if let Ok(Some(found)) = self.caches.roots.peek(source) {
                let roots = found.iter().flat_map(|it| &it.certificates);
                times.extend(
                    roots.filter_map(|it| it.not_after().checked_sub(policy.retirement).ok()),
                );
            }
        }
        if let Some(class) = self.as_spiffe()
            && let Ok(keys) = class.jwt_keys()
        {
            times.extend(class.settings.schedule.milestones(&keys.turns));
        }
        times
    }
}
