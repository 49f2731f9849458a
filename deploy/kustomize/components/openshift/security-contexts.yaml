# csi-node and workload-api write in the kubelet's directory.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: scc-privileged
  namespace: keyrail-system
  labels:
    app.kubernetes.io/part-of: keyrail
rules:
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: scc-privileged
  namespace: keyrail-system
  labels:
    app.kubernetes.io/part-of: keyrail
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: scc-privileged
subjects:
  - {kind: ServiceAccount, name: csi-node}
  - {kind: ServiceAccount, name: workload-api}
---
# The servers run as user 65532, which is outside the range that `restricted-v2` gives a namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: scc-nonroot
  namespace: keyrail-system
  labels:
    app.kubernetes.io/part-of: keyrail
rules:
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [nonroot-v2]
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: scc-nonroot
  namespace: keyrail-system
  labels:
    app.kubernetes.io/part-of: keyrail
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: scc-nonroot
subjects:
  - {kind: ServiceAccount, name: cluster-gate}
  - {kind: ServiceAccount, name: conversion-webhook}
  - {kind: ServiceAccount, name: issuer}
  - {kind: ServiceAccount, name: keytab-maker}
  - {kind: ServiceAccount, name: listener-resolver}
  - {kind: ServiceAccount, name: nats}
  - {kind: ServiceAccount, name: provisioner}
  - {kind: ServiceAccount, name: restarter}
  - {kind: ServiceAccount, name: store-sync}
  - {kind: ServiceAccount, name: trust-distributor}
