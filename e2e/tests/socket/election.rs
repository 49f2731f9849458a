//! The Lease library, with candidates in this process and a real API server.

use std::sync::{Arc, Mutex};

use keyrail_e2e::{Cluster, Relay, Sandbox, kinds::LEASE, until};
use keyrail_lease::Election;
use keyrail_runtime::Server;

/// Who began and ended work, in order.
type History = Arc<Mutex<Vec<String>>>;

struct Term(History, &'static str);

impl Drop for Term {
    fn drop(&mut self) {
        self.0.lock().unwrap().push(format!("{} ends", self.1));
    }
}

fn stand(name: &'static str, sandbox: &Sandbox, cluster: &Cluster, history: &History) -> Server {
    let (namespace, history) = (sandbox.namespace.clone(), history.clone());
    let server = Server {
        namespace,
        ..Server::default()
    };
    let election = Election::new(&server, cluster.client.clone(), "test");
    tokio::spawn(async move {
        let work = || async {
            history.lock().unwrap().push(format!("{name} begins"));
            let _term = Term(history.clone(), name);
            std::future::pending().await
        };
        election.lead(work).await;
    });
    server
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_leader_that_is_cut_off_ends_before_the_next_begins_and_one_that_stops_lets_go() {
    let (sandbox, history) = (Sandbox::new().await, History::default());
    let reached = async |length| {
        until("the next step", async || {
            history.lock().unwrap().len() >= length
        })
        .await
    };
    let relay = Relay::to(sandbox.cluster.address()).await;
    stand(
        "a",
        &sandbox,
        &Cluster::with(sandbox.cluster.kubeconfig(&relay.address, None)).await,
        &history,
    );
    reached(1).await;
    let second = stand("b", &sandbox, &sandbox.cluster, &history);
    relay.cut();
    reached(3).await;
    second.stop.cancel();
    sandbox
        .objects(LEASE)
        .until("test", "to be released", |lease| {
            lease["spec"]["holderIdentity"].is_null()
        })
        .await;
    relay.mend();
    reached(5).await;
    assert_eq!(
        *history.lock().unwrap(),
        ["a begins", "a ends", "b begins", "b ends", "a begins"]
    );
}
