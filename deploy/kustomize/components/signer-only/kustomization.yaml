# Leaves out all that serves CSI volumes. What remains signs Pod certificates, and needs no privilege.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  # The restarter acts only on csi-node's annotations.
  - target: {name: "(keyrail-)?(csi-node|listener-resolver|provisioner|restarter)(-.*)?|secrets[.]stackable[.]tech"}
    patch: |
      $patch: delete
      apiVersion: v1
      kind: Service
      metadata: {name: any}
  - target: {kind: Namespace}
    patch: |
      - {op: replace, path: /metadata/labels/pod-security.kubernetes.io~1enforce, value: restricted}
  # So that `kubectl keyrail doctor` misses none of it.
  - target: {kind: Deployment, name: issuer}
    patch: |
      - {op: add, path: /metadata/labels/keyrail.dev~1signer-only, value: "true"}
