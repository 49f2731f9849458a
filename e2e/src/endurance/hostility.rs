//! A hostile tenant that goes through its inputs, again and again.

use std::{
    cell::Cell,
    collections::BTreeMap,
    time::{Duration, Instant},
};

use clap::ValueEnum;
use serde_json::json;

use crate::{
    hostile::{Input, Tenant},
    kinds::{CERTIFICATE, CERTIFICATE_REQUEST, CLASS, POSTGRESQL},
    until,
};

/// How long each input stays in place.
const STAYS: Duration = Duration::from_secs(15);

pub async fn tenant() -> Tenant {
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
        let began = Instant::now();
        tenant.apply(input, percent).await;
        let in_place = began.elapsed().as_secs();
        tenant
            .offer_odd_objects(&mut chance)
            .await
            .into_iter()
            .for_each(|kind| *odd.entry(kind).or_default() += 1);
        let offered = began.elapsed().as_secs();
        let ends = Instant::now() + STAYS;
        until("the input's time to end", async || {
            is_over.get() || Instant::now() > ends
        })
        .await;
        tenant.withdraw().await;
        eprintln!(
            "{input:?} was in place after {in_place} s, the odd objects after {offered} s, and all was gone after {} s",
            began.elapsed().as_secs()
        );
        applied += 1;
    }
    format!("{applied} hostile inputs, and these odd objects: {odd:?}")
}
