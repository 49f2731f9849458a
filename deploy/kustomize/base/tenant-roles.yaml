# Kubernetes adds the first two to its roles view, edit and admin.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keyrail-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [secrets.stackable.tech]
    resources: [truststores]
    verbs: [get, list, watch]
  - apiGroups: [keyrail.dev]
    resources: [classcatalogs]
    verbs: [get, list, watch]
  # The addresses that a Pod with a listener scope waits for.
  - apiGroups: [listeners.stackable.tech]
    resources: [podlisteners, listeners]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keyrail-edit
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [secrets.stackable.tech]
    resources: [truststores]
    verbs: [create, update, patch, delete, deletecollection]
---
# What `kubectl keyrail` reads outside a user's namespace. None of it names another tenant.
# SecretClasses do, so they are not here.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keyrail-discovery
rules:
  # The first names Keyrail's namespace. The second says whether listener-operator is installed.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [secretclasses.secrets.stackable.tech, podlisteners.listeners.stackable.tech]
    verbs: [get]
  # Whether a Pod's node has the driver. Without `list`, it takes the node's name.
  - apiGroups: [storage.k8s.io]
    resources: [csinodes]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keyrail-discovery
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: keyrail-discovery
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: open-classes
rules:
  - apiGroups: [keyrail.dev]
    resources: [classcatalogs]
    resourceNames: [open]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: open-classes
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: open-classes
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
