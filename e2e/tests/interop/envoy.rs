//! Real Envoys in Pods, with their certificates and trust from SDS.

use std::{cell::Cell, collections::HashSet, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use keyrail_e2e::{
    PodSpec, Sandbox, eventually, eventually_within, outside::given, socket::restart_workload_api,
    text,
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

const EXTENSIONS: &str = "type.googleapis.com/envoy.extensions";
const ADMIN: u16 = 9901;
const TLS: u16 = 8443;
/// A client's ports. What comes in on the second is sent to a server that must be someone else.
const PLAIN: [u16; 2] = [8080, 8081];

fn address(host: &str, port: u16) -> Value {
    json!({"socket_address": {"address": host, "port_value": port}})
}

fn cluster(name: &str, address: Value) -> Value {
    let endpoints = json!([{"lb_endpoints": [{"endpoint": {"address": address}}]}]);
    json!({"name": name, "connect_timeout": "10s", "load_assignment": {"cluster_name": name, "endpoints": endpoints}})
}

/// A transport socket of this kind, which accepts only `peer`, under the secret `trust`.
fn tls(kind: &str, trust: &str, peer: &str) -> Value {
    let source = json!({"api_type": "GRPC", "transport_api_version": "V3", "grpc_services": [{"envoy_grpc": {"cluster_name": "sds"}}]});
    let secret = |name| json!({"name": name, "sds_config": {"resource_api_version": "V3", "api_config_source": source}});
    let only_peer =
        json!({"match_typed_subject_alt_names": [{"san_type": "URI", "matcher": {"exact": peer}}]});
    let common = json!({
        "tls_certificate_sds_secret_configs": [secret("default")],
        "combined_validation_context": {"default_validation_context": only_peer, "validation_context_sds_secret_config": secret(trust)},
    });
    let config = json!({"@type": format!("{EXTENSIONS}.transport_sockets.tls.v3.{kind}"), "common_tls_context": common});
    json!({"name": "envoy.transport_sockets.tls", "typed_config": config})
}

async fn start(
    sandbox: &Sandbox,
    class: &str,
    name: &str,
    listeners: Vec<Value>,
    mut clusters: Vec<Value>,
) -> String {
    let mut sds = cluster("sds", json!({"pipe": {"path": "/spiffe/spire-agent.sock"}}));
    sds["http2_protocol_options"] = json!({});
    clusters.push(sds);
    let config = json!({
        "node": {"id": name, "cluster": name},
        "admin": {"address": address("0.0.0.0", ADMIN)},
        "static_resources": {"listeners": listeners, "clusters": clusters},
    });
    let host = |path: &str| json!({"path": Path::new(path).canonicalize().unwrap()});
    let mut pod = PodSpec::new(name).on("node2").socket(Some(class));
    for (volume, path) in [
        ("envoy", &*given("envoy")),
        ("lib", "/lib"),
        ("lib64", "/lib64"),
    ] {
        pod = pod.volume(volume, "hostPath", host(path));
    }
    let container = &mut pod.manifest["spec"]["containers"][0];
    container["image"] = "localhost/busybox:dev".into();
    container["command"] = json!([
        "/envoy",
        "--concurrency",
        "1",
        "--disable-hot-restart",
        "--config-yaml",
        config.to_string()
    ]);
    text(&sandbox.run_as_itself(pod).await["status"]["podIP"]).to_owned()
}

/// Its answer has the serial of the client's certificate.
async fn start_server(sandbox: &Sandbox, class: &str) -> String {
    let header = json!({"header": {"key": "peer", "value": "%DOWNSTREAM_PEER_SERIAL%"}});
    let route = json!({"match": {"prefix": "/"}, "direct_response": {"status": 200}, "response_headers_to_add": [header]});
    let http = json!({
        "@type": format!("{EXTENSIONS}.filters.network.http_connection_manager.v3.HttpConnectionManager"),
        "stat_prefix": "http",
        "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [route]}]},
        "http_filters": [{"name": "router", "typed_config": {"@type": format!("{EXTENSIONS}.filters.http.router.v3.Router")}}],
    });
    let mut tls = tls("DownstreamTlsContext", "ALL", &sandbox.spiffe_id("client"));
    tls["typed_config"]["require_client_certificate"] = true.into();
    let chain =
        json!({"filters": [{"name": "http", "typed_config": http}], "transport_socket": tls});
    let listener =
        json!({"address": address("0.0.0.0", TLS), "stat_prefix": "tls", "filter_chains": [chain]});
    start(sandbox, class, "server", vec![listener], Vec::new()).await
}

/// Each connection to it makes a whole handshake with the server.
async fn start_client(sandbox: &Sandbox, class: &str, name: &str, server: &str) -> String {
    let way = |(port, peer): (u16, &str)| {
        let proxy = json!({"@type": format!("{EXTENSIONS}.filters.network.tcp_proxy.v3.TcpProxy"), "stat_prefix": peer, "cluster": peer});
        let chain = json!({"filters": [{"name": "proxy", "typed_config": proxy}]});
        let mut cluster = cluster(peer, address(server, TLS));
        cluster["transport_socket"] = tls("UpstreamTlsContext", "ROOTCA", &sandbox.spiffe_id(peer));
        cluster["transport_socket"]["typed_config"]["max_session_keys"] = 0.into();
        (
            json!({"address": address("0.0.0.0", port), "filter_chains": [chain]}),
            cluster,
        )
    };
    let (listeners, clusters) = PLAIN.into_iter().zip(["server", "other"]).map(way).unzip();
    start(sandbox, class, name, listeners, clusters).await
}

/// The whole answer, if it is a success.
async fn get(host: &str, port: u16, path: &str) -> Result<String> {
    let (mut stream, mut answer) = (TcpStream::connect((host, port)).await?, String::new());
    let request = format!("GET {path} HTTP/1.1\r\nhost: envoy\r\nconnection: close\r\n\r\n");
    stream.write_all(request.as_bytes()).await?;
    stream.read_to_string(&mut answer).await?;
    ensure!(answer.starts_with("HTTP/1.1 200"), "it says {answer:?}");
    Ok(answer)
}

async fn stat(host: &str, name: &str) -> Result<u64> {
    let page = get(host, ADMIN, &format!("/stats?filter={name}")).await?;
    let value = page
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    Ok(value
        .with_context(|| format!("it has no {name}"))?
        .parse()?)
}

#[tokio::test]
#[ignore = "needs `cargo xtask interop`"]
async fn two_envoys_talk_through_renewals_a_restart_and_a_rotation_and_refuse_others() {
    let sandbox = Sandbox::new().await;
    let class = sandbox.spiffe_class(json!({"x509Lifetime": "80s"})).await;
    let server = start_server(&sandbox, &class).await;
    let (client, intruder) = tokio::join!(
        start_client(&sandbox, &class, "client", &server),
        start_client(&sandbox, &class, "intruder", &server),
    );
    eventually("a first answer", async || get(&client, PLAIN[0], "/").await).await;

    for (from, port, judge, counter) in [
        (
            &intruder,
            PLAIN[0],
            &server,
            "listener.tls.ssl.fail_verify_san",
        ),
        (
            &client,
            PLAIN[1],
            &client,
            "cluster.other.ssl.fail_verify_san",
        ),
    ] {
        eventually(counter, async || {
            assert!(get(from, port, "/").await.is_err());
            ensure!(stat(judge, counter).await? > 0, "it is zero");
            Ok(())
        })
        .await;
    }

    let (is_done, mut serials, mut connections) = (Cell::new(false), HashSet::new(), 0);
    let talking = eventually_within(Duration::from_secs(600), "the last step", async || {
        let answer = get(&client, PLAIN[0], "/").await.unwrap();
        serials.extend(
            answer
                .lines()
                .find(|it| it.starts_with("peer:"))
                .map(str::to_owned),
        );
        connections += 1;
        ensure!(is_done.get(), "it is not done");
        Ok(())
    });
    let updates = async || {
        let of = async |host| stat(host, "sds.default.update_success").await.unwrap();
        [of(&server).await, of(&client).await]
    };
    let until_updated = async |before: [u64; 2]| {
        keyrail_e2e::until("new certificates", async || {
            let now = updates().await;
            now[0] > before[0] && now[1] > before[1]
        })
        .await;
    };
    let disturb = async {
        until_updated(updates().await).await;
        let before = updates().await;
        restart_workload_api(&sandbox.cluster, "node2").await;
        until_updated(before).await;
        sandbox.rotate_ca(&class, "60s").await;
        until_updated(updates().await).await;
        is_done.set(true);
    };
    tokio::join!(talking, disturb);
    eprintln!(
        "{connections} connections, with {} client certificates",
        serials.len()
    );
    assert!(serials.len() >= 4);
    for (host, secret) in [(&server, "default"), (&server, "ALL"), (&client, "ROOTCA")] {
        assert_eq!(
            stat(host, &format!("sds.{secret}.update_rejected"))
                .await
                .unwrap(),
            0
        );
    }
}
