# Copy this directory, and put in the registry that you pushed the images to. Each binary can have a tag of its own.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
images:
  - {name: keyrail/cluster-gate, newName: REGISTRY/keyrail/cluster-gate, newTag: 0.1.0}
  - {name: keyrail/conversion-webhook, newName: REGISTRY/keyrail/conversion-webhook, newTag: 0.1.0}
  - {name: keyrail/csi-node, newName: REGISTRY/keyrail/csi-node, newTag: 0.1.0}
  - {name: keyrail/issuer, newName: REGISTRY/keyrail/issuer, newTag: 0.1.0}
  - {name: keyrail/keytab-maker, newName: REGISTRY/keyrail/keytab-maker, newTag: 0.1.0}
  - {name: keyrail/listener-resolver, newName: REGISTRY/keyrail/listener-resolver, newTag: 0.1.0}
  - {name: keyrail/node-authorizer, newName: REGISTRY/keyrail/node-authorizer, newTag: 0.1.0}
  - {name: keyrail/provisioner, newName: REGISTRY/keyrail/provisioner, newTag: 0.1.0}
  - {name: keyrail/restarter, newName: REGISTRY/keyrail/restarter, newTag: 0.1.0}
  - {name: keyrail/store-sync, newName: REGISTRY/keyrail/store-sync, newTag: 0.1.0}
  - {name: keyrail/trust-distributor, newName: REGISTRY/keyrail/trust-distributor, newTag: 0.1.0}
  - {name: keyrail/workload-api, newName: REGISTRY/keyrail/workload-api, newTag: 0.1.0}
  # For a mirror, change newName.
  - {name: docker.io/library/nats, newName: docker.io/library/nats}
