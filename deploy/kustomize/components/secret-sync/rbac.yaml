apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keyrail-secret-sync
rules:
  - apiGroups: [secret-sync.x-k8s.io]
    resources: [secretsyncs]
    verbs: [list, watch]
  - apiGroups: [secret-sync.x-k8s.io]
    resources: [secretsyncs/status]
    verbs: [patch]
  # To notice that one of its Secrets was edited or deleted. It lists only those with its label.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [list, watch]
  # On OpenShift, for its hostPath volumes.
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
  # No API has these two. The first tells admission.yaml whom to confine.
  - apiGroups: [keyrail.dev]
    resources: [stores]
    verbs: [log-in]
  # The audiences of its tokens. To add one, bind it to another ClusterRole with such a rule.
  - apiGroups: [keyrail.dev]
    resources: [audiences]
    resourceNames: [vault, openbao, sts.amazonaws.com, pods.eks.amazonaws.com, "api://AzureADTokenExchange"]
    verbs: [request]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keyrail-secret-sync
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: keyrail-secret-sync
subjects:
  - kind: ServiceAccount
    name: store-sync
---
# A namespace consents to SecretSyncs by binding this to store-sync.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keyrail-secret-sync-tokens
rules:
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    verbs: [create]
---
# Kubernetes adds these to its roles view, edit and admin.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keyrail-secret-sync-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [secret-sync.x-k8s.io]
    resources: [secretsyncs]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keyrail-secret-sync-edit
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [secret-sync.x-k8s.io]
    resources: [secretsyncs]
    verbs: [create, update, patch, delete, deletecollection]
