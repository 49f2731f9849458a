# Confines the issuer to the Secrets of Keyrail's namespace, and of those that you list. See docs/security.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - rbac.yaml
patches:
  - target: {kind: ClusterRole, name: keyrail-issuer}
    patch: |
      - {op: test, path: /rules/2/resources/0, value: secrets}
      - {op: remove, path: /rules/2/resources/0}
  - target: {kind: Deployment, name: issuer}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: KEYRAIL_SECRET_NAMESPACES, value: ""}
