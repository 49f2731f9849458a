# Egress stays open, because the API server's address differs from cluster to cluster.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: probes-metrics-and-webhooks
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/part-of: keyrail
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: admin
        # Webhooks. The API server's address differs from cluster to cluster too.
        - port: https
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: nats
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: nats
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: keyrail.dev/bus-identity, operator: Exists}
      ports:
        - port: clients
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: nats
      ports:
        - port: routes
