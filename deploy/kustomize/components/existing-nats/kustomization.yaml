# Uses a NATS of your own, 2.9 or later, in place of Keyrail's. docs/install.md says what it needs.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {name: nats|nats-routes}
    patch: |
      $patch: delete
      apiVersion: v1
      kind: Service
      metadata: {name: any}
  - target: {group: apps, name: cluster-gate}
    patch: |
      - {op: add, path: /spec/template/spec/volumes/-, value: {name: nats, secret: {secretName: nats-cluster-gate}}}
  - target: {group: apps, name: conversion-webhook}
    patch: |
      - {op: add, path: /spec/template/spec/volumes/-, value: {name: nats, secret: {secretName: nats-conversion-webhook}}}
  - target: {group: apps, name: csi-node}
    patch: |
      - {op: add, path: /spec/template/spec/volumes/-, value: {name: nats, secret: {secretName: nats-csi-node}}}
  - target: {group: apps, name: issuer}
    patch: |
      - {op: add, path: /spec/template/spec/volumes/-, value: {name: nats, secret: {secretName: nats-issuer}}}
  - target: {group: apps, name: listener-resolver}
    patch: |
      - {op: add, path: /spec/template/spec/volumes/-, value: {name: nats, secret: {secretName: nats-listener-resolver}}}
  - target: {group: apps, name: provisioner}
    patch: |
      - {op: add, path: /spec/template/spec/volumes/-, value: {name: nats, secret: {secretName: nats-provisioner}}}
  - target: {group: apps, name: keytab-maker}
    patch: |
      - {op: add, path: /spec/template/spec/volumes/-, value: {name: nats, secret: {secretName: nats-keytab-maker}}}
  - target: {group: apps, name: store-sync}
    patch: |
      - {op: add, path: /spec/template/spec/volumes/-, value: {name: nats, secret: {secretName: nats-store-sync}}}
  - target: {group: apps, name: trust-distributor}
    patch: |
      - {op: add, path: /spec/template/spec/volumes/-, value: {name: nats, secret: {secretName: nats-trust-distributor}}}
  - target: {group: apps, name: workload-api}
    patch: |
      - {op: add, path: /spec/template/spec/volumes/-, value: {name: nats, secret: {secretName: nats-workload-api}}}
  - target: {group: apps, name: "cluster-gate|conversion-webhook|csi-node|issuer|listener-resolver|provisioner|keytab-maker|store-sync|trust-distributor|workload-api"}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: nats, mountPath: /var/run/keyrail/nats, readOnly: true}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: KEYRAIL_BUS_TLS, value: /var/run/keyrail/nats}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: KEYRAIL_BUS_URL, valueFrom: {configMapKeyRef: {name: nats-address, key: url}}}
