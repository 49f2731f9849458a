# Scales the issuer and the listener-resolver by CPU. It needs metrics-server.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - autoscalers.yaml
patches:
  # Each apply would otherwise set the count back.
  - target: {kind: Deployment, name: issuer|listener-resolver}
    patch: |
      - op: remove
        path: /spec/replicas
