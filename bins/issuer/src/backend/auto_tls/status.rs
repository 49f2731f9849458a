//! What an autoTls class's status says of its CA and of a rotation on demand.

use jiff::Timestamp;
use keyrail_api::secret_class::{RotationPhase, RotationStatus, SecretClassStatus, Vault};
use keyrail_issuance::rotation::CaHistory;
use keyrail_runtime::clock;

use super::{ca_secret::Cas, class::AutoTls, settings::RotationRequest};

#[derive(Default)]
pub struct CaStatus {
    /// The Secret in which a CA has been seen.
    pub secret: Option<String>,
    pub history: Option<CaHistory>,
    pub rotation: Option<RotationStatus>,
    pub vaults: Option<Vec<Vault>>,
}

impl AutoTls {
    /// When the CA that lasts longest expires.
    pub fn expires_at(&self) -> Option<Timestamp> {
        let cas = self.cas().ok()?;
        let windows = cas.windows.iter().chain(&cas.root_windows);
        windows.map(|window| window.expires).max()
    }

    /// What the class's status is to say, given what it says now.
    pub fn status(&self, current: &SecretClassStatus) -> CaStatus {
        let cas = self.cas().ok();
        let held = cas.as_deref().filter(|cas| !cas.is_empty());
        let is_settled = held.is_none_or(|cas| self.lacks_completed_rotation(cas));
        let history = &self.settings.history;
        let history = held.map_or(history.clone(), |cas| {
            history.after(&self.stored_cas_of(cas))
        });
        let rotation = self
            .settings
            .rotation
            .as_ref()
            .map(|request| match &current.rotation {
                Some(last) if is_settled && !request.is_open => without_ca(last.clone()),
                _ => progress(self, request, cas.as_deref()),
            });
        CaStatus {
            secret: self.has_had_ca().then(|| self.settings.secret.to_string()),
            history: Some(history).filter(|it| *it != Default::default()),
            rotation,
            // While the Secret cannot be read, none is known to be done with.
            vaults: cas.map_or(current.vaults.clone(), |cas| self.vaults_of(&cas)),
        }
    }

    fn vaults_of(&self, cas: &Cas) -> Option<Vec<Vault>> {
        let mut vaults = Vec::new();
        for vault in cas
            .roots
            .iter()
            .filter_map(|root| self.settings.vault_of(&root.source))
        {
            if !vaults.contains(&vault.spec) {
                vaults.push(vault.spec.clone());
            }
        }
        vaults.truncate(Vault::MOST_IN_STATUS);
        Some(vaults).filter(|it| !it.is_empty())
    }
}

/// The status once the Secret that recorded the request is gone. If the request showed as
/// `Requested` again, a lost CA would be replaced unasked.
fn without_ca(last: RotationStatus) -> RotationStatus {
    match last.phase {
        RotationPhase::Publishing | RotationPhase::Replacing if last.is_under_way() => {
            let message =
                "the CA's Secret was lost during the rotation: restore it, or ask again".to_owned();
            RotationStatus {
                phase: RotationPhase::Refused,
                message,
                ..last
            }
        }
        _ => last,
    }
}

fn progress(
    class: &AutoTls,
    RotationRequest {
        request, within, ..
    }: &RotationRequest,
    cas: Option<&Cas>,
) -> RotationStatus {
    let ledger = cas
        .map(|cas| &cas.ledger)
        .filter(|ledger| ledger.requests.get(class.name.as_str()) == Some(request));
    let (times, now) = (
        ledger.iter().flat_map(|ledger| ledger.cas.values()),
        clock::now(),
    );
    // An earlier successor that is being replaced too has no say.
    let staying = times.clone().filter(|times| times.retires.is_none());
    let signs_from = staying.filter_map(|times| times.signs_from).max();
    let (phase, message) = match (
        ledger,
        within,
        signs_from.zip(times.filter_map(|times| times.retires).max()),
    ) {
        (None, Err(cause), _) => (RotationPhase::Refused, cause.clone()),
        (None, ..) if class.settings.vault.is_some() => (
            RotationPhase::Requested,
            "waiting for a new root: make one in Vault, and make it the issuer that the class names".to_owned(),
        ),
        (None, ..) => (
            RotationPhase::Requested,
            "a successor is being made".to_owned(),
        ),
        (.., Some((signs, retires))) if now < signs => (
            RotationPhase::Publishing,
            format!(
                "the successor is trusted, and signs from {signs:.0}. The old CA goes at {retires:.0}"
            ),
        ),
        (.., Some((_, retires))) if now < retires => (
            RotationPhase::Replacing,
            format!("the successor signs. The old CA goes at {retires:.0}"),
        ),
        _ => (
            RotationPhase::Complete,
            "the old CA is no longer trusted".to_owned(),
        ),
    };
    RotationStatus::new(request, phase, message)
}
