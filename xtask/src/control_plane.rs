//! The Kubernetes control plane, the same with nodes and without.

mod credentials;

use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::Result;
use serde_json::{Value, json};

pub use self::credentials::Credentials;
use crate::cluster::node::Node;
use crate::daemon::Daemon;
use crate::state::State;

const SERVICE_RANGE: &str = "10.96.0.0/16";
const KUBERNETES_SERVICE: Ipv4Addr = Ipv4Addr::new(10, 96, 0, 1);

/// Requests a second for each component. The defaults would be what a burst of Pods measures.
pub const API_QPS: u32 = 1000;

/// The feature gates for Pod certificates and their trust, which are on by default from 1.37.
pub const POD_CERTIFICATE_GATES: &str = "--feature-gates=PodCertificateRequest=true,ClusterTrustBundle=true,ClusterTrustBundleProjection=true";

pub struct ControlPlane<'a> {
    pub state: &'a State,
    pub api: SocketAddrV4,
    pub etcd_client_port: u16,
    pub etcd_peer_port: u16,
    pub etcd_data: String,
    /// Whether the API server asks node-authorizer, which must then run on node1.
    pub asks_node_authorizer: bool,
}

impl ControlPlane<'_> {
    pub fn credentials(&self) -> Credentials<'_> {
        Credentials {
            state: self.state,
            api: self.api,
        }
    }

    /// Makes the CA, and what the control plane and its administrator need from it.
    pub fn create_credentials(&self) -> Result<()> {
        let credentials = self.credentials();
        credentials.create_authority()?;
        let names = format!(
            "IP:{},IP:{KUBERNETES_SERVICE},DNS:kubernetes,DNS:kubernetes.default,\
             DNS:kubernetes.default.svc,DNS:kubernetes.default.svc.cluster.local",
            self.api.ip()
        );
        credentials.issue(
            "kube-apiserver",
            "/O=system:masters/CN=kube-apiserver",
            Some(&names),
        )?;
        credentials.add_user("admin", "/O=system:masters/CN=admin", None)?;
        for component in ["kube-controller-manager", "kube-scheduler"] {
            credentials.add_user(component, &format!("/CN=system:{component}"), None)?;
        }
        Ok(())
    }

    pub fn etcd(&self) -> Daemon {
        let clients = format!("http://127.0.0.1:{}", self.etcd_client_port);
        let peers = format!("http://127.0.0.1:{}", self.etcd_peer_port);
        Daemon::tool(self.state, "etcd").args([
            format!("--data-dir={}", self.etcd_data),
            format!("--listen-client-urls={clients}"),
            format!("--advertise-client-urls={clients}"),
            format!("--listen-peer-urls={peers}"),
            format!("--initial-advertise-peer-urls={peers}"),
            format!("--initial-cluster=default={peers}"),
            // The tenants benchmark stores 2.5 GB, and the default is 2.
            format!("--quota-backend-bytes={}", 8_u64 << 30),
        ])
    }

    pub fn api_server(&self) -> Result<Daemon> {
        let state = self.state;
        let ca = state.text("pki/ca.crt");
        let certificate = state.text("pki/kube-apiserver.crt");
        let key = state.text("pki/kube-apiserver.key");
        let token_key = state.text("pki/service-accounts.key");
        // Endpoints may not be loopback addresses, and without Pods nobody would use them.
        let reconciler = if self.api.ip().is_loopback() {
            "none"
        } else {
            "lease"
        };
        Ok(Daemon::tool(state, "kube-apiserver")
            // Or it takes twice what the tenants benchmark stores, several times over.
            .env("GOMEMLIMIT", "8GiB")
            .args([
                "--enable-admission-plugins=NodeRestriction",
                "--allow-privileged",
                // Every five minutes it reads a whole kind in one piece, which takes etcd 9 GB
                // in that benchmark.
                "--feature-gates=DetectCacheInconsistency=false",
                POD_CERTIFICATE_GATES,
                "--runtime-config=certificates.k8s.io/v1alpha1/podcertificaterequests=true,\
                 certificates.k8s.io/v1beta1/clustertrustbundles=true",
                "--enable-aggregator-routing",
                "--kubelet-preferred-address-types=InternalIP",
                "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
                // In megabytes. Tests read the log by offset, so it should not rotate.
                "--audit-log-maxsize=10000",
            ])
            .args([
                format!("--etcd-servers=http://127.0.0.1:{}", self.etcd_client_port),
                self.authorization()?,
                format!("--bind-address={}", self.api.ip()),
                format!("--advertise-address={}", self.api.ip()),
                format!("--secure-port={}", self.api.port()),
                format!("--endpoint-reconciler-type={reconciler}"),
                format!("--service-cluster-ip-range={SERVICE_RANGE}"),
                format!("--client-ca-file={ca}"),
                format!("--tls-cert-file={certificate}"),
                format!("--tls-private-key-file={key}"),
                format!("--kubelet-certificate-authority={ca}"),
                format!("--kubelet-client-certificate={certificate}"),
                format!("--kubelet-client-key={key}"),
                format!("--service-account-key-file={token_key}"),
                format!("--service-account-signing-key-file={token_key}"),
                format!(
                    "--audit-policy-file={}",
                    state.write("audit-policy.json", audit_policy())?
                ),
                format!(
                    "--admission-control-config-file={}",
                    state.write("admission.json", admission())?
                ),
                format!("--audit-log-path={}", state.text("audit.log")),
            ]))
    }

    /// The webhook is set up as the component `node-authorizer` tells users to.
    fn authorization(&self) -> Result<String> {
        const CONFIGURATION: &str = include_str!(
            "../../deploy/kustomize/components/node-authorizer/api-server/authorization.yaml"
        );
        const WEBHOOK: &str = include_str!(
            "../../deploy/kustomize/components/node-authorizer/api-server/webhook.yaml"
        );
        if !self.asks_node_authorizer {
            return Ok("--authorization-mode=Node,RBAC".to_owned());
        }
        let webhook = self.state.write(
            "authorizer.yaml",
            WEBHOOK.replace("127.0.0.1", &Node::Node1.address().to_string()),
        )?;
        let configuration = CONFIGURATION.replace("/etc/kubernetes/keyrail/webhook.yaml", &webhook);
        Ok(format!(
            "--authorization-config={}",
            self.state.write("authorization.yaml", configuration)?
        ))
    }

    pub fn controller_manager(&self) -> Daemon {
        self.controller("kube-controller-manager").args([
            "--use-service-account-credentials",
            // It then removes old requests.
            "--feature-gates=PodCertificateRequest=true",
            // A kubelet that is starved of CPU is late, not gone.
            "--node-monitor-grace-period=30m",
            &format!("--root-ca-file={}", self.state.text("pki/ca.crt")),
            &format!(
                "--flex-volume-plugin-dir={}",
                self.state.text("flex-volumes")
            ),
        ])
    }

    pub fn scheduler(&self) -> Daemon {
        // The scheduler can try a Pod before its cache has the claim's new volume, and then sets
        // the Pod aside. The default of 5 minutes is longer than any test waits.
        self.controller("kube-scheduler")
            .args(["--pod-max-in-unschedulable-pods-duration=30s"])
    }

    fn controller(&self, name: &str) -> Daemon {
        Daemon::tool(self.state, name).args([
            "--leader-elect=false",
            "--secure-port=0",
            &format!("--kubeconfig={}", self.state.kubeconfig(name).display()),
            &format!("--kube-api-qps={API_QPS}"),
            &format!("--kube-api-burst={API_QPS}"),
        ])
    }
}

/// As on GKE, a critical Pod needs a quota for its priority class.
fn admission() -> Value {
    let critical = json!({
        "scopeName": "PriorityClass",
        "operator": "In",
        "values": ["system-node-critical", "system-cluster-critical"],
    });
    let quotas = json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "ResourceQuotaConfiguration",
        "limitedResources": [{ "resource": "pods", "matchScopes": [critical] }],
    });
    json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "AdmissionConfiguration",
        "plugins": [{ "name": "ResourceQuota", "configuration": quotas }],
    })
}

/// Records who asked for what, except among Kubernetes' own components.
fn audit_policy() -> Value {
    let components = [
        "apiserver",
        "kube-controller-manager",
        "kube-scheduler",
        "kube-proxy",
        "coredns",
    ];
    json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived"],
        "rules": [
            { "level": "None", "users": components.map(|name| format!("system:{name}")) },
            { "level": "None", "userGroups": ["system:nodes", "system:serviceaccounts:kube-system"] },
            { "level": "Metadata" },
        ],
    })
}
