apiVersion: v1
kind: ServiceAccount
metadata:
  name: restarter
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keyrail-restarter
rules:
  - apiGroups: [""]
    resources: [pods, namespaces, nodes]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [deployments, replicasets, statefulsets, daemonsets]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods/eviction, events]
    verbs: [create]
  # Only to take a Pod from its ReplicaSet, so that its successor starts first.
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
  # No API has this verb. It tells restarter-admission.yaml whom to confine.
  - apiGroups: [keyrail.dev]
    resources: [pods]
    verbs: [release]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keyrail-restarter
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: keyrail-restarter
subjects:
  - kind: ServiceAccount
    name: restarter
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: restarter
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [restarter]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: restarter
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: restarter
subjects:
  - kind: ServiceAccount
    name: restarter
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: restarter
  labels:
    app.kubernetes.io/name: restarter
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: restarter
  template:
    metadata:
      labels:
        app.kubernetes.io/name: restarter
    spec:
      serviceAccountName: restarter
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
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: restarter
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: restarter
          image: keyrail/restarter
          env:
            - name: KEYRAIL_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            # Or glibc keeps the freed buffers of a tenant's large objects.
            - {name: MALLOC_MMAP_THRESHOLD_, value: "131072"}
          ports:
            - {name: admin, containerPort: 8080}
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
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: restarter
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: restarter
