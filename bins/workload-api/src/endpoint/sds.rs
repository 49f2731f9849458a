//! Envoy's Secret Discovery Service. Envoy does not send the Workload API's security header.

mod resources;
mod subscription;

use std::sync::Arc;

use futures::{StreamExt, stream};
use keyrail_spiffe_grpc::sds::{
    DiscoveryRequest, DiscoveryResponse, Unread,
    secret_discovery_service_server::SecretDiscoveryService,
};
use keyrail_volume::{Notice, Reason};
use tonic::{Request, Response, Status, Streaming, codegen::BoxStream};

use self::subscription::Subscription;
use super::Admitted;
use crate::{identity::Identity, svid::Svid};

const MOST_NAMES: usize = 1024;

pub struct Service(pub Arc<Identity>);

/// One open stream.
struct Exchange {
    identity: Arc<Identity>,
    /// `None` once Envoy has said all that it will. It may still be listening.
    requests: Option<Streaming<DiscoveryRequest>>,
    updates: BoxStream<Arc<Svid>>,
    subscription: Subscription,
}

#[tonic::async_trait]
impl SecretDiscoveryService for Service {
    type StreamSecretsStream = BoxStream<DiscoveryResponse>;
    type DeltaSecretsStream = BoxStream<Unread>;

    async fn delta_secrets(
        &self,
        _: Request<Streaming<Unread>>,
    ) -> Result<Response<Self::DeltaSecretsStream>, Status> {
        Err(Status::unimplemented(
            "incremental SDS is not served: set api_type to GRPC, not DELTA_GRPC",
        ))
    }

    async fn stream_secrets(
        &self,
        request: Request<Streaming<DiscoveryRequest>>,
    ) -> Result<Response<Self::StreamSecretsStream>, Status> {
        let (call, identity) = (Admitted::of(&request), self.0.clone());
        let exchange = Exchange {
            subscription: Subscription::new(identity.current().await?),
            updates: Box::pin(identity.updates(Svid::differs).await?),
            requests: Some(request.into_inner()),
            identity,
        };
        let responses = stream::try_unfold(exchange, |mut exchange| async {
            Ok(exchange.next().await?.map(|response| (response, exchange)))
        });
        Ok(Response::new(call.stream(responses)))
    }

    async fn fetch_secrets(
        &self,
        request: Request<DiscoveryRequest>,
    ) -> Result<Response<DiscoveryResponse>, Status> {
        let _call = Admitted::of(&request);
        // Before the wait, since empty names take far more memory than they did on the wire.
        if request.get_ref().resource_names.len() > MOST_NAMES {
            return Err(self
                .0
                .refuse_as_invalid(format_args!("a request may name {MOST_NAMES} secrets")));
        }
        let answer = Subscription::new(self.0.current().await?).on_request(request.into_inner());
        let response = answer.map_err(|fault| self.0.refuse_as_invalid(fault))?;
        // A first request is always answered.
        Ok(Response::new(response.unwrap_or_default()))
    }
}

impl Exchange {
    async fn next(&mut self) -> Result<Option<DiscoveryResponse>, Status> {
        loop {
            let answer = tokio::select! {
                Some(request) = async { Some(self.requests.as_mut()?.message().await) } => {
                    let Some(request) = request? else {
                        self.requests = None;
                        continue;
                    };
                    if request.error_detail.is_some() {
                        // Envoy's own words are left out, since they could quote what it was sent.
                        let cause = "Envoy has rejected a secret, and goes on with the one before: its log says why";
                        self.identity.warn(&Notice::new(Reason::SecretRejected, cause));
                    }
                    self.subscription.on_request(request)
                }
                update = self.updates.next() => match update {
                    Some(svid) => self.subscription.on_update(svid?),
                    None => return Ok(None),
                },
            };
            if let Some(response) =
                answer.map_err(|fault| self.identity.refuse_as_invalid(fault))?
            {
                return Ok(Some(response));
            }
        }
    }
}
