//! What trust-distributor asks the issuer.

use keyrail_issuance::selector::Selector;
use keyrail_pki::Certificate;
use keyrail_volume::ObjectName;
use serde::{Deserialize, Serialize};

use crate::{Question, Service, listeners::Resolution};

/// What does this class trust? The answer is public. It is sealed so that NATS cannot forge it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WhichTrust {
    /// The SecretClass's name.
    pub class: ObjectName,
}

/// The answer to [`WhichTrust`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClassTrust {
    /// What a volume of the class has in `ca.crt`.
    pub bundle: Vec<Certificate>,
    /// The class's `policy.namespaces`. It is empty, not unset, for a class with only a selector.
    pub namespaces: Option<Vec<String>>,
    /// The class's `policy.namespaceSelector`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub selector: Option<Selector>,
}

impl Question for WhichTrust {
    const SERVICE: Service = Service::Trust;
    type Answer = Resolution<ClassTrust>;
}
