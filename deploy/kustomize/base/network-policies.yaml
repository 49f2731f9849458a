# Egress stays open, because the API server's address differs from cluster to cluster.
# Ports are numbers, because OVN-Kubernetes reads a name as "all ports".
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
        - port: 8080
        # Webhooks. The API server's address differs from cluster to cluster too.
        - port: 10250
        # For a webhook that is given no --webhook-address.
        - port: 8443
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
        - port: 4222
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: nats
      ports:
        - port: 6222
