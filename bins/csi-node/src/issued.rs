//! The driver `secrets.stackable.tech`: volumes whose content comes from the issuer.

mod adoption;
#[cfg(test)]
pub mod fixtures;
mod holds;
mod program;
mod publish;
mod render;
mod renewal;
mod summary;
mod trouble;
mod wake;

use std::sync::Arc;

use keyrail_fair::Budget;
use keyrail_messages::follow::VolumeKind;
use keyrail_node::{context::Context, issuer::IssuerClient, keys::Keys};
use keyrail_runtime::Server;
use keyrail_volume::DRIVER;

use self::{publish::Publisher, renewal::Renewer, trouble::Examiner};
use crate::{annotations, flags::Flags, volumes::Volumes};

/// The driver, and the work that it does beside the kubelet's calls, which never ends.
pub fn start(
    server: &Server,
    flags: &Flags,
    context: Arc<Context>,
    budget: &Budget,
) -> anyhow::Result<(Arc<Publisher>, impl Future<Output = ()> + use<>)> {
    let volumes = Arc::new(Volumes::open(
        DRIVER,
        &context.kubelet,
        flags.backing(),
        budget,
    )?);
    server
        .readiness
        .check("volumes")
        .report(volumes.check_removable());
    let keys = Keys::start(flags.ready_keys.into(), &server.metrics)?;
    let lengths = volumes
        .records()
        .into_iter()
        .filter_map(|it| it.certificate.as_ref()?.rsa_bits);
    lengths.for_each(|bits| keys.expect(bits));
    let issuer = Arc::new(IssuerClient::new(
        context.bus.clone(),
        context.limits.clone(),
        context.token.clone(),
        keys,
    ));

    let examiner = Examiner::new(context.clone(), volumes.clone(), &server.metrics);
    summary::serve(server, volumes.clone(), examiner.clone());
    let publisher = Publisher {
        context: context.clone(),
        issuer: issuer.clone(),
        volumes: volumes.clone(),
        sends_signals: flags.reload,
    };
    let renewer = Arc::new(Renewer {
        context: context.clone(),
        issuer: issuer.clone(),
        volumes: volumes.clone(),
        examiner: examiner.clone(),
        metrics: renewal::RenewalMetrics::new(&server.metrics),
    });
    let (check_every, sends_signals) = (flags.check_every, flags.reload);
    let background = async move {
        let holds = |pod: &_, records: &[_]| holds::of(&issuer, &examiner, pod, records);
        tokio::join!(
            issuer.follow_classes(VolumeKind::Files, check_every),
            wake::run(&context),
            renewal::run(renewer.clone()),
            program::run(&context, &issuer, &volumes, sends_signals),
            annotations::reconcile(&context, &volumes, Some(&holds)),
            adoption::run(&context, &issuer, &volumes),
            summary::answer_requests(&context, &volumes, &examiner),
            examiner.clone().run(),
        );
    };
    Ok((Arc::new(publisher), background))
}
