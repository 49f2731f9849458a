# Other clusters must reach this without anything that ends its TLS, such as through a LoadBalancer.
apiVersion: v1
kind: Service
metadata:
  name: bundle-endpoint
  namespace: keyrail-system
  labels:
    app.kubernetes.io/part-of: keyrail
spec:
  selector:
    app.kubernetes.io/name: issuer
  ports:
    - {name: https, port: 443, targetPort: bundles}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: bundle-endpoint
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
        - port: 8444
