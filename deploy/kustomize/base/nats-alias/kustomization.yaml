# Lets an overlay rename NATS's image as `nats`, as well as by its full name. Nothing here reaches the cluster.
#
# kustomize's last step updates references to objects that were renamed, and the image is declared such a reference.
# So it follows `Alias` to the short name, which an overlay may have changed. If none has, it follows `Default` back.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - names.yaml
configurations:
  - references.yaml
patches:
  - target: {kind: Alias}
    options: {allowNameChange: true}
    patch: |
      - {op: replace, path: /metadata/name, value: "nats:2.15.3"}
  - target: {kind: Default}
    options: {allowNameChange: true}
    patch: |
      - {op: replace, path: /metadata/name, value: "docker.io/library/nats:2.15.3"}
