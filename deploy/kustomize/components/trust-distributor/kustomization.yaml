# Serves ClusterTrustStores, and the annotation keyrail.dev/inject-ca-from-class.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - crd.yaml
  - trust-distributor.yaml
  - admission.yaml
patches:
  # That file is generated, and `labels` would reach other components' objects too.
  - target: {kind: CustomResourceDefinition, name: clustertruststores.keyrail.dev}
    patch: |
      - {op: add, path: /metadata/labels, value: {app.kubernetes.io/part-of: keyrail}}
