# With the component secrets-store, list this too, after it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: csi-node}
    patch: |
      - {op: test, path: /spec/template/spec/volumes/5/name, value: store-plugin}
      - {op: replace, path: /spec/template/spec/volumes/5/hostPath/path, value: /var/lib/k0s/kubelet/plugins/secrets-store.csi.k8s.io}
      - {op: replace, path: /spec/template/spec/containers/0/volumeMounts/5/mountPath, value: /var/lib/k0s/kubelet/plugins/secrets-store.csi.k8s.io}
