# With the component secrets-store, list this too, after it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: csi-node}
    patch: |
      - {op: test, path: /spec/template/spec/containers/0/volumeMounts/5/name, value: store-plugin}
      - {op: replace, path: /spec/template/spec/containers/0/volumeMounts/5/mountPath, value: /var/lib/k0s/kubelet/plugins/secrets-store.csi.k8s.io}
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: csi-node, namespace: keyrail-system}
      spec:
        template:
          spec:
            volumes:
              - {name: store-plugin, hostPath: {path: /var/lib/k0s/kubelet/plugins/secrets-store.csi.k8s.io}}
