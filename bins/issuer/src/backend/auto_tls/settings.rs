use std::{collections::BTreeMap, time::Duration};

use keyrail_api::secret_class::{self as api, ROTATE_CA, ROTATE_CA_WITHIN, TrustRoot};
use keyrail_kube::Key;
use keyrail_pki::KeyType;
use keyrail_volume::duration::{self, DAY, Spelled};

use super::schedule::Timing;
use crate::{
    class::{self, BadClass},
    watches::Place,
};

/// A quarter of it is the longest certificate, and X.509 counts in whole seconds.
const SHORTEST_ACTIVE_LIFE: Duration = Duration::from_secs(4);
const LONGEST_LIFE: Duration = DAY.saturating_mul(365 * 1000);

#[derive(Debug)]
pub struct AutoTls {
    pub secret: Key,
    pub is_generated: bool,
    pub key_type: KeyType,
    pub timing: Timing,
    pub roots: Vec<Place>,
    pub rotation: Option<Rotation>,
}

/// A request to replace the CA now.
#[derive(Debug)]
pub struct Rotation {
    pub request: String,
    /// An error says why the request is refused. That must not keep the class from serving.
    pub within: Result<Option<Duration>, String>,
}

impl AutoTls {
    pub fn parse(
        spec: &api::AutoTls,
        annotations: &BTreeMap<String, String>,
    ) -> Result<Self, BadClass> {
        let root = |root: &TrustRoot| match root {
            TrustRoot::ConfigMap(reference) => {
                class::key("additionalTrustRoots", reference).map(Place::ConfigMap)
            }
            TrustRoot::Secret(reference) => {
                class::key("additionalTrustRoots", reference).map(Place::Secret)
            }
        };
        let rotation = |request: &String| Rotation {
            request: request.clone(),
            within: within(spec, annotations),
        };
        Ok(Self {
            secret: class::key("ca.secret", &spec.ca.secret)?,
            is_generated: spec.ca.auto_generate,
            key_type: class::key_type(spec.ca.key_generation),
            timing: timing(spec)?,
            roots: spec
                .additional_trust_roots
                .iter()
                .map(root)
                .collect::<Result<_, _>>()?,
            rotation: annotations.get(ROTATE_CA).map(rotation),
        })
    }

    pub fn place(&self) -> Place {
        Place::Secret(self.secret.clone())
    }
}

fn within(
    spec: &api::AutoTls,
    annotations: &BTreeMap<String, String>,
) -> Result<Option<Duration>, String> {
    if !spec.ca.auto_generate {
        return Err("the CA is not generated: add a successor to its Secret yourself".to_owned());
    }
    let parse = |text: &String| {
        duration::parse(text).map_err(|fix| format!("{ROTATE_CA_WITHIN} is {text:?}: {fix}"))
    };
    annotations.get(ROTATE_CA_WITHIN).map(parse).transpose()
}

fn timing(spec: &api::AutoTls) -> Result<Timing, BadClass> {
    const LIFETIME: &str = "ca.caCertificateLifetime";
    const RETIREMENT: &str = "ca.caCertificateRetirementDuration";
    const LONGEST: &str = "maxCertificateLifetime";
    let timing = Timing {
        lifetime: class::duration(LIFETIME, &spec.ca.ca_certificate_lifetime)?,
        retirement: class::duration(RETIREMENT, &spec.ca.ca_certificate_retirement_duration)?,
        longest_allowed: class::duration(LONGEST, &spec.max_certificate_lifetime)?,
    };
    if timing.lifetime > LONGEST_LIFE {
        Err(BadClass::field(
            LIFETIME,
            &spec.ca.ca_certificate_lifetime,
            format!("allow at most {}", Spelled(LONGEST_LIFE)),
        ))
    } else if timing.active_life() < SHORTEST_ACTIVE_LIFE {
        let fix = format!(
            "make it at least {} shorter than {LIFETIME}, which is {}",
            Spelled(SHORTEST_ACTIVE_LIFE),
            Spelled(timing.lifetime)
        );
        Err(BadClass::field(
            RETIREMENT,
            &spec.ca.ca_certificate_retirement_duration,
            fix,
        ))
    } else if timing.longest_allowed < Duration::from_secs(1) {
        Err(BadClass::field(
            LONGEST,
            &spec.max_certificate_lifetime,
            "allow at least 1s",
        ))
    } else {
        Ok(timing)
    }
}
