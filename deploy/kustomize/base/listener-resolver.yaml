apiVersion: v1
kind: ServiceAccount
metadata:
  name: listener-resolver
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keyrail-listener-resolver
rules:
  - apiGroups: [listeners.stackable.tech]
    resources: [podlisteners, listeners]
    verbs: [list, watch]
  # A listener volume's claim names its Listener.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [list, watch]
  # To name a PodListeners that it leaves out.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keyrail-listener-resolver
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: keyrail-listener-resolver
subjects:
  - kind: ServiceAccount
    name: listener-resolver
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: listener-resolver
  labels:
    app.kubernetes.io/name: listener-resolver
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: listener-resolver
  template:
    metadata:
      labels:
        app.kubernetes.io/name: listener-resolver
        keyrail.dev/bus-identity: listener-resolver
    spec:
      serviceAccountName: listener-resolver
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
              app.kubernetes.io/name: listener-resolver
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: listener-resolver
          image: keyrail/listener-resolver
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
            requests: {cpu: 50m, memory: 32Mi}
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
            secretName: bus-listener-resolver
            # The issuer writes it, so it is not there at first.
            optional: true
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: listener-resolver
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: listener-resolver
