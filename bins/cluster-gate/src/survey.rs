//! The Lease holder's loop: look at all that waits, and work off what follows from that.
//!
//! Each round starts from the caches alone, so a new holder has nothing to catch up on.

mod round;

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use futures::future::select_all;
use keyrail_kube::work_off;
use round::Round;
use tokio::{sync::Notify, time::sleep};

use crate::{
    classes::Answers, gate::Gate, jobs::Ticket, kinds::Kinds, metrics::Missing, pods::Held,
    registration::Registrar,
};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// After a round, it rests this many times as long, so that a storm of changes leaves time for the writes.
const REST: u32 = 3;

pub async fn keep(gate: &Gate, registrar: &Registrar<'_>) {
    let (held, classes, kinds) = (
        Held::watch(&gate.client),
        Answers::default(),
        Kinds::default(),
    );
    let (backlog, has_news, has_work) = (RefCell::new(Vec::new()), Notify::new(), Notify::new());
    let _term = Term(gate);

    let look = async {
        let mut changes = vec![
            held.changes(),
            gate.policies.changes(),
            gate.namespaces.changes(),
        ];
        changes.extend(
            gate.inventory
                .changes()
                .chain(gate.postgres.iter().flat_map(|postgres| postgres.changes())),
        );
        // Without these, a Pod that only a policy holds would seem to need nothing.
        tokio::join!(
            held.until_loaded(),
            gate.policies.until_loaded(),
            gate.namespaces.until_loaded()
        );
        loop {
            let start = Instant::now();
            backlog.replace(Round::new(gate, registrar, &classes, &kinds).run(held.values()));
            has_work.notify_one();
            sleep(start.elapsed() * REST).await;
            tokio::select! {
                _ = select_all(changes.iter_mut().map(|changes| Box::pin(changes.any()))) => {}
                () = has_news.notified() => {}
                () = sleep(LOOK_EVERY) => {}
            }
        }
    };
    let write = work_off(
        || backlog.borrow().clone(),
        async || has_work.notified().await,
        async |ticket: &Ticket| gate.writer.perform(ticket).await,
    );
    tokio::join!(
        look,
        write,
        classes.follow(&gate.inventory.bus, &has_news),
        kinds.follow(gate, &has_news)
    );
}

/// Takes the gauges down with the term, so that a sum over instances counts nothing twice.
struct Term<'a>(&'a Gate);

impl Drop for Term<'_> {
    fn drop(&mut self) {
        self.0.metrics.show(0, Missing::new());
    }
}
