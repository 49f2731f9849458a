apiVersion: images.keyrail.dev/v1
kind: Alias
metadata:
  name: docker.io/library/nats:2.15.3
  annotations: {config.kubernetes.io/local-config: "true"}
---
apiVersion: images.keyrail.dev/v1
kind: Default
metadata:
  name: nats:2.15.3
  annotations: {config.kubernetes.io/local-config: "true"}
