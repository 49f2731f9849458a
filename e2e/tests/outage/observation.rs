//! `doctor`, and traces.

use std::sync::{Arc, Mutex};

use keyrail_e2e::{
    Cluster, FakeNode, PodSpec, Sandbox, Workload, eventually, kinds::NODE, plugin, unique, until,
};
use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    trace::v1::Span,
};
use serde_json::json;
use tonic::{Request, Response, Status};

async fn until_doctor_is_content() -> String {
    eventually("doctor to be content", async || {
        match plugin::run("doctor").await {
            (0, table) => Ok(table),
            (_, table) => anyhow::bail!("{table}"),
        }
    })
    .await
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn doctor_is_content_until_the_kubelet_directory_is_wrong() {
    let table = until_doctor_is_content().await;
    for words in [
        "issuer:dev",
        "lease/issuer",
        "trust/conversion-webhook",
        "reach/cluster-gate",
        "secretclass/tls",
        "are connected",
        "node2   secrets",
    ] {
        assert!(table.contains(words), "{words} is not in {table}");
    }
    let csi_node = Workload::new(&Cluster::as_admin().await, "csi-node");
    csi_node
        .set_variable("KEYRAIL_KUBELET_DIR", Some("/dev/shm/kubelet"))
        .await;
    plugin::until_doctor_finds("node/", "--kubelet-dir").await;
    csi_node.set_variable("KEYRAIL_KUBELET_DIR", None).await;
    csi_node.until_settled().await;
    until_doctor_is_content().await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn doctor_expects_no_driver_on_nodes_that_csi_node_leaves_out() {
    let sandbox = Sandbox::new().await;
    let mut names = Vec::new();
    for (key, value) in [
        ("eks.amazonaws.com/compute-type", "fargate"),
        ("type", "virtual-kubelet"),
    ] {
        let labels =
            json!({"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64", key: value});
        let name = unique(value);
        sandbox
            .create_cluster_wide(NODE, &name, json!({"metadata": {"labels": labels}}))
            .await;
        names.push(name);
    }
    let table = until_doctor_is_content().await;
    for words in names
        .iter()
        .map(String::as_str)
        .chain(["leaves out 2 more"])
    {
        assert!(table.contains(words), "{words} is not in {table}");
    }
}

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
    let (sandbox, collector) = (Sandbox::new().await, Collector::default());
    let listener = tokio::net::TcpListener::bind("10.200.0.11:0")
        .await
        .unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let calls = tokio_stream::wrappers::TcpListenerStream::new(listener);
    tokio::spawn(
        tonic::transport::Server::builder()
            .add_service(TraceServiceServer::new(collector.clone()))
            .serve_with_incoming(calls),
    );
    let servers = ["issuer", "listener-resolver"].map(|name| Workload::new(&sandbox.cluster, name));
    let export_to = async |endpoint: Option<&str>| {
        futures::future::join_all(servers.iter().map(async |server| {
            server.set_variable("KEYRAIL_OTLP_ENDPOINT", endpoint).await;
            server.until_settled().await;
        }))
        .await
    };
    export_to(Some(&endpoint)).await;
    let mut node = FakeNode::without_driver(&sandbox.cluster).await;
    node.start_driver_with(&["--otlp-endpoint", &endpoint])
        .await;
    let pod = sandbox
        .create(
            PodSpec::new("web")
                .on(&node.name)
                .with_listener()
                .claim("tls", &[("scope", "listener-volume=listener")]),
        )
        .await;
    sandbox.give_addresses(&pod, &["web.example"]).await;
    node.mount(&pod, "tls").publish().await;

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
    export_to(None).await;
}
