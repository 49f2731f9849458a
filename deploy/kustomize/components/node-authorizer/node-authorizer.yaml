apiVersion: v1
kind: ServiceAccount
metadata:
  name: node-authorizer
  namespace: keyrail-system
  labels:
    app.kubernetes.io/part-of: keyrail
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keyrail-node-authorizer
  labels:
    app.kubernetes.io/part-of: keyrail
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keyrail-node-authorizer
  labels:
    app.kubernetes.io/part-of: keyrail
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: keyrail-node-authorizer
subjects:
  - kind: ServiceAccount
    name: node-authorizer
    namespace: keyrail-system
---
# One beside each API server, which calls it on loopback.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: node-authorizer
  namespace: keyrail-system
  labels:
    app.kubernetes.io/name: node-authorizer
    app.kubernetes.io/part-of: keyrail
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: node-authorizer
  template:
    metadata:
      labels:
        app.kubernetes.io/name: node-authorizer
        app.kubernetes.io/part-of: keyrail
    spec:
      serviceAccountName: node-authorizer
      priorityClassName: system-cluster-critical
      hostNetwork: true
      enableServiceLinks: false
      nodeSelector:
        node-role.kubernetes.io/control-plane: ""
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: kubernetes.io/arch, operator: In, values: [amd64, arm64]}
                  - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
                  - {key: type, operator: NotIn, values: [virtual-kubelet]}
      tolerations:
        - operator: Exists
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: node-authorizer
          image: keyrail/node-authorizer
          env:
            - name: KEYRAIL_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - {name: KEYRAIL_ADMIN_ADDRESS, value: "[::]:9447"}
          ports:
            - {name: admin, containerPort: 9447}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 10m, memory: 16Mi}
            limits: {memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
