apiVersion: v1
kind: Namespace
metadata:
  name: keyrail-system
  labels:
    # For csi-node, which mounts. Every other Pod here meets `restricted`.
    pod-security.kubernetes.io/enforce: privileged
  annotations:
    # It holds the default CA, so neither kubectl, Argo CD nor Flux may delete it.
    keyrail.dev/keep: "true"
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: keyrail
value: 1000000000
description: Keyrail's servers, without which no Pod with a Keyrail volume can start.
---
# GKE admits Pods of these classes only to a namespace that has a quota for them. The count is no real limit.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: keyrail-critical-pods
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
