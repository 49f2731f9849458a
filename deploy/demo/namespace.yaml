apiVersion: v1
kind: Namespace
metadata:
  name: keyrail-demo
  labels:
    # A Pod needs no privilege to get a certificate.
    pod-security.kubernetes.io/enforce: restricted
---
# A new namespace refuses Pods of the `default` account until Kubernetes has made it.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: demo
automountServiceAccountToken: false
