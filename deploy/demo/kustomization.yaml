# Two Pods that talk mutual TLS. `cargo xtask demo` applies this and makes the calls.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: keyrail-demo
resources:
  - namespace.yaml
  - server.yaml
  - client.yaml
