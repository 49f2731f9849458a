//! The kinds of object that tests touch: API version, kind and plural.

#[derive(Clone, Copy, Debug)]
pub struct Kind(pub &'static str, pub &'static str, pub &'static str);

pub const CLAIM: Kind = Kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims");
pub const CONFIG_MAP: Kind = Kind("v1", "ConfigMap", "configmaps");
pub const EVENT: Kind = Kind("v1", "Event", "events");
pub const NAMESPACE: Kind = Kind("v1", "Namespace", "namespaces");
pub const NODE: Kind = Kind("v1", "Node", "nodes");
pub const PERSISTENT_VOLUME: Kind = Kind("v1", "PersistentVolume", "persistentvolumes");
pub const POD: Kind = Kind("v1", "Pod", "pods");
pub const QUOTA: Kind = Kind("v1", "ResourceQuota", "resourcequotas");
pub const SECRET: Kind = Kind("v1", "Secret", "secrets");
pub const SERVICE: Kind = Kind("v1", "Service", "services");
pub const SERVICE_ACCOUNT: Kind = Kind("v1", "ServiceAccount", "serviceaccounts");

pub const DAEMON_SET: Kind = Kind("apps/v1", "DaemonSet", "daemonsets");
pub const DEPLOYMENT: Kind = Kind("apps/v1", "Deployment", "deployments");
pub const REPLICA_SET: Kind = Kind("apps/v1", "ReplicaSet", "replicasets");
pub const STATEFUL_SET: Kind = Kind("apps/v1", "StatefulSet", "statefulsets");

pub const DISRUPTION_BUDGET: Kind =
    Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets");
pub const JOB: Kind = Kind("batch/v1", "Job", "jobs");
pub const CRON_JOB: Kind = Kind("batch/v1", "CronJob", "cronjobs");
pub const ROLE_BINDING: Kind = Kind(
    "rbac.authorization.k8s.io/v1",
    "RoleBinding",
    "rolebindings",
);
pub const CLUSTER_ROLE: Kind = Kind(
    "rbac.authorization.k8s.io/v1",
    "ClusterRole",
    "clusterroles",
);
pub const CLUSTER_ROLE_BINDING: Kind = Kind(
    "rbac.authorization.k8s.io/v1",
    "ClusterRoleBinding",
    "clusterrolebindings",
);
pub const CRD: Kind = Kind(
    "apiextensions.k8s.io/v1",
    "CustomResourceDefinition",
    "customresourcedefinitions",
);
pub const LEASE: Kind = Kind("coordination.k8s.io/v1", "Lease", "leases");
pub const POLICY: Kind = Kind(
    "admissionregistration.k8s.io/v1",
    "ValidatingAdmissionPolicy",
    "validatingadmissionpolicies",
);
pub const POLICY_BINDING: Kind = Kind(
    "admissionregistration.k8s.io/v1",
    "ValidatingAdmissionPolicyBinding",
    "validatingadmissionpolicybindings",
);

pub const MUTATING_WEBHOOKS: Kind = Kind(
    "admissionregistration.k8s.io/v1",
    "MutatingWebhookConfiguration",
    "mutatingwebhookconfigurations",
);
pub const VALIDATING_WEBHOOKS: Kind = Kind(
    "admissionregistration.k8s.io/v1",
    "ValidatingWebhookConfiguration",
    "validatingwebhookconfigurations",
);

pub const CLASS: Kind = Kind(
    "secrets.stackable.tech/v1alpha2",
    "SecretClass",
    "secretclasses",
);
pub const CREATION_GATE: Kind = Kind("keyrail.dev/v1alpha1", "CreationGate", "creationgates");
pub const OLD_CLASS: Kind = Kind(
    "secrets.stackable.tech/v1alpha1",
    "SecretClass",
    "secretclasses",
);
pub const TRUST_STORE: Kind = Kind(
    "secrets.stackable.tech/v1alpha1",
    "TrustStore",
    "truststores",
);
pub const LISTENER: Kind = Kind("listeners.stackable.tech/v1alpha1", "Listener", "listeners");
pub const LISTENER_CLASS: Kind = Kind(
    "listeners.stackable.tech/v1alpha1",
    "ListenerClass",
    "listenerclasses",
);
pub const POD_LISTENERS: Kind = Kind(
    "listeners.stackable.tech/v1alpha1",
    "PodListeners",
    "podlisteners",
);

pub const CSI_DRIVER: Kind = Kind("storage.k8s.io/v1", "CSIDriver", "csidrivers");
pub const STORAGE_CLASS: Kind = Kind("storage.k8s.io/v1", "StorageClass", "storageclasses");
pub const CSI_NODE: Kind = Kind("storage.k8s.io/v1", "CSINode", "csinodes");
pub const PROVIDER_CLASS: Kind = Kind(
    "secrets-store.csi.x-k8s.io/v1",
    "SecretProviderClass",
    "secretproviderclasses",
);
pub const SECRET_SYNC: Kind = Kind("secret-sync.x-k8s.io/v1alpha1", "SecretSync", "secretsyncs");
pub const CERTIFICATE: Kind = Kind("cert-manager.io/v1", "Certificate", "certificates");
pub const CERTIFICATE_REQUEST: Kind = Kind(
    "cert-manager.io/v1",
    "CertificateRequest",
    "certificaterequests",
);
pub const ISSUER: Kind = Kind("cert-manager.io/v1", "Issuer", "issuers");
pub const POSTGRESQL: Kind = Kind("acid.zalan.do/v1", "postgresql", "postgresqls");
pub const OPERATOR_CONFIGURATION: Kind = Kind(
    "acid.zalan.do/v1",
    "OperatorConfiguration",
    "operatorconfigurations",
);

pub const POD_CERTIFICATE_REQUEST: Kind = Kind(
    "certificates.k8s.io/v1alpha1",
    "PodCertificateRequest",
    "podcertificaterequests",
);
pub const CLUSTER_TRUST_BUNDLE: Kind = Kind(
    "certificates.k8s.io/v1beta1",
    "ClusterTrustBundle",
    "clustertrustbundles",
);
pub const CLUSTER_TRUST_STORE: Kind = Kind(
    "keyrail.dev/v1alpha1",
    "ClusterTrustStore",
    "clustertruststores",
);
pub const API_SERVICE: Kind = Kind("apiregistration.k8s.io/v1", "APIService", "apiservices");
