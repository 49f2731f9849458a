apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: keyrail-system
labels:
  - pairs:
      app.kubernetes.io/part-of: keyrail
    includeTemplates: true
resources:
  - namespace.yaml
  - crds.yaml
  - driver.yaml
  - cluster-gate-crd.yaml
  - cluster-gate.yaml
  - cluster-gate-admission.yaml
  - conversion-webhook.yaml
  - csi-node.yaml
  - csi-node-admission.yaml
  - issuer.yaml
  - issuer-admission.yaml
  - listener-resolver.yaml
  - provisioner.yaml
  - provisioner-admission.yaml
  - restarter.yaml
  - restarter-admission.yaml
  - nats.yaml
  - nats-alias
  - network-policies.yaml
  - tenant-roles.yaml
