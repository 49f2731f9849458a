# Puts the webhooks on their nodes' network, for an API server that cannot reach Pods. See docs/platforms.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - network-policy.yaml
patches:
  - target: {kind: Deployment, name: cluster-gate|conversion-webhook}
    patch: |
      - {op: add, path: /spec/template/spec/hostNetwork, value: true}
      - {op: add, path: /spec/template/spec/dnsPolicy, value: ClusterFirstWithHostNet}
      # A new Pod may need the ports of an old one.
      - {op: replace, path: /spec/strategy/rollingUpdate, value: {maxSurge: 0, maxUnavailable: 1}}
  # There 10250 is the kubelet's, and the two may share a node.
  - target: {kind: Deployment, name: cluster-gate}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: cluster-gate}
      spec:
        template:
          spec:
            containers:
              - name: cluster-gate
                env:
                  - {name: KEYRAIL_ADMIN_ADDRESS, value: "[::]:9449"}
                  - {name: KEYRAIL_WEBHOOK_ADDRESS, value: "[::]:9448"}
                ports:
                  - $patch: replace
                  - {name: admin, containerPort: 9449}
                  - {name: https, containerPort: 9448}
  - target: {kind: Deployment, name: conversion-webhook}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: conversion-webhook}
      spec:
        template:
          spec:
            containers:
              - name: conversion-webhook
                env:
                  - {name: KEYRAIL_ADMIN_ADDRESS, value: "[::]:9451"}
                  - {name: KEYRAIL_WEBHOOK_ADDRESS, value: "[::]:9450"}
                ports:
                  - $patch: replace
                  - {name: admin, containerPort: 9451}
                  - {name: https, containerPort: 9450}
