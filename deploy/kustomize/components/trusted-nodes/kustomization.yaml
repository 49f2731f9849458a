# Keeps what can read Secrets or forge addresses on nodes that run nothing else, which the base only prefers.
# A kubelet can act as any Pod that it hosts.
#
#   kubectl label node NODE node-restriction.kubernetes.io/keyrail=trusted
#   kubectl taint node NODE keyrail.dev/trusted:NoSchedule
#
# With NodeRestriction, no kubelet can give itself a label with that prefix.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment|StatefulSet, labelSelector: app.kubernetes.io/part-of=keyrail}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: any
      spec:
        template:
          spec:
            nodeSelector:
              node-restriction.kubernetes.io/keyrail: trusted
