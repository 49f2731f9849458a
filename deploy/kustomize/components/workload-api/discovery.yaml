# The issuers' public keys, in plain HTTP. For verifiers outside the cluster, put an Ingress with TLS in front.
apiVersion: v1
kind: Service
metadata:
  name: spiffe-discovery
  namespace: keyrail-system
  labels:
    app.kubernetes.io/part-of: keyrail
spec:
  selector:
    app.kubernetes.io/name: issuer
  ports:
    - {name: http, port: 80, targetPort: discovery}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: spiffe-discovery
  namespace: keyrail-system
  labels:
    app.kubernetes.io/part-of: keyrail
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: issuer
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8081
