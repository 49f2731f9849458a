apiVersion: v1
kind: ServiceAccount
metadata:
  name: trust-distributor
  namespace: keyrail-system
  labels:
    app.kubernetes.io/part-of: keyrail
---
# admission.yaml confines the writes.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keyrail-trust-distributor
  labels:
    app.kubernetes.io/part-of: keyrail
rules:
  - apiGroups: [keyrail.dev]
    resources: [clustertruststores]
    verbs: [list, watch]
  - apiGroups: [keyrail.dev]
    resources: [clustertruststores/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # To inject CAs.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    verbs: [get, list, watch, patch]
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    verbs: [get, list, watch, patch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [get, list, watch, patch]
  # Allows nothing. It is how those policies know a trust-distributor.
  - apiGroups: [keyrail.dev]
    resources: [clustertruststores]
    verbs: [distribute]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keyrail-trust-distributor
  labels:
    app.kubernetes.io/part-of: keyrail
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: keyrail-trust-distributor
subjects:
  - kind: ServiceAccount
    name: trust-distributor
    namespace: keyrail-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: trust-distributor
  namespace: keyrail-system
  labels:
    app.kubernetes.io/part-of: keyrail
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [trust-distributor]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: trust-distributor
  namespace: keyrail-system
  labels:
    app.kubernetes.io/part-of: keyrail
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: trust-distributor
subjects:
  - kind: ServiceAccount
    name: trust-distributor
    namespace: keyrail-system
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: trust-distributor
  namespace: keyrail-system
  labels:
    app.kubernetes.io/part-of: keyrail
    app.kubernetes.io/name: trust-distributor
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: trust-distributor
  template:
    metadata:
      labels:
        app.kubernetes.io/name: trust-distributor
        app.kubernetes.io/part-of: keyrail
        keyrail.dev/bus-identity: trust-distributor
    spec:
      serviceAccountName: trust-distributor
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
              app.kubernetes.io/name: trust-distributor
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: trust-distributor
          image: keyrail/trust-distributor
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
            secretName: bus-trust-distributor
            # The issuer writes it, so it is not there at first.
            optional: true
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: trust-distributor
  namespace: keyrail-system
  labels:
    app.kubernetes.io/part-of: keyrail
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: trust-distributor
