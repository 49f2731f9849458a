apiVersion: v1
kind: ServiceAccount
metadata:
  name: nats
automountServiceAccountToken: false
---
apiVersion: v1
kind: Service
metadata:
  name: nats
spec:
  selector:
    app.kubernetes.io/name: nats
  ports:
    # A NATS server speaks first, so a mesh that guessed the protocol would wait for ever.
    - {name: clients, port: 4222, appProtocol: tcp}
---
apiVersion: v1
kind: Service
metadata:
  name: nats-routes
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: nats
  ports:
    - {name: routes, port: 6222, appProtocol: tcp}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: nats
  labels:
    app.kubernetes.io/name: nats
spec:
  replicas: 2
  serviceName: nats-routes
  podManagementPolicy: Parallel
  # Time for a new server's routes to come up before the next one stops.
  minReadySeconds: 3
  selector:
    matchLabels:
      app.kubernetes.io/name: nats
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nats
    spec:
      serviceAccountName: nats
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
              app.kubernetes.io/name: nats
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: nats
          # nats-alias has this tag too.
          image: docker.io/library/nats:2.15.3
          args:
            - --config=nats.conf
            - --name=$(POD)
            - --http_port=8222
            - --cluster=nats://0.0.0.0:6222
            # Any further replica dials these two.
            - --routes=nats://nats-0.nats-routes.$(NAMESPACE).svc:6222,nats://nats-1.nats-routes.$(NAMESPACE).svc:6222
          # The configuration names its certificates by relative paths.
          workingDir: /etc/nats
          env:
            - name: POD
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
          ports:
            - {name: clients, containerPort: 4222}
            - {name: routes, containerPort: 6222}
            - {name: monitor, containerPort: 8222}
          readinessProbe:
            httpGet: {path: /healthz, port: monitor}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: monitor}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: bus, mountPath: /etc/nats, readOnly: true}
      volumes:
        # The issuer writes it, configuration included, and rolls these Pods when it changes.
        - name: bus
          secret:
            secretName: bus-nats
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: nats
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: nats
