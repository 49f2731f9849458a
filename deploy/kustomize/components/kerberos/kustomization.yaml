# Serves kerberosKeytab classes.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - keytab-maker.yaml
