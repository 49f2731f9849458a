# Runs csi-node without privilege. Volumes are then directories on the node's disk, with no size limit.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: csi-node}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: KEYRAIL_UNPRIVILEGED, value: "true"}
      - op: replace
        path: /spec/template/spec/containers/0/volumeMounts/0/mountPropagation
        value: HostToContainer
      - op: replace
        path: /spec/template/spec/containers/0/securityContext
        value:
          runAsUser: 0
          runAsGroup: 0
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          seccompProfile: {type: RuntimeDefault}
          # SELinux lets no ordinary container write in the kubelet's directory.
          seLinuxOptions: {type: spc_t}
          capabilities:
            drop: [ALL]
            # To give files to a Pod's group, and to remove those that the Pod made. KILL is for the component `reload`.
            add: [CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL]
