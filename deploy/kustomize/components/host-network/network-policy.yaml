# No selector matches a Pod on its node's network. NATS still asks every client for a certificate.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: nats-from-nodes
  namespace: keyrail-system
  labels:
    app.kubernetes.io/part-of: keyrail
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: nats
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 4222
