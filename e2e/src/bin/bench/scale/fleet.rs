//! Simulated nodes and their Pods.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, future::join_all, stream};
use keyrail_api::pod::{PodFacts, PodView};
use keyrail_e2e::{
    FakeNode, PodSpec, Sandbox, bus, eventually_within,
    kinds::{CLAIM, CLASS},
};
use keyrail_messages::issue::Issue;
use keyrail_pki::{KeyType, PrivateKey, PublicKey};
use serde_json::json;
use tokio::task::JoinSet;

use super::{
    SCOPE,
    node::{Node, Tally},
};

const NAMESPACES: usize = 20;
/// Every so many Pods, one is like Stackable's, with a claim and a listener. Kubernetes needs long
/// to bind claims.
const ONE_CLAIM_IN: usize = 10;
/// Beside `tls`. Volumes share Pods, because an API server with 100,000 does not fit on two cores.
const FURTHER_VOLUMES: [&str; 4] = ["a", "b", "c", "d"];

/// Pod `n` is on node `n % nodes`.
pub struct Fleet {
    nodes: Vec<Arc<Node>>,
    sandboxes: Vec<Sandbox>,
    /// An RSA CA, as by default, so the issuers do the usual work. The volumes' keys are ECDSA,
    /// because two cores cannot make the RSA keys of 1,000 nodes.
    pub class: String,
    pods: Vec<Arc<PodFacts>>,
    /// What each Pod's node asks for its volume `tls`.
    pub questions: Vec<Issue>,
    key: PublicKey,
}

impl Fleet {
    pub async fn connect(nodes: usize, real: &FakeNode) -> Result<Self> {
        let sandboxes = join_all((0..NAMESPACES).map(|_| Sandbox::new())).await;
        let first = &sandboxes[0];
        let class = first.class(first.auto_tls(true)).await;
        first.until_class(&class, "Serving").await;
        let ca = json!({"keyGeneration": {"rsa": null, "ecdsa": {"curve": "P-256"}}});
        let patch = json!({"spec": {"backend": {"autoTls": {"ca": ca}}}});
        first.cluster.all(CLASS).patch(&class, patch).await;
        let nodes = stream::iter(0..nodes)
            .map(|_| Node::connect(&first.cluster, real))
            .buffered(16)
            .try_collect()
            .await?;
        Ok(Self {
            nodes,
            sandboxes,
            class,
            pods: Vec::new(),
            questions: Vec::new(),
            key: PrivateKey::generate(KeyType::P256)?.public_key(),
        })
    }

    pub fn size(&self) -> usize {
        self.nodes.len()
    }

    pub async fn grow_to(&mut self, pods: usize) -> Result<()> {
        let new = stream::iter(self.questions.len()..pods).map(|number| self.place(number));
        let (facts, questions): (Vec<_>, Vec<_>) = new.buffered(32).try_collect().await?;
        self.pods.extend(facts);
        self.questions.extend(questions);
        let wanted = (0..pods).filter(|number| has_claim(*number)).count();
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
            (bound >= wanted)
                .then_some(())
                .with_context(|| format!("only {bound} are"))
        };
        eventually_within(
            Duration::from_secs(600),
            "the claims to be bound",
            are_bound,
        )
        .await;
        Ok(())
    }

    async fn place(&self, number: usize) -> Result<(Arc<PodFacts>, Issue)> {
        // A node's Pods are in different namespaces, and so are those with claims.
        let place = number + number / self.size();
        let (sandbox, class) = (&self.sandboxes[place % NAMESPACES], ("class", &*self.class));
        let pod = PodSpec::new(format!("web-{number}")).on(&self.node_of(number).name);
        let pod = match has_claim(number) {
            true => pod
                .with_listener()
                .claim("tls", &[class, ("scope", "node,listener-volume=listener")]),
            false => pod.inline("tls", &[class, SCOPE]),
        };
        let pod = FURTHER_VOLUMES
            .iter()
            .fold(pod, |pod, name| pod.inline(name, &[class, SCOPE]));
        let pod = sandbox.create(pod).await;
        if has_claim(number) {
            sandbox
                .give_addresses(&pod, &["web.example", "192.0.2.1"])
                .await;
        }
        let question = bus::question(&self.node_of(number).token, &pod, &self.key);
        let facts = serde_json::from_value::<PodView>(pod)?.facts();
        Ok((Arc::new(facts.context("the Pod has no volume")?), question))
    }

    /// From now on, every volume is checked and renewed.
    pub async fn mount_all(&self) -> Result<Arc<Tally>> {
        let tally = Arc::<Tally>::default();
        // Node by node, so that a token is reviewed once.
        let numbers =
            (0..self.size()).flat_map(|node| (node..self.pods.len()).step_by(self.size()));
        let volumes =
            numbers.flat_map(|number| self.pods[number].volumes.iter().map(move |it| (number, it)));
        let mount = |(number, volume): (usize, _)| {
            self.node_of(number)
                .clone()
                .mount(self.pods[number].clone(), volume, tally.clone())
        };
        stream::iter(volumes)
            .map(mount)
            .buffer_unordered(64)
            .try_collect::<()>()
            .await?;
        Ok(tally)
    }

    /// The numbers of the Pods in one namespace.
    pub fn of_one_namespace(&self) -> Vec<usize> {
        let is_there =
            |number: &usize| self.pods[*number].id.namespace == self.pods[0].id.namespace;
        (0..self.pods.len()).filter(is_there).collect()
    }

    fn node_of(&self, pod: usize) -> &Arc<Node> {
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

fn has_claim(pod: usize) -> bool {
    (pod / NAMESPACES).is_multiple_of(ONE_CLAIM_IN)
}
