//! Signs for cert-manager, which renews by what the certificate itself says.

use std::{ops::Range, time::Duration};

use jiff::Timestamp;
use keyrail_issuance::Grant;
use keyrail_pki::{CLOCK_SKEW, Certificate, Leaf, PublicKey, Usage};
use keyrail_runtime::clock;
use keyrail_volume::duration::Spelled;

use super::{
    class::AutoTls,
    sign::{chain_of, leaf, whole_seconds},
};
use crate::backend::NotServed;

const MOST_BACKDATING: Duration = Duration::from_secs(30);

/// What a request asks for, beside its names.
pub struct Wanted<'a> {
    pub public_key: &'a PublicKey,
    pub usage: Usage,
    pub lifetime: Duration,
}

pub struct Issued {
    /// The leaf comes first.
    pub chain: Vec<Certificate>,
    pub bundle: Vec<Certificate>,
    /// Where it is not as was asked.
    pub remarks: Vec<String>,
}

impl AutoTls {
    pub async fn sign_request(
        &self,
        mut grant: Grant,
        wanted: Wanted<'_>,
    ) -> Result<Issued, NotServed> {
        self.warm_up().await;
        let now = clock::now();
        let trust = self.trust(now).map_err(NotServed::Waiting)?;
        let asked = wanted.lifetime.max(self.settings.shortest);
        let signer = self
            .signer(&trust.cas, asked, now, || self.cached_longest_in_use())
            .map_err(NotServed::Waiting)?;
        let (authority, cap) = (signer.authority(), &signer.cap);
        self.fit_constraints(&mut grant, authority)
            .map_err(NotServed::Refused)?;
        let valid = validity(asked.min(cap.longest), signer.is_cut, now);
        let leaf = Leaf {
            usage: wanted.usage,
            ..leaf(
                &grant,
                wanted.public_key,
                valid.start + CLOCK_SKEW..valid.end,
            )
        };
        let chain = chain_of(authority, &leaf)?;
        let cut = (cap.longest < asked).then(|| {
            let (longest, limit) = (Spelled(cap.longest), &cap.set_by);
            format!("it lasts {longest}, the limit set by {limit}")
        });
        let running_out = signer.running_out.map(|it| it.message);
        Ok(Issued {
            chain,
            bundle: trust.bundle,
            remarks: running_out.or(cut).into_iter().collect(),
        })
    }
}

/// cert-manager renews `renewBefore` ahead of the end, unless that is the whole validity or more. If
/// backdating made the validity just longer than that, each certificate would be due at once. So it
/// is short, counts towards the lifetime, and is left out where a CA's end makes the lifetime arbitrary.
fn validity(lifetime: Duration, is_cut: bool, now: Timestamp) -> Range<Timestamp> {
    let backdating = match is_cut {
        true => Duration::ZERO,
        false => (lifetime / 200).min(MOST_BACKDATING),
    };
    let start = whole_seconds(now - backdating);
    start..start + lifetime
}

#[cfg(test)]
mod tests {
    use keyrail_volume::duration::{DAY, HOUR, MINUTE};

    use super::*;

    #[test]
    fn no_certificate_is_due_at_once_by_cert_managers_rule() {
        let now = Timestamp::from_second(1_800_000_000).unwrap();
        for (lifetime, is_cut, renew_before) in [
            // The example of cert-manager's manual, under the default class's limit.
            (DAY * 15, false, HOUR * 360),
            (HOUR, false, MINUTE * 59),
            (HOUR, false, HOUR * 99 / 100),
            (DAY, false, DAY - MINUTE),
            (MINUTE, false, HOUR),
            (HOUR + MINUTE, true, HOUR),
            (HOUR - MINUTE, true, HOUR),
        ] {
            let valid = validity(lifetime, is_cut, now);
            let whole = valid.end.duration_since(valid.start).unsigned_abs();
            let before = Some(renew_before).filter(|it| *it < whole);
            let renewal = valid.end - before.unwrap_or(whole / 3);
            assert!(valid.start <= now && now < renewal, "{lifetime:?}");
            assert!(valid.end <= now + lifetime);
        }
    }
}
