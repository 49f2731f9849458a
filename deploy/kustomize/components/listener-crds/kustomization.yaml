# For clusters that test listener scopes without listener-operator. Leave it out where that operator runs.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - crds.yaml
