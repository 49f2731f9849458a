# Confines each csi-node's reads of Pods to its own node. The API server needs the two files in api-server/: see docs/security.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - node-authorizer.yaml
