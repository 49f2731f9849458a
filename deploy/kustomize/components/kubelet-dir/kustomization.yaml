# For a kubelet whose root is not /var/lib/kubelet. Copy this directory, and put your path in place of k0s's.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: csi-node}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/env/-, value: {name: KEYRAIL_KUBELET_DIR, value: /var/lib/k0s/kubelet}}
      - {op: test, path: /spec/template/spec/containers/0/volumeMounts/0/name, value: pods}
      - {op: replace, path: /spec/template/spec/containers/0/volumeMounts/0/mountPath, value: /var/lib/k0s/kubelet/pods}
      - {op: test, path: /spec/template/spec/containers/0/volumeMounts/1/name, value: plugin}
      - {op: replace, path: /spec/template/spec/containers/0/volumeMounts/1/mountPath, value: /var/lib/k0s/kubelet/plugins/secrets.stackable.tech}
      - {op: test, path: /spec/template/spec/containers/0/volumeMounts/2/name, value: registry}
      - {op: replace, path: /spec/template/spec/containers/0/volumeMounts/2/mountPath, value: /var/lib/k0s/kubelet/plugins_registry}
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: csi-node, namespace: keyrail-system}
      spec:
        template:
          spec:
            volumes:
              - {name: pods, hostPath: {path: /var/lib/k0s/kubelet/pods}}
              - {name: plugin, hostPath: {path: /var/lib/k0s/kubelet/plugins/secrets.stackable.tech}}
              - {name: registry, hostPath: {path: /var/lib/k0s/kubelet/plugins_registry}}
  # This finds nothing without the component workload-api, which must be listed first.
  - target: {kind: DaemonSet, name: workload-api}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/env/-, value: {name: KEYRAIL_KUBELET_DIR, value: /var/lib/k0s/kubelet}}
      - {op: replace, path: /spec/template/spec/containers/0/volumeMounts/0/mountPath, value: /var/lib/k0s/kubelet/pods}
      - {op: replace, path: /spec/template/spec/containers/0/volumeMounts/1/mountPath, value: /var/lib/k0s/kubelet/plugins/csi.spiffe.io}
      - {op: replace, path: /spec/template/spec/containers/0/volumeMounts/2/mountPath, value: /var/lib/k0s/kubelet/plugins_registry}
  - target: {kind: DaemonSet, name: workload-api}
    patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: workload-api}
      spec:
        template:
          spec:
            volumes:
              - {name: pods, hostPath: {path: /var/lib/k0s/kubelet/pods}}
              - {name: plugin, hostPath: {path: /var/lib/k0s/kubelet/plugins/csi.spiffe.io}}
              - {name: registry, hostPath: {path: /var/lib/k0s/kubelet/plugins_registry}}
  # Only the component secret-sync uses this.
  - target: {kind: Deployment, name: store-sync}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/env/-, value: {name: KEYRAIL_KUBELET_DIR, value: /var/lib/k0s/kubelet}}
