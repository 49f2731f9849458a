# Lets OpenShift admit Keyrail's Pods.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - security-contexts.yaml
patches:
  # OpenShift lets only those change a Pod's owners who may delete it.
  - target: {kind: ClusterRole, name: keyrail-restarter}
    patch: |
      - op: add
        path: /rules/-
        value: {apiGroups: [""], resources: [pods], verbs: [delete]}
