# cert-manager approves only requests to its own issuers, unless it is given more. A class signs none
# until its certificateRequests are enabled.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keyrail-approve
rules:
  - apiGroups: [cert-manager.io]
    resources: [signers]
    resourceNames: [secretclasses.secrets.stackable.tech/*]
    verbs: [approve]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keyrail-approve
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: keyrail-approve
subjects:
  # As a user, so that nothing moves it to Keyrail's namespace.
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: "system:serviceaccount:cert-manager:cert-manager"}
