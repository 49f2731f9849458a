# Lets OpenShift admit Keyrail's Pods.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - security-contexts.yaml
