use std::sync::{Arc, Mutex};

use keyrail_e2e::until;
use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    trace::v1::Span,
};
use tonic::{Request, Response, Status};

use crate::Scene;

/// Each span, with the description of the process that it came from.
#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<(String, Span)>>>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        for batch in request.into_inner().resource_spans {
            let spans = batch.scope_spans.into_iter().flat_map(|scope| scope.spans);
            self.0
                .lock()
                .unwrap()
                .extend(spans.map(|span| (format!("{:?}", batch.resource), span)));
        }
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn one_trace_follows_a_mount_across_three_binaries() {
    let collector = Collector::default();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let calls = tokio_stream::wrappers::TcpListenerStream::new(listener);
    tokio::spawn(
        tonic::transport::Server::builder()
            .add_service(TraceServiceServer::new(collector.clone()))
            .serve_with_incoming(calls),
    );
    let flags = ["--otlp-endpoint", &endpoint];
    let scene = Scene::new(&flags).await;
    let Scene {
        node,
        servers,
        sandbox,
    } = &scene;
    let _servers = tokio::join!(
        servers.start("issuer", &flags),
        servers.start("listener-resolver", &flags)
    );
    let (pod, mount) = scene.with_listener("web").await;
    sandbox.give_addresses(&pod, &["web.example"]).await;
    mount.publish().await;

    until("the chain of spans", async || {
        let spans = collector.0.lock().unwrap();
        let from = |binary: &'static str| {
            spans
                .iter()
                .filter(move |(process, _)| process.contains(binary))
                .map(|(_, span)| span)
        };
        let follows = |child: &Span, parent: &Span| {
            child.trace_id == parent.trace_id && child.parent_span_id == parent.span_id
        };
        from("keyrail-csi-node")
            .filter(|span| span.name == "content")
            .any(|mount| {
                from("keyrail-issuer").any(|issue| {
                    follows(issue, mount)
                        && from("keyrail-listener-resolver").any(|it| follows(it, issue))
                })
            })
    })
    .await;
    let exported = format!("{:?}", collector.0.lock().unwrap());
    assert!(!exported.contains("PRIVATE KEY") && !exported.contains(&node.issuer_token));
    node.driver()
        .until_it_says(
            "/metrics",
            "keyrail_mount_phase_seconds_count{phase=\"write\"} 1",
        )
        .await;
}
