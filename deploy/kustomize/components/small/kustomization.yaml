# Runs one of each server. New mounts then wait while the issuer or NATS is replaced.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment|StatefulSet, labelSelector: app.kubernetes.io/part-of=keyrail}
    patch: |
      - {op: add, path: /spec/replicas, value: 1}
