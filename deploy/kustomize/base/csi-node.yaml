apiVersion: v1
kind: ServiceAccount
metadata:
  name: csi-node
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keyrail-csi-node
rules:
  # RBAC cannot name a node. csi-node-admission.yaml confines the writes.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # Allows nothing. It is how those policies know a csi-node.
  - apiGroups: [keyrail.dev]
    resources: [nodes]
    verbs: [speak-for]
  # To find its Node by host name when it is given no name.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keyrail-csi-node
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: keyrail-csi-node
subjects:
  - kind: ServiceAccount
    name: csi-node
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: csi-node
  labels:
    app.kubernetes.io/name: csi-node
spec:
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  selector:
    matchLabels:
      app.kubernetes.io/name: csi-node
  template:
    metadata:
      labels:
        app.kubernetes.io/name: csi-node
        keyrail.dev/bus-identity: csi-node
    spec:
      serviceAccountName: csi-node
      priorityClassName: system-node-critical
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      # Fargate and virtual nodes run no DaemonSet. A Pod that stayed Pending there would stall each rollout.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: kubernetes.io/arch, operator: In, values: [amd64, arm64]}
                  - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
                  - {key: type, operator: NotIn, values: [virtual-kubelet]}
      # A Pod with a Keyrail volume may land on any node.
      tolerations:
        - operator: Exists
      containers:
        - name: csi-node
          image: keyrail/csi-node
          env:
            - name: KEYRAIL_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: KEYRAIL_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            # Or glibc keeps large freed buffers, which then take the room that is meant for volumes.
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
            # The kernel charges volumes' pages here. This is --volume-budget and 256Mi.
            limits: {memory: 1Gi}
          securityContext:
            # Bidirectional mount propagation needs it. See components/unprivileged.
            privileged: true
            runAsUser: 0
            runAsGroup: 0
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: pods, mountPath: /var/lib/kubelet/pods, mountPropagation: Bidirectional}
            - {name: plugin, mountPath: /var/lib/kubelet/plugins/secrets.stackable.tech}
            - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
            - {name: token, mountPath: /var/run/keyrail/token, readOnly: true}
            - {name: bus, mountPath: /var/run/keyrail/bus, readOnly: true}
      volumes:
        - name: pods
          hostPath: {path: /var/lib/kubelet/pods, type: Directory}
        - name: plugin
          hostPath: {path: /var/lib/kubelet/plugins/secrets.stackable.tech, type: DirectoryOrCreate}
        - name: registry
          hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {audience: issuer.keyrail.dev, expirationSeconds: 3600, path: token}
        - name: bus
          secret:
            secretName: bus-csi-node
            # The issuer writes it, so it is not there at first.
            optional: true
