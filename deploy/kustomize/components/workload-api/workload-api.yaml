apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: csi.spiffe.io
  labels:
    app.kubernetes.io/part-of: keyrail
    # Without it, OpenShift admits inline volumes only in privileged namespaces.
    security.openshift.io/csi-ephemeral-volume-profile: restricted
spec:
  attachRequired: false
  podInfoOnMount: true
  fsGroupPolicy: None
  volumeLifecycleModes: [Ephemeral]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: workload-api
  namespace: keyrail-system
  labels:
    app.kubernetes.io/part-of: keyrail
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keyrail-workload-api
  labels:
    app.kubernetes.io/part-of: keyrail
rules:
  # RBAC cannot name a node. The base's csi-node-admission.yaml confines the writes.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # Allows nothing. It puts this account under those policies.
  - apiGroups: [keyrail.dev]
    resources: [nodes]
    verbs: [speak-for]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keyrail-workload-api
  labels:
    app.kubernetes.io/part-of: keyrail
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: keyrail-workload-api
subjects:
  - kind: ServiceAccount
    name: workload-api
    namespace: keyrail-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: workload-api
  namespace: keyrail-system
  labels:
    app.kubernetes.io/name: workload-api
    app.kubernetes.io/part-of: keyrail
spec:
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  selector:
    matchLabels:
      app.kubernetes.io/name: workload-api
  template:
    metadata:
      labels:
        app.kubernetes.io/name: workload-api
        app.kubernetes.io/part-of: keyrail
        keyrail.dev/bus-identity: workload-api
    spec:
      serviceAccountName: workload-api
      priorityClassName: system-node-critical
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: kubernetes.io/arch, operator: In, values: [amd64, arm64]}
                  - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
                  - {key: type, operator: NotIn, values: [virtual-kubelet]}
      # A Pod with a socket may land on any node.
      tolerations:
        - operator: Exists
      containers:
        - name: workload-api
          image: keyrail/workload-api
          env:
            - name: KEYRAIL_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: KEYRAIL_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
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
            requests: {cpu: 50m, memory: 48Mi}
            # Tenants' connections and calls may take 768Mi of it.
            limits: {memory: 1Gi}
          # It mounts nothing. It is root only because the kubelet's directories are root's.
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            # SELinux lets no ordinary container write in the kubelet's directory.
            seLinuxOptions: {type: spc_t}
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: pods, mountPath: /var/lib/kubelet/pods, mountPropagation: HostToContainer}
            - {name: plugin, mountPath: /var/lib/kubelet/plugins/csi.spiffe.io}
            - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
            - {name: token, mountPath: /var/run/keyrail/token, readOnly: true}
            - {name: bus, mountPath: /var/run/keyrail/bus, readOnly: true}
      volumes:
        - name: pods
          hostPath: {path: /var/lib/kubelet/pods, type: Directory}
        - name: plugin
          hostPath: {path: /var/lib/kubelet/plugins/csi.spiffe.io, type: DirectoryOrCreate}
        - name: registry
          hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {audience: issuer.keyrail.dev, expirationSeconds: 3600, path: token}
        - name: bus
          secret:
            secretName: bus-workload-api
            # The issuer writes it, so it is not there at first.
            optional: true
