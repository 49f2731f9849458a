//! The issuers' audit records, which show every signature.

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use futures::FutureExt;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Deserialize;

#[derive(Clone, Default)]
pub struct Audit(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    signatures: usize,
    /// By Pod UID.
    last_expiry: HashMap<String, Timestamp>,
    signing_time: Duration,
}

#[derive(Deserialize)]
struct Record {
    pod: Pod,
    certificate: Option<Certificate>,
}

#[derive(Deserialize)]
struct Pod {
    uid: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Certificate {
    not_after: Timestamp,
}

impl Audit {
    pub fn signatures(&self) -> usize {
        self.0.lock().signatures
    }

    /// When the last certificate that was signed for a Pod expires.
    pub fn last_expiry(&self, pod_uid: &str) -> Option<Timestamp> {
        self.0.lock().last_expiry.get(pod_uid).copied()
    }

    /// From now on, each signature holds the one simulated core for this long.
    pub fn charge_for_signatures(&self, time: Duration) {
        self.0.lock().signing_time = time;
    }
}

/// The issuer writes each record in one call.
impl io::Write for Audit {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let Record { pod, certificate } = serde_json::from_slice(line)?;
        if let Some(certificate) = certificate {
            let mut state = self.0.lock();
            state.signatures += 1;
            state.last_expiry.insert(pod.uid, certificate.not_after);
            // The first poll moves the clock, and no other task runs meanwhile.
            tokio::time::advance(state.signing_time).now_or_never();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
