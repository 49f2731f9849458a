# Serves secrets-store.csi.k8s.io in place of the Secrets Store CSI Driver. See docs/outside-stores.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
namespace: keyrail-system
labels:
  - pairs:
      app.kubernetes.io/part-of: keyrail
    includeTemplates: true
resources:
  - crds.yaml
  - driver.yaml
  - tenant-roles.yaml
  - store-sync.yaml
patches:
  - target: {kind: ClusterRole, name: keyrail-csi-node}
    patch: |
      - op: add
        path: /rules/-
        value: {apiGroups: [secrets-store.csi.x-k8s.io], resources: [secretproviderclasses], verbs: [get, list, watch]}
  # A node keeps its start-up taint until it has this driver too.
  - target: {kind: Deployment, name: provisioner}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: KEYRAIL_SECRETS_STORE, value: "true"}
  # Appended, because other components name the first mount by its position.
  - target: {kind: DaemonSet, name: csi-node}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: KEYRAIL_SECRETS_STORE, value: "true"}
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: store-plugin, mountPath: /var/lib/kubelet/plugins/secrets-store.csi.k8s.io}
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: providers-etc, mountPath: /etc/kubernetes/secrets-store-csi-providers, readOnly: true}
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: providers-run, mountPath: /var/run/secrets-store-csi-providers, readOnly: true}
      - op: add
        path: /spec/template/spec/volumes/-
        value:
          name: store-plugin
          hostPath: {path: /var/lib/kubelet/plugins/secrets-store.csi.k8s.io, type: DirectoryOrCreate}
      - op: add
        path: /spec/template/spec/volumes/-
        value:
          name: providers-etc
          hostPath: {path: /etc/kubernetes/secrets-store-csi-providers, type: DirectoryOrCreate}
      - op: add
        path: /spec/template/spec/volumes/-
        value:
          name: providers-run
          hostPath: {path: /var/run/secrets-store-csi-providers, type: DirectoryOrCreate}
