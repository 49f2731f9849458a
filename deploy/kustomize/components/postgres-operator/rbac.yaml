apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keyrail-cluster-gate-postgres
  labels:
    app.kubernetes.io/part-of: keyrail
rules:
  - apiGroups: [acid.zalan.do]
    resources: [operatorconfigurations]
    verbs: [list, watch]
  # The patch holds a cluster, labels it as waiting, and prompts its operator.
  - apiGroups: [acid.zalan.do]
    resources: [postgresqls]
    verbs: [get, list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keyrail-cluster-gate-postgres
  labels:
    app.kubernetes.io/part-of: keyrail
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: keyrail-cluster-gate-postgres
subjects:
  # With no namespace here, kustomize fills in the one that the account ends up in.
  - kind: ServiceAccount
    name: cluster-gate
