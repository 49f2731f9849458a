//! A hostile tenant and a quiet one, side by side on `node1`.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    fs,
    path::PathBuf,
    time::Duration,
};

use clap::ValueEnum;
use jiff::Timestamp;
use keyrail_e2e::{
    PodSpec, Sandbox, Volume,
    hostile::{Input, Tenant},
    kinds::{CERTIFICATE, CERTIFICATE_REQUEST, CLASS, POSTGRESQL},
    until,
};
use keyrail_pki::Certificate;
use serde_json::json;

use super::faults::daemon;

/// How long each input stays in place.
const STAYS: Duration = Duration::from_secs(15);

pub async fn hostile() -> Tenant {
    let tenant = Tenant::new().await;
    for kind in [CERTIFICATE, CERTIFICATE_REQUEST, POSTGRESQL] {
        tenant.sandbox.cluster.define(kind).await;
    }
    // Only with such a class does the issuer watch Certificates.
    let class = json!({"backend": {"certManager": {"issuer": {"kind": "Issuer", "name": "a"}}}});
    let (class, classes) = (
        tenant.sandbox.class(class).await,
        tenant.sandbox.cluster.all(CLASS),
    );
    classes
        .until(&class, "to serve", |it| {
            it["status"]["conditions"][0]["reason"] == "Serving"
        })
        .await;
    tenant
}

/// Goes through the inputs in a seeded order, each with a round of odd objects, and says what it
/// came to.
pub async fn hurt(tenant: &mut Tenant, seed: u64, percent: usize, is_over: &Cell<bool>) -> String {
    let (mut chance, mut inputs) = (
        fastrand::Rng::with_seed(seed),
        Input::value_variants().to_vec(),
    );
    let (mut applied, mut odd) = (0, BTreeMap::<_, usize>::new());
    chance.shuffle(&mut inputs);
    for input in inputs.into_iter().cycle().take_while(|_| !is_over.get()) {
        eprintln!("the hostile tenant tries {input:?}");
        tenant.apply(input, percent).await;
        tenant
            .offer_odd_objects(&mut chance)
            .await
            .into_iter()
            .for_each(|kind| *odd.entry(kind).or_default() += 1);
        tokio::time::sleep(STAYS).await;
        tenant.withdraw().await;
        applied += 1;
    }
    format!("{applied} hostile inputs, and these odd objects: {odd:?}")
}

/// A Pod on each node, with a certificate of 60 s.
pub struct Quiet {
    leaves: Vec<PathBuf>,
    /// Whether every part is up.
    is_calm: Cell<bool>,
    /// The certificates that were still in place when they expired.
    expired: RefCell<Vec<Timestamp>>,
    _sandbox: Sandbox,
}

impl Quiet {
    pub async fn start() -> Self {
        let (sandbox, mut leaves) = (Sandbox::new().await, Vec::new());
        for node in ["node1", "node2"] {
            let pod = PodSpec::new(node)
                .on(node)
                .inline("tls", &[("backend.autotls.cert.lifetime", "60s")]);
            let volume = Volume::of(
                &sandbox.until_ready(&sandbox.create(pod).await).await,
                "tls",
            );
            leaves.push(
                format!(
                    "/proc/{}/root{}/tls.crt",
                    daemon(node).as_raw_nonzero(),
                    volume.0.display()
                )
                .into(),
            );
        }
        Self {
            leaves,
            is_calm: Cell::new(false),
            expired: RefCell::default(),
            _sandbox: sandbox,
        }
    }

    fn expiries(&self) -> Vec<Timestamp> {
        self.leaves
            .iter()
            .map(|leaf| {
                Certificate::from_pem(&fs::read(leaf).unwrap())
                    .unwrap()
                    .not_after()
            })
            .collect()
    }

    /// Returns how many expired, all of them while a part was down.
    pub async fn watch(&self, is_over: &Cell<bool>) -> usize {
        while !is_over.get() {
            let now = Timestamp::now();
            for expiry in self.expiries().into_iter().filter(|expiry| *expiry < now) {
                if !self.expired.borrow().contains(&expiry) {
                    assert!(
                        !self.is_calm.get(),
                        "a quiet tenant's certificate expired at {expiry}, with every part up"
                    );
                    self.expired.borrow_mut().push(expiry);
                }
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        self.expired.borrow().len()
    }

    /// With every part up and the hostile tenant at work, waits for each certificate to be
    /// replaced.
    pub async fn live_through_calm(&self) {
        self.is_calm.set(true);
        let before = self.expiries();
        until("renewals", async || {
            self.expiries()
                .iter()
                .zip(&before)
                .all(|(now, then)| now != then)
        })
        .await;
        self.is_calm.set(false);
    }
}
