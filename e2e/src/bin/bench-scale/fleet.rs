//! Simulated nodes and their Pods.

use std::time::Duration;

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, future::join_all, stream};
use keyrail_bus::{
    Bus, BusFlags, Identity,
    issue::{Issue, Verdict},
};
use keyrail_e2e::{FakeNode, PodSpec, Sandbox, eventually_within, kinds::CLAIM, name, uid, unique};
use keyrail_pki::{KeyType, PrivateKey, PublicKey};
use keyrail_runtime::Server;
use keyrail_volume::PodId;

use crate::SCOPE;

pub const NAMESPACES: usize = 20;
/// Every so many Pods, one is like Stackable's, with a claim and a listener. Kubernetes needs long to bind claims.
const ONE_CLAIM_IN: usize = 10;
/// csi-node's own.
const PATIENCE: Duration = Duration::from_secs(2);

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
    pub pods: Vec<PodId>,
    key: PublicKey,
}

impl Fleet {
    /// The nodes have the bus credentials of `real`, as all nodes do.
    pub async fn connect(nodes: usize, real: &FakeNode) -> Result<Self> {
        let sandboxes = join_all((0..NAMESPACES).map(|_| Sandbox::new())).await;
        let cluster = &sandboxes[0].cluster;
        let connect = async |_| {
            let (name, bus_credentials) = (unique("simulated"), real.root.path().join("bus"));
            let flags = BusFlags { bus_url: cluster.bus_url().parse().ok(), bus_credentials, bus_tls: None };
            let token = FakeNode::register(cluster, &name).await.1;
            anyhow::Ok(Node { token, name, bus: Bus::connect(Identity::CsiNode, flags, &Server::default()).await? })
        };
        let nodes = stream::iter(0..nodes).map(connect).buffered(16).try_collect().await?;
        Ok(Self { nodes, sandboxes, pods: Vec::new(), key: PrivateKey::generate(KeyType::Rsa2048)?.public_key() })
    }

    pub fn size(&self) -> usize {
        self.nodes.len()
    }

    pub async fn grow_to(&mut self, pods: usize) -> Result<()> {
        let new = stream::iter(self.pods.len()..pods).map(|number| self.place(number));
        let new: Vec<_> = new.buffered(32).try_collect().await?;
        self.pods.extend(new);
        let are_bound = async || {
            let claims = join_all(self.sandboxes.iter().map(async |it| it.objects(CLAIM).list().await)).await.concat();
            let bound = claims.iter().filter(|claim| claim["status"]["phase"] == "Bound").count();
            (bound >= pods.div_ceil(ONE_CLAIM_IN)).then_some(()).with_context(|| format!("only {bound} are"))
        };
        eventually_within(Duration::from_secs(600), "the claims to be bound", are_bound).await;
        Ok(())
    }

    async fn place(&self, number: usize) -> Result<PodId> {
        let (sandbox, has_claim) = (&self.sandboxes[number % NAMESPACES], number.is_multiple_of(ONE_CLAIM_IN));
        let pod = PodSpec::new(format!("web-{number}")).on(&self.nodes[number % self.size()].name);
        let pod = match has_claim {
            true => pod.with_listener().claim("tls", &[("scope", "node,listener-volume=listener")]),
            false => pod.inline("tls", &[SCOPE]),
        };
        let pod = sandbox.create(pod).await;
        if has_claim {
            sandbox.give_addresses(&pod, &["web.example", "192.0.2.1"]).await;
        }
        Ok(PodId { namespace: sandbox.namespace.parse()?, name: name(&pod).parse()?, uid: uid(&pod).parse()? })
    }

    /// Whether the node of Pod `number` is given a certificate for it.
    pub async fn ask(&self, number: usize) -> Result<bool> {
        let node = &self.nodes[number % self.size()];
        let question = Issue {
            token: node.token.as_str().into(),
            pod: self.pods[number].clone(),
            volume: "tls".parse()?,
            public_key: Some(self.key.clone()),
            pod_is_deleting: false,
            is_renewal: false,
            pod_has_ips: false,
            check: None,
        };
        Ok(matches!(node.bus.ask_sealed(&question, PATIENCE).await?, Verdict::Issued(_)))
    }
}
