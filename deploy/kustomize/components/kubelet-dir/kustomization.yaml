# For a kubelet whose root is not /var/lib/kubelet. Copy this directory, and put your path in place of k0s's.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: csi-node}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/env/-, value: {name: KEYRAIL_KUBELET_DIR, value: /var/lib/k0s/kubelet}}
      - {op: test, path: /spec/template/spec/volumes/0/name, value: pods}
      - {op: replace, path: /spec/template/spec/volumes/0/hostPath/path, value: /var/lib/k0s/kubelet/pods}
      - {op: replace, path: /spec/template/spec/containers/0/volumeMounts/0/mountPath, value: /var/lib/k0s/kubelet/pods}
      - {op: test, path: /spec/template/spec/volumes/1/name, value: plugin}
      - {op: replace, path: /spec/template/spec/volumes/1/hostPath/path, value: /var/lib/k0s/kubelet/plugins/secrets.stackable.tech}
      - {op: replace, path: /spec/template/spec/containers/0/volumeMounts/1/mountPath, value: /var/lib/k0s/kubelet/plugins/secrets.stackable.tech}
      - {op: test, path: /spec/template/spec/volumes/2/name, value: registry}
      - {op: replace, path: /spec/template/spec/volumes/2/hostPath/path, value: /var/lib/k0s/kubelet/plugins_registry}
      - {op: replace, path: /spec/template/spec/containers/0/volumeMounts/2/mountPath, value: /var/lib/k0s/kubelet/plugins_registry}
