# Lets csi-node send the signals that volumes ask for with keyrail.dev/reload-signal.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: csi-node}
    patch: |
      - op: add
        path: /spec/template/spec/hostPID
        value: true
      # Under containerd's default profile, it could signal only containers that have the same.
      - op: add
        path: /spec/template/spec/securityContext
        value: {appArmorProfile: {type: Unconfined}}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: KEYRAIL_RELOAD, value: "true"}
