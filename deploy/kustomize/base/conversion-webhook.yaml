apiVersion: v1
kind: ServiceAccount
metadata:
  name: conversion-webhook
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keyrail-conversion-webhook
rules:
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions, customresourcedefinitions/status]
    resourceNames: [secretclasses.secrets.stackable.tech]
    verbs: [list, watch, patch]
  # To store old objects anew.
  - apiGroups: [secrets.stackable.tech]
    resources: [secretclasses]
    verbs: [list, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keyrail-conversion-webhook
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: keyrail-conversion-webhook
subjects:
  - kind: ServiceAccount
    name: conversion-webhook
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: conversion-webhook
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [conversion-webhook]
    verbs: [get, update]
  # It may not create Secrets: one of the right type would hold any ServiceAccount's token.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [conversion-webhook-tls]
    verbs: [list, watch, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: conversion-webhook
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: conversion-webhook
subjects:
  - kind: ServiceAccount
    name: conversion-webhook
---
# The Lease holder fills it. With no data here, applying this again changes nothing.
apiVersion: v1
kind: Secret
metadata:
  name: conversion-webhook-tls
---
apiVersion: v1
kind: Service
metadata:
  name: conversion-webhook
spec:
  selector:
    app.kubernetes.io/name: conversion-webhook
  ports:
    - {name: https, port: 443, targetPort: https}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: conversion-webhook
  labels:
    app.kubernetes.io/name: conversion-webhook
spec:
  replicas: 1
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: conversion-webhook
  template:
    metadata:
      labels:
        app.kubernetes.io/name: conversion-webhook
        keyrail.dev/bus-identity: conversion-webhook
    spec:
      serviceAccountName: conversion-webhook
      priorityClassName: keyrail
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          # A kubelet can act as any Pod that it hosts. The component trusted-nodes makes this a rule.
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              preference:
                matchExpressions:
                  - {key: node-restriction.kubernetes.io/keyrail, operator: In, values: [trusted]}
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: kubernetes.io/arch, operator: In, values: [amd64, arm64]}
                  - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
                  - {key: type, operator: NotIn, values: [virtual-kubelet]}
      tolerations:
        - {key: keyrail.dev/not-ready, operator: Exists}
        - {key: startup-taint.cluster-autoscaler.kubernetes.io/keyrail-not-ready, operator: Exists}
        - {key: keyrail.dev/trusted, operator: Exists}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: conversion-webhook
          image: keyrail/conversion-webhook
          env:
            - name: KEYRAIL_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            # Firewalls let a control plane reach the kubelet's port, and on private GKE clusters little else.
            - {name: KEYRAIL_WEBHOOK_ADDRESS, value: "[::]:10250"}
            # Or glibc keeps the freed buffers of a tenant's large objects.
            - {name: MALLOC_MMAP_THRESHOLD_, value: "131072"}
          ports:
            - {name: admin, containerPort: 8080}
            - {name: https, containerPort: 10250}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: bus, mountPath: /var/run/keyrail/bus, readOnly: true}
      volumes:
        - name: bus
          secret:
            secretName: bus-conversion-webhook
            # The issuer writes it, so it is not there at first.
            optional: true
