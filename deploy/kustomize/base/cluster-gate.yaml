apiVersion: v1
kind: ServiceAccount
metadata:
  name: cluster-gate
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keyrail-cluster-gate
rules:
  # To learn their keys. The API cannot send those without the values, which are dropped as they are read.
  - apiGroups: [""]
    resources: [configmaps, secrets]
    verbs: [get, list, watch]
  - apiGroups: [secrets-store.csi.x-k8s.io]
    resources: [secretproviderclasses]
    verbs: [get, list, watch]
  # To name the one that a Pod waits for.
  - apiGroups: [secret-sync.x-k8s.io]
    resources: [secretsyncs]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  # To find the Deployment or CronJob of a Pod that is held or denied.
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [get]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [keyrail.dev]
    resources: [creationgates]
    verbs: [list, watch]
  - apiGroups: [keyrail.dev]
    resources: [creationgates/status]
    verbs: [get, patch]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [keyrail-gate]
    verbs: [list, watch, patch]
  # No API has this verb. It tells cluster-gate-admission.yaml whom to confine.
  - apiGroups: [keyrail.dev]
    resources: [creationgates]
    verbs: [enforce]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keyrail-cluster-gate
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: keyrail-cluster-gate
subjects:
  - kind: ServiceAccount
    name: cluster-gate
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: cluster-gate
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [cluster-gate]
    verbs: [get, update]
  # It may not create Secrets: one of the right type would hold any ServiceAccount's token.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [cluster-gate-tls]
    verbs: [list, watch, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: cluster-gate
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: cluster-gate
subjects:
  - kind: ServiceAccount
    name: cluster-gate
---
# The Lease holder fills it. With no data here, applying this again changes nothing.
apiVersion: v1
kind: Secret
metadata:
  name: cluster-gate-tls
---
apiVersion: v1
kind: Service
metadata:
  name: cluster-gate
spec:
  selector:
    app.kubernetes.io/name: cluster-gate
  ports:
    - {name: https, port: 443, targetPort: https}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cluster-gate
  labels:
    app.kubernetes.io/name: cluster-gate
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: cluster-gate
  template:
    metadata:
      labels:
        app.kubernetes.io/name: cluster-gate
        keyrail.dev/bus-identity: cluster-gate
    spec:
      serviceAccountName: cluster-gate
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
              app.kubernetes.io/name: cluster-gate
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: cluster-gate
          image: keyrail/cluster-gate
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
            requests: {cpu: 10m, memory: 48Mi}
            limits: {memory: 512Mi}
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
            secretName: bus-cluster-gate
            # The issuer writes it, so it is not there at first.
            optional: true
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: cluster-gate
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: cluster-gate
---
# The Lease holder writes the webhooks of these two. With none here, applying them again changes nothing.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: keyrail-gate
  annotations:
    # Asks AKS not to rewrite the selectors.
    admissions.enforcer/disabled: "true"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: keyrail-gate
  annotations:
    admissions.enforcer/disabled: "true"
