//! The gRPC server on one volume's socket. It knows one identity, so no call can reach another.

mod answers;
mod sds;
mod workload;

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::{Stream, StreamExt, stream};
use keyrail_node::plugin::authority;
use keyrail_runtime::CancellationToken;
use keyrail_spiffe_grpc::{
    sds::secret_discovery_service_server::SecretDiscoveryServiceServer,
    workload::spiffe_workload_api_server::SpiffeWorkloadApiServer,
};
use tokio::{io::DuplexStream, net::UnixListener};
use tokio_util::sync::DropGuard;
use tonic::{
    Request, Status,
    body::Body,
    codegen::{BoxStream, http},
    service::interceptor::InterceptedService,
    transport::Server,
};
use tower::util::MapResponseLayer;

use crate::{
    identity::Identity,
    limits::{self, Permit},
};

/// Room for a token to validate.
const LONGEST_REQUEST: usize = 32 << 10;
/// Envoy's first request lists all of its extensions.
const LONGEST_SDS_REQUEST: usize = 256 << 10;
/// HTTP/2's default. The server's own would let a client park a megabyte on each connection.
const WINDOW: u32 = 65_535;
/// In the units of [`authority::paced`].
const WORK_OF_CONNECTING: u32 = 10;
const RETRY_ACCEPT_AFTER: Duration = Duration::from_millis(200);

/// Dropping it closes the socket and all of its connections.
pub struct Endpoint {
    _stop: DropGuard,
}

impl Endpoint {
    pub fn start(listener: UnixListener, identity: Arc<Identity>) -> Self {
        let workload = SpiffeWorkloadApiServer::new(workload::Service::new(identity.clone()))
            .max_decoding_message_size(LONGEST_REQUEST);
        let sds = SecretDiscoveryServiceServer::new(sds::Service(identity.clone()))
            .max_decoding_message_size(LONGEST_SDS_REQUEST);
        let stop = CancellationToken::new();
        let limits = identity.limits.clone();
        let count = move |answer: http::Response<Body>| {
            answer.map(|body| answers::counted(body, limits.clone()))
        };
        let serving = Server::builder()
            .initial_connection_window_size(WINDOW)
            .initial_stream_window_size(WINDOW)
            // More than a Pod may have, so that a call too many gets an error, and does not hang.
            .max_concurrent_streams(2 * limits::CALLS as u32)
            .layer(MapResponseLayer::new(count))
            .add_service(InterceptedService::new(
                workload,
                admission(identity.clone(), LONGEST_REQUEST),
            ))
            .add_service(InterceptedService::new(
                sds,
                admission(identity.clone(), LONGEST_SDS_REQUEST),
            ))
            .serve_with_incoming(connections(listener, identity, stop.clone()));
        tokio::spawn(stop.clone().run_until_cancelled_owned(serving));
        Self {
            _stop: stop.drop_guard(),
        }
    }
}

fn connections(
    listener: UnixListener,
    identity: Arc<Identity>,
    stop: CancellationToken,
) -> impl Stream<Item = Result<DuplexStream, Infallible>> {
    stream::unfold(
        (listener, identity, stop),
        |(listener, identity, stop)| async {
            let connection = accept(&listener, &identity, &stop).await;
            Some((Ok(connection), (listener, identity, stop)))
        },
    )
}

async fn accept(
    listener: &UnixListener,
    identity: &Identity,
    stop: &CancellationToken,
) -> DuplexStream {
    loop {
        let client = match listener.accept().await {
            Ok((client, _)) => client,
            Err(error) => {
                identity.refuse(
                    tonic::Code::Unavailable,
                    format_args!("workload-api cannot accept a connection: {error}"),
                );
                tokio::time::sleep(RETRY_ACCEPT_AFTER).await;
                continue;
            }
        };
        identity.limits.clone().pace(WORK_OF_CONNECTING).await;
        match identity.limits.admit_connection() {
            Ok(permit) => {
                let limits = identity.limits.clone();
                let (connection, relaying) =
                    authority::paced(client, move |units| limits.clone().pace(units));
                tokio::spawn(stop.clone().run_until_cancelled_owned(async move {
                    let _permit = permit;
                    relaying.await;
                }));
                return connection;
            }
            // There is no call yet to tell, so the cause is only in the Event.
            Err(limit) => drop(identity.refuse_as_over(limit)),
        }
    }
}

/// Counts a call before its request is read. The permit lasts as long as the request.
fn admission(
    identity: Arc<Identity>,
    longest_request: usize,
) -> impl FnMut(Request<()>) -> Result<Request<()>, Status> + Clone {
    move |mut request| {
        let permit = identity.limits.admit_call(longest_request);
        let permit = permit.map_err(|limit| identity.refuse_as_over(limit))?;
        request.extensions_mut().insert(Arc::new(permit));
        Ok(request)
    }
}

/// A call's permit, for a handler whose work outlives the request.
struct Admitted {
    _permit: Option<Arc<Permit>>,
}

impl Admitted {
    fn of<T>(request: &Request<T>) -> Self {
        Self {
            _permit: request.extensions().get().cloned(),
        }
    }

    /// The same responses, which count as a call until they end.
    fn stream<T>(
        self,
        responses: impl Stream<Item = Result<T, Status>> + Send + 'static,
    ) -> BoxStream<T> {
        Box::pin(responses.inspect(move |_| {
            let _until_dropped = &self;
        }))
    }
}
