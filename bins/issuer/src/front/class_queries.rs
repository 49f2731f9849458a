//! Answers cluster-gate's and the provisioner's questions about classes.

use std::sync::Arc;

use keyrail_messages::{
    classes::{CanServe, Placement, WhichNodes},
    listeners::{Present, Resolution},
};
use keyrail_volume::{Notice, Reason};

use crate::context::Context;

pub async fn can_serve(
    context: Arc<Context>,
    CanServe {
        class,
        namespace,
        as_signer,
        is_default_socket,
    }: CanServe,
) -> Resolution<Present> {
    let class = match is_default_socket {
        // SPIRE's driver has the same name.
        true if !context.has_workload_api => return Ok(Present {}).into(),
        true => context.spiffe_class.clone(),
        false => class,
    };
    let health = context
        .classes
        .get_for(&class, &namespace)
        .and_then(|class| {
            Ok(match as_signer {
                true => {
                    class.as_signer()?;
                    class.signer_health(context.certificates_api.served().as_ref())
                }
                false => class.health(),
            })
        });
    // The cause would say which Secrets exist in another namespace.
    let without_details = |cause: Notice| Notice {
        message: format!("SecretClass {class} is not ready: see its status"),
        ..cause
    };
    health
        .and_then(|health| health.map_err(without_details))
        .map(|_| Present {})
        .into()
}

pub async fn which_nodes(context: Arc<Context>, question: WhichNodes) -> Resolution<Placement> {
    let nodes = async {
        let pod = context.pods.find(&question.pod, |_| true).await;
        let pod = pod.map_err(|error| {
            Notice::new(
                Reason::KeyrailUnavailable,
                format_args!("the issuer cannot read the Pod: {error}"),
            )
        })?;
        // Whatever is wrong with the volume itself is for its mount to say.
        let Some((options, pod)) =
            pod.and_then(|pod| Some((pod.options(pod.volume(&question.volume)?).ok()?, pod)))
        else {
            return Ok(None);
        };
        let class = context.classes.get_for(&options.class, &pod.id.namespace)?;
        match class.backend.capabilities().search {
            Some(placement) => {
                placement
                    .nodes(
                        &pod,
                        &options,
                        &context.rate_limits.meter(&pod.id.namespace),
                    )
                    .await
            }
            None => Ok(None),
        }
    };
    nodes.await.map(|nodes| Placement { nodes }).into()
}
