# Rolls workloads with Reloader's annotations when their Secrets or ConfigMaps change. See docs/rolls.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
namespace: keyrail-system
labels:
  - pairs:
      app.kubernetes.io/part-of: keyrail
resources:
  - rbac.yaml
  - admission.yaml
patches:
  - target: {kind: Deployment, name: cluster-gate}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: KEYRAIL_ROLL_ON_CHANGE, value: "true"}
