//! How containerd, the kubelet and kube-proxy are configured.
//!
//! They must work where root cannot raise limits or lower OOM scores, and must not change any
//! setting that the host shares.

use anyhow::Result;
use rustix::process::{Resource, getrlimit};
use serde_json::json;

use super::network;
use super::node::Node;
use crate::control_plane::{API_QPS, POD_CERTIFICATE_GATES};
use crate::daemon::Daemon;
use crate::image;
use crate::state::State;

pub fn containerd(state: &State, node: Node) -> Result<Daemon> {
    let name = node.name();
    let pod_network = json!({
        "cniVersion": "0.4.0",
        "name": "pods",
        "plugins": [{
            "type": "bridge",
            "bridge": "cni0",
            "isDefaultGateway": true,
            "hairpinMode": true,
            "ipam": { "type": "host-local", "subnet": node.pod_range() },
        }],
    });
    state.write(&format!("{name}/cni/pods.conflist"), pod_network)?;
    // Images are kept in memory: overlayfs can stack on a tmpfs, but not on every build directory.
    let config = format!(
        r#"version = 2
root = "/run/containerd-root"
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{sandbox}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true

[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = {plugins}
conf_dir = {networks}
"#,
        sandbox = image::SANDBOX,
        // JSON quotes a string as TOML does.
        plugins = serde_json::to_string(&state.tools.cni_dir())?,
        networks = serde_json::to_string(&state.path(&format!("{name}/cni")))?,
    );
    let config = state.write(&format!("{name}/containerd.toml"), config)?;
    Ok(Daemon::tool(state, "containerd").args(["--config", &config]))
}

pub fn kubelet(state: &State, node: Node) -> Result<Daemon> {
    let name = node.name();
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "authentication": { "x509": { "clientCAFile": state.text("pki/ca.crt") } },
        "tlsCertFile": state.text(&format!("pki/{name}.crt")),
        "tlsPrivateKeyFile": state.text(&format!("pki/{name}.key")),
        "clusterDomain": "cluster.local",
        "clusterDNS": [network::HUB],
        "resolvConf": "",
        "maxPods": 250,
        "kubeAPIQPS": API_QPS,
        "kubeAPIBurst": API_QPS,
        "eventRecordQPS": API_QPS,
        "eventBurst": API_QPS,
        "cgroupsPerQOS": false,
        "enforceNodeAllocatable": [],
        "failSwapOn": false,
        "oomScoreAdj": 0,
        "maxOpenFiles": getrlimit(Resource::Nofile).maximum,
        "makeIPTablesUtilChains": false,
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        // A collected image could not be pulled again, and the host's free space is not ours to
        // judge.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": { "memory.available": "0%", "nodefs.available": "0%", "imagefs.available": "0%" },
    });
    Ok(Daemon::tool(state, "kubelet").args([
        format!(
            "--config={}",
            state.write(&format!("{name}/kubelet.json"), config)?
        ),
        format!("--kubeconfig={}", state.kubeconfig(name).display()),
        format!("--node-ip={}", node.address()),
        POD_CERTIFICATE_GATES.to_owned(),
    ]))
}

pub fn kube_proxy(state: &State, node: Node) -> Daemon {
    Daemon::tool(state, "kube-proxy").args([
        "--proxy-mode=iptables",
        "--iptables-min-sync-period=0s",
        "--conntrack-max-per-core=0",
        "--conntrack-tcp-timeout-established=0",
        "--conntrack-tcp-timeout-close-wait=0",
        "--oom-score-adj=0",
        &format!("--bind-address={}", node.address()),
        &format!("--cluster-cidr={}", network::POD_RANGE),
        &format!("--kubeconfig={}", state.kubeconfig("kube-proxy").display()),
    ])
}
