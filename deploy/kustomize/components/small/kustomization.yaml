# Runs one of each server. New mounts then wait while the issuer or NATS is replaced.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment|StatefulSet, labelSelector: app.kubernetes.io/part-of=keyrail}
    patch: |
      - {op: add, path: /spec/replicas, value: 1}
  # Or it would log each second that it cannot find the other.
  - target: {kind: StatefulSet, name: nats}
    patch: |
      - op: replace
        path: /spec/template/spec/containers/0/args/4
        value: --routes=nats://nats-0.nats-routes.$(NAMESPACE).svc:6222
