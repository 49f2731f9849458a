apiVersion: v1
kind: ServiceAccount
metadata:
  name: store-sync
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keyrail-store-sync
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  # It reads a Secret only by the name that a class gives, and lists none.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create, update]
  - apiGroups: [secrets-store.csi.x-k8s.io]
    resources: [secretproviderclasses]
    verbs: [get, list, watch]
  - apiGroups: [secrets-store.csi.x-k8s.io]
    resources: [secretproviderclasspodstatuses]
    verbs: [get, create, update]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  # To say why a node lacks a provider.
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [csinodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keyrail-store-sync
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: keyrail-store-sync
subjects:
  - kind: ServiceAccount
    name: store-sync
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: store-sync
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [store-sync]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: store-sync
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: store-sync
subjects:
  - kind: ServiceAccount
    name: store-sync
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: store-sync
  labels:
    app.kubernetes.io/name: store-sync
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: store-sync
  template:
    metadata:
      labels:
        app.kubernetes.io/name: store-sync
        keyrail.dev/bus-identity: store-sync
    spec:
      serviceAccountName: store-sync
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
              app.kubernetes.io/name: store-sync
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: store-sync
          image: keyrail/store-sync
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
          volumeMounts:
            - {name: bus, mountPath: /var/run/keyrail/bus, readOnly: true}
      volumes:
        - name: bus
          secret:
            secretName: bus-store-sync
            # The issuer writes it, so it is not there at first.
            optional: true
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: store-sync
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: store-sync
