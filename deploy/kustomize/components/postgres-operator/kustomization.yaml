# Gates the clusters of Zalando's postgres-operator. It does nothing until the operator's CRDs are installed.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - admission.yaml
  - rbac.yaml
patches:
  # The namespace and name of the operator's OperatorConfiguration or ConfigMap. docs/gate.md shows how to change it.
  - target: {kind: Deployment, name: cluster-gate}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: KEYRAIL_POSTGRES_OPERATOR, value: default/postgres-operator}
