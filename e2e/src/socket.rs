//! Volumes of the driver `csi.spiffe.io`, and their sockets.

use std::{fs::File, os::fd::AsRawFd, path::Path};

use keyrail_api::secret_class::{ROTATE_CA, ROTATE_CA_WITHIN};
use keyrail_pki::Certificate;
use keyrail_spiffe_grpc::{
    SECURITY_HEADER,
    workload::{
        JwtsvidRequest, X509svidRequest, spiffe_workload_api_client::SpiffeWorkloadApiClient,
    },
};
use serde_json::{Value, json};
use tonic::{
    Request, Status,
    transport::{Channel, Endpoint},
};

use crate::{
    Cluster, PodSpec, SYSTEM, Sandbox, Workload,
    kinds::{CLASS, POD, SERVICE_ACCOUNT},
    name, text, unique,
};

/// The volume's name, and so also where [`PodSpec`] mounts it.
pub const VOLUME: &str = "spiffe";

impl PodSpec {
    /// Adds a volume as it is written for SPIRE's driver. Only naming a class goes beyond that.
    pub fn socket(self, class: Option<&str>) -> Self {
        let mut source = json!({"driver": "csi.spiffe.io", "readOnly": true});
        if let Some(class) = class {
            source["volumeAttributes"] = json!({"secrets.stackable.tech/class": class});
        }
        self.volume(VOLUME, "csi", source)
    }
}

impl Sandbox {
    /// Of the classes that [`Self::spiffe_class`] makes.
    pub fn trust_domain(&self) -> String {
        format!("{}.example", self.namespace)
    }

    pub fn spiffe_id(&self, account: &str) -> String {
        format!(
            "spiffe://{}/ns/{}/sa/{account}",
            self.trust_domain(),
            self.namespace
        )
    }

    /// The `spec` of a class with a P-256 CA, and `settings` as its `autoTls.spiffe`.
    pub fn spiffe_spec(&self, settings: Value) -> Value {
        let mut spec = self.auto_tls(true);
        spec["policy"] = json!({"spiffeTrustDomain": self.trust_domain()});
        let auto_tls = &mut spec["backend"]["autoTls"];
        auto_tls["ca"]["keyGeneration"] = json!({"ecdsa": {"curve": "P-256"}});
        auto_tls["spiffe"] = settings;
        spec
    }

    /// Creates such a class, and returns its name once it serves.
    pub async fn spiffe_class(&self, settings: Value) -> String {
        let class = self.class(self.spiffe_spec(settings)).await;
        self.until_class(&class, "Serving").await;
        class
    }

    /// Runs `pod` under a new ServiceAccount of its own name.
    pub async fn run_as_itself(&self, pod: PodSpec) -> Value {
        let account = pod.name.clone();
        self.objects(SERVICE_ACCOUNT)
            .create(&account, json!({}))
            .await;
        let pod = self.create(pod.with("serviceAccountName", account)).await;
        self.until_ready(&pod).await
    }

    /// Asks for the class's CA to be replaced, and returns the request.
    pub async fn begin_rotation(&self, class: &str, within: &str) -> String {
        let (classes, request) = (self.cluster.all(CLASS), unique("test"));
        let annotations = json!({ROTATE_CA: request, ROTATE_CA_WITHIN: within});
        classes
            .patch(class, json!({"metadata": {"annotations": annotations}}))
            .await;
        request
    }

    /// Has the class's CA replaced, and waits until the old one is no longer trusted.
    pub async fn rotate_ca(&self, class: &str, within: &str) {
        let (classes, request) = (
            self.cluster.all(CLASS),
            self.begin_rotation(class, within).await,
        );
        let is_complete = |class: &Value| {
            let rotation = &class["status"]["rotation"];
            rotation["request"] == request && rotation["phase"] == "Complete"
        };
        classes
            .until(class, "to have its new CA", is_complete)
            .await;
    }
}

/// Replaces the workload-api of one node, and waits for the new one.
pub async fn restart_workload_api(cluster: &Cluster, node: &str) {
    let (workload, pods) = (
        Workload::new(cluster, "workload-api"),
        cluster.within(SYSTEM, POD),
    );
    let all = workload.pods().await;
    let old = all
        .iter()
        .find(|it| text(&it["spec"]["nodeName"]) == node)
        .unwrap();
    pods.delete(name(old)).await;
    pods.until_gone(name(old)).await;
    workload.until_settled().await;
}

/// A volume's directory, held open as a container holds it. That also gives it a path short enough
/// for a socket.
pub struct Socket(File);

impl Socket {
    /// As the container of a running Pod has it mounted.
    pub fn in_pod(pod: &Value) -> Self {
        let process = Workload::process_of(pod).as_raw_pid();
        Self::in_directory(format!("/proc/{process}/root/{VOLUME}"))
    }

    pub fn in_directory(directory: impl AsRef<Path>) -> Self {
        Self(File::open(directory).unwrap())
    }

    /// Of the socket of this name. Other processes can use it too.
    pub fn path(&self, name: &str) -> String {
        format!(
            "/proc/{}/fd/{}/{name}",
            std::process::id(),
            self.0.as_raw_fd()
        )
    }

    /// What goes into `SPIFFE_ENDPOINT_SOCKET`.
    pub fn address(&self) -> String {
        format!("unix://{}", self.path("spire-agent.sock"))
    }

    /// The `spiffe` crate's client.
    pub async fn client(&self) -> spiffe::WorkloadApiClient {
        spiffe::WorkloadApiClient::connect_to(self.address())
            .await
            .unwrap()
    }

    /// Its X.509-SVID, and the CAs that it has for another trust domain. Both are PEM.
    pub async fn svid_and_cas_of(&self, domain: &str) -> (String, String) {
        let svids = self
            .raw()
            .await
            .fetch_x509svid(call(X509svidRequest {}))
            .await;
        let mut answer = svids
            .unwrap()
            .into_inner()
            .message()
            .await
            .unwrap()
            .unwrap();
        let cas = answer
            .federated_bundles
            .remove(&format!("spiffe://{domain}"));
        (
            pem_of(&answer.svids[0].x509_svid),
            pem_of(&cas.unwrap_or_default()),
        )
    }

    /// A new connection.
    pub async fn channel(&self) -> Channel {
        self.try_channel().await.unwrap()
    }

    pub async fn try_channel(&self) -> Result<Channel, tonic::transport::Error> {
        Endpoint::from_shared(self.address())?.connect().await
    }

    /// A client that sends whatever it is given.
    pub async fn raw(&self) -> RawClient {
        RawClient::new(self.channel().await)
    }
}

/// Of certificates in DER, one after the other.
fn pem_of(mut der: &[u8]) -> String {
    let mut pem = String::new();
    while !der.is_empty() {
        let certificate = Certificate::from_der(der.to_vec()).unwrap();
        der = &der[certificate.der().len()..];
        pem += &certificate.to_pem();
    }
    pem
}

pub type RawClient = SpiffeWorkloadApiClient<Channel>;

/// With the security header.
pub fn call<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request
        .metadata_mut()
        .insert(SECURITY_HEADER, "true".parse().unwrap());
    request
}

pub async fn token(client: &mut RawClient, audience: &str) -> Result<String, Status> {
    let request = JwtsvidRequest {
        audience: vec![audience.to_owned()],
        spiffe_id: String::new(),
    };
    Ok(client
        .fetch_jwtsvid(call(request))
        .await?
        .into_inner()
        .svids
        .remove(0)
        .svid)
}
