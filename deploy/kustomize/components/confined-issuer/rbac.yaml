# Bind it in each namespace that KEYRAIL_SECRET_NAMESPACES lists.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keyrail-issuer-secrets
  labels:
    app.kubernetes.io/part-of: keyrail
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: keyrail-issuer-secrets
  namespace: keyrail-system
  labels:
    app.kubernetes.io/part-of: keyrail
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: keyrail-issuer-secrets
subjects:
  - kind: ServiceAccount
    name: issuer
