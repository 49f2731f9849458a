//! Pods that talk mutual TLS under a CA that rotates every 48 s. One client reads its files anew, and
//! one is restarted when its annotation says so.

use std::{cell::RefCell, collections::HashSet, time::Duration};

use anyhow::ensure;
use jiff::Timestamp;
use serde_json::json;

use crate::{Handshakes, Sandbox, Volume, eventually_within, name, restart_time, unique};

const RESTARTED: &str = "restarted";

pub struct Peers {
    class: String,
    handshakes: Handshakes,
    /// Those that have signed for the server.
    signers: RefCell<HashSet<String>>,
    sandbox: Sandbox,
}

fn options(class: &str) -> [(&str, &str); 2] {
    [
        ("class", class),
        ("backend.autotls.cert.jitter-factor", "0"),
    ]
}

impl Peers {
    pub async fn start() -> Self {
        let sandbox = Sandbox::new().await;
        let ca = json!({"caCertificateLifetime": "96s", "caCertificateRetirementDuration": "0s"});
        let class = sandbox.quick_class(json!({"ca": ca})).await;
        let handshakes = Handshakes::start(&sandbox, &options(&class)).await;
        let signer = Volume::of(&handshakes.server, "tls").signer();
        Self {
            class,
            handshakes,
            signers: HashSet::from([signer]).into(),
            sandbox,
        }
    }

    /// Fails if any connection has failed by the end of `work`.
    pub async fn talk_through(&self, work: impl Future<Output = ()>) {
        tokio::select! {
            () = work => {}
            () = self.restart_at_the_annotated_times() => {}
        }
        let [reloading, restarted] =
            [Handshakes::RELOADING, RESTARTED].map(|it| self.handshakes.answers(it));
        eprintln!("{reloading} and {restarted} connections");
        self.handshakes.assert_none_failed();
    }

    /// As commons-operator and a StatefulSet would.
    async fn restart_at_the_annotated_times(&self) {
        let pods = self.sandbox.pods();
        loop {
            let pod = self
                .handshakes
                .client_that_copies(&unique(RESTARTED), RESTARTED);
            let pod = pod.claim("tls", &options(&self.class));
            let pod = self.sandbox.create(pod).await;
            pods.until(name(&pod), "to be due", |pod| {
                restart_time(pod).is_some_and(|time| time <= Timestamp::now())
            })
            .await;
            pods.delete(name(&pod)).await;
            pods.until_gone(name(&pod)).await;
        }
    }

    /// Waits until the server has a certificate of one more CA, and both clients have reached it.
    pub async fn until_a_new_ca_serves(&self) {
        let volume = Volume::of(&self.handshakes.server, "tls");
        eventually_within(Duration::from_secs(240), "a new CA to sign", async || {
            if !self.signers.borrow_mut().insert(volume.signer()) {
                volume.until_renewed().await;
                let is_new = self.signers.borrow_mut().insert(volume.signer());
                ensure!(is_new, "the same CA signs");
            }
            Ok(())
        })
        .await;
        tokio::join!(
            self.handshakes.until_more_succeed(Handshakes::RELOADING),
            self.handshakes.until_more_succeed(RESTARTED),
        );
    }
}
