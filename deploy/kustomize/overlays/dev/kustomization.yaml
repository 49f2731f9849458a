# What `cargo xtask up` installs. It then applies classes.yaml, whose kind these objects define.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
components:
  - ../../components/bundle-endpoint
  - ../../components/kerberos
  - ../../components/listener-crds
  - ../../components/node-authorizer
  - ../../components/postgres-operator
  - ../../components/reload
  - ../../components/roll-on-change
  - ../../components/secrets-store
  - ../../components/secret-sync
  - ../../components/trust-distributor
  - ../../components/workload-api
images:
  - {name: keyrail/cluster-gate, newName: localhost/keyrail/cluster-gate, newTag: dev}
  - {name: keyrail/conversion-webhook, newName: localhost/keyrail/conversion-webhook, newTag: dev}
  - {name: keyrail/csi-node, newName: localhost/keyrail/csi-node, newTag: dev}
  - {name: keyrail/issuer, newName: localhost/keyrail/issuer, newTag: dev}
  - {name: keyrail/keytab-maker, newName: localhost/keyrail/keytab-maker, newTag: dev}
  - {name: keyrail/listener-resolver, newName: localhost/keyrail/listener-resolver, newTag: dev}
  - {name: keyrail/node-authorizer, newName: localhost/keyrail/node-authorizer, newTag: dev}
  - {name: keyrail/provisioner, newName: localhost/keyrail/provisioner, newTag: dev}
  - {name: keyrail/restarter, newName: localhost/keyrail/restarter, newTag: dev}
  - {name: keyrail/store-sync, newName: localhost/keyrail/store-sync, newTag: dev}
  - {name: keyrail/trust-distributor, newName: localhost/keyrail/trust-distributor, newTag: dev}
  - {name: keyrail/workload-api, newName: localhost/keyrail/workload-api, newTag: dev}
  - {name: docker.io/library/nats, newName: localhost/nats, newTag: dev}
patches:
  # The dev cluster's nodes share the machine's /etc.
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: csi-node, namespace: keyrail-system}
      spec:
        template:
          spec:
            volumes:
              - name: providers-etc
                hostPath: {path: /run/etc/secrets-store-csi-providers}
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: store-sync, namespace: keyrail-system}
      spec:
        template:
          spec:
            volumes:
              - name: providers-etc
                hostPath: {path: /run/etc/secrets-store-csi-providers}
  # The tests search these logs for secrets, so they should say all that they can.
  - target: {labelSelector: "app.kubernetes.io/name notin (nats)", group: apps}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: KEYRAIL_LOG_LEVEL, value: debug}
  # The dev cluster's API server is on no node, and calls node1 instead.
  - target: {kind: DaemonSet, name: node-authorizer}
    patch: |
      - op: replace
        path: /spec/template/spec/nodeSelector
        value: {kubernetes.io/hostname: node1}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: KEYRAIL_AUTHORIZER_ADDRESS, value: "10.200.0.11:9446"}
