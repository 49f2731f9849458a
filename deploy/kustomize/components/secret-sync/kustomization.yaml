# Fills Secrets from outside stores, with no Pod. List it after secrets-store. See docs/secret-sync.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
namespace: keyrail-system
labels:
  - pairs:
      app.kubernetes.io/part-of: keyrail
resources:
  - crd.yaml
  - rbac.yaml
  - admission.yaml
patches:
  # Only root may connect to a provider's socket. It needs no capability for that.
  - target: {kind: Deployment, name: store-sync}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: store-sync}
      spec:
        template:
          spec:
            securityContext: {runAsNonRoot: false, runAsUser: 0, seLinuxOptions: {type: spc_t}}
            containers:
              - name: store-sync
                env:
                  - {name: KEYRAIL_SYNC_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
                  - {name: KEYRAIL_POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
                resources:
                  limits: {memory: 512Mi}
                volumeMounts:
                  - {name: providers-etc, mountPath: /etc/kubernetes/secrets-store-csi-providers, readOnly: true}
                  - {name: providers-run, mountPath: /var/run/secrets-store-csi-providers, readOnly: true}
                  - {name: inbox, mountPath: /var/run/keyrail/inbox}
            volumes:
              - {name: providers-etc, hostPath: {path: /etc/kubernetes/secrets-store-csi-providers, type: DirectoryOrCreate}}
              - {name: providers-run, hostPath: {path: /var/run/secrets-store-csi-providers, type: DirectoryOrCreate}}
              # For a provider that writes the files itself, which finds it in the kubelet's directory.
              - {name: inbox, emptyDir: {medium: Memory, sizeLimit: 128Mi}}
