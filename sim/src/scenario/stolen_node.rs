//! Someone has a node's credentials, and asks the issuer for every Pod's certificate.

use std::time::Duration;

use anyhow::{Result, ensure};
use keyrail_bus::{Bus, Identity, Link};
use keyrail_messages::issue::{Issue, Verdict};
use keyrail_pki::{KeyType, PrivateKey};
use keyrail_runtime::Server;
use keyrail_volume::PodId;

use crate::{api::TOKEN_PREFIX, reach::open_line, workload::VOLUME, world::World};

/// They get those of that node's Pods, and no others.
pub async fn try_neighbours(world: &World) -> Result<()> {
    let (cluster, process, identity) = (&world.cluster, Server::default(), Identity::CsiNode);
    let (transport, link) = (cluster.nats.connect(open_line()), Link::new(&process));
    let bus = Bus::over(
        transport,
        link,
        identity,
        cluster.credentials(identity),
        &process,
    );
    let (stolen, key) = (
        &world.pods[0].node.name,
        PrivateKey::generate(KeyType::P256)?,
    );
    for pod in &world.pods {
        let request = Issue {
            token: format!("{TOKEN_PREFIX}{stolen}").into(),
            pod: PodId {
                namespace: pod.name.namespace.parse()?,
                name: pod.name.name.parse()?,
                uid: pod.uid.clone().try_into()?,
            },
            volume: VOLUME.parse()?,
            public_key: Some(key.public_key()),
            pod_is_deleting: false,
            is_renewal: false,
            pod_has_ips: false,
            check: None,
            needs_password: false,
            source: None,
        };
        let verdict = bus.ask_sealed(&request, Duration::from_secs(2)).await?;
        let is_issued = matches!(verdict, Verdict::Issued(_));
        ensure!(
            is_issued == (pod.node.name == *stolen),
            "the token of {stolen} gets a certificate for {pod}: {is_issued}"
        );
    }
    Ok(())
}
