# Kubernetes' own Pod certificates, with nothing on the nodes. Name this in place of the base in your overlay.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
components:
  - ../../components/signer-only
