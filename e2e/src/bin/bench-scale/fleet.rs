//! Simulated nodes and their Pods.

use std::time::Duration;

use anyhow::{Context, Result};
use futures::{StreamExt, future::join_all, stream};
use keyrail_bus::{Bus, issue::Issue};
use keyrail_e2e::{FakeNode, PodSpec, Sandbox, bus, eventually_within, kinds::CLAIM, unique};
use keyrail_pki::{KeyType, PrivateKey, PublicKey};
use tokio::task::JoinSet;

use crate::SCOPE;

pub const NAMESPACES: usize = 20;
/// Every so many Pods, one is like Stackable's, with a claim and a listener. Kubernetes needs long
/// to bind claims.
const ONE_CLAIM_IN: usize = 10;

/// A connection and a token, which is all that the issuer sees of a node.
struct Node {
    name: String,
    bus: Bus,
    token: String,
}

/// Pod `n` is on node `n % nodes`, and in namespace `n % NAMESPACES`.
pub struct Fleet {
    nodes: Vec<Node>,
    sandboxes: Vec<Sandbox>,
    /// What each Pod's node asks for it.
    pub questions: Vec<Issue>,
    key: PublicKey,
}

impl Fleet {
    /// The nodes have the bus credentials of `real`, as all nodes do.
    pub async fn connect(nodes: usize, real: &FakeNode) -> Result<Self> {
        let sandboxes = join_all((0..NAMESPACES).map(|_| Sandbox::new())).await;
        let cluster = &sandboxes[0].cluster;
        let connect = async |_| {
            let name = unique("simulated");
            Node {
                token: FakeNode::register(cluster, &name).await.1,
                name,
                bus: real.bus(cluster).await,
            }
        };
        let nodes = stream::iter(0..nodes)
            .map(connect)
            .buffered(16)
            .collect()
            .await;
        Ok(Self {
            nodes,
            sandboxes,
            questions: Vec::new(),
            key: PrivateKey::generate(KeyType::Rsa2048)?.public_key(),
        })
    }

    pub fn size(&self) -> usize {
        self.nodes.len()
    }

    pub async fn grow_to(&mut self, pods: usize) {
        let new = stream::iter(self.questions.len()..pods).map(|number| self.place(number));
        let new: Vec<_> = new.buffered(32).collect().await;
        self.questions.extend(new);
        let are_bound = async || {
            let claims = join_all(
                self.sandboxes
                    .iter()
                    .map(async |it| it.objects(CLAIM).list().await),
            )
            .await
            .concat();
            let bound = claims
                .iter()
                .filter(|claim| claim["status"]["phase"] == "Bound")
                .count();
            (bound >= pods.div_ceil(ONE_CLAIM_IN))
                .then_some(())
                .with_context(|| format!("only {bound} are"))
        };
        eventually_within(
            Duration::from_secs(600),
            "the claims to be bound",
            are_bound,
        )
        .await;
    }

    async fn place(&self, number: usize) -> Issue {
        let (sandbox, has_claim) = (
            &self.sandboxes[number % NAMESPACES],
            number.is_multiple_of(ONE_CLAIM_IN),
        );
        let pod = PodSpec::new(format!("web-{number}")).on(&self.node_of(number).name);
        let pod = match has_claim {
            true => pod
                .with_listener()
                .claim("tls", &[("scope", "node,listener-volume=listener")]),
            false => pod.inline("tls", &[SCOPE]),
        };
        let pod = sandbox.create(pod).await;
        if has_claim {
            sandbox
                .give_addresses(&pod, &["web.example", "192.0.2.1"])
                .await;
        }
        bus::question(&self.node_of(number).token, &pod, &self.key)
    }

    fn node_of(&self, pod: usize) -> &Node {
        &self.nodes[pod % self.size()]
    }

    /// Whether the node of Pod `number` is given a certificate for it.
    pub async fn ask(&self, number: usize) -> Result<bool> {
        Ok(bus::is_issued(&self.node_of(number).bus, &self.questions[number]).await?)
    }

    /// In a task for each Pod, so that no node waits for another's turn in this process.
    pub async fn serve_first(&self, pods: usize) {
        let ask = |number: usize| {
            let (bus, question) = (
                self.node_of(number).bus.clone(),
                self.questions[number].clone(),
            );
            async move { bus::until_issued(&bus, &question).await }
        };
        JoinSet::from_iter((0..pods).map(ask)).join_all().await;
    }
}
