apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keyrail-roll-on-change
rules:
  # admission.yaml confines the patch to two annotations.
  - apiGroups: [apps]
    resources: [deployments, statefulsets, daemonsets]
    verbs: [list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keyrail-roll-on-change
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: keyrail-roll-on-change
subjects:
  - kind: ServiceAccount
    name: cluster-gate
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: roll-on-change
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [roll-digests]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: roll-on-change
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: roll-on-change
subjects:
  - kind: ServiceAccount
    name: cluster-gate
---
# The Lease holder fills it. With no data here, applying this again changes nothing.
apiVersion: v1
kind: Secret
metadata:
  name: roll-digests
