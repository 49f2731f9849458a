image:
  # Where the images are. They are named <registry>/keyrail/<binary>.
  registry: ""
  # Empty means the chart's appVersion.
  tag: ""
  # Names of Secrets in Keyrail's namespace.
  pullSecrets: []

# Pods run only on nodes of these architectures.
architectures: [amd64, arm64]

# The kubelet's root directory on every node.
kubeletDir: /var/lib/kubelet

# Added to those of every server. The DaemonSets tolerate everything already.
tolerations: []

# Each is the kustomize component of that name. The install page says what they do.
components:
  autoscaling: false
  bundleEndpoint: false
  confinedIssuer: false
  existingNats: false
  hostNetwork: false
  kerberos: false
  listenerCrds: false
  monitoring: false
  nodeAuthorizer: false
  openshift: false
  postgresOperator: false
  reload: false
  rollOnChange: false
  secretSync: false
  secretsStore: false
  signerOnly: false
  small: false
  trustDistributor: false
  trustedNodes: false
  unprivileged: false
  workloadApi: false

# With components.confinedIssuer, the namespaces beside Keyrail's whose Secrets the issuer may use. They must exist.
secretNamespaces: []

# Each binary takes these. What you leave out stays as it is in the manifests.
#
#   tag: 0.1.1
#   replicas: 3                          # not for csiNode, nodeAuthorizer and workloadApi, which are DaemonSets
#   resources: {limits: {memory: 2Gi}}   # merged into the defaults
#   tolerations: [{key: infra, operator: Exists}]
#   nodeSelector: {pool: infra}
#   env: {KEYRAIL_LOG_FORMAT: json}      # every flag is also a variable
clusterGate: {}
conversionWebhook: {}
csiNode: {}
issuer: {}
keytabMaker: {}
listenerResolver: {}
nodeAuthorizer: {}
provisioner: {}
restarter: {}
storeSync: {}
trustDistributor: {}
workloadApi: {}

# It takes the same, except for `tag` and `env`.
nats:
  # Empty means the official image, in the release that the manifests name.
  image:
    repository: ""
    tag: ""
