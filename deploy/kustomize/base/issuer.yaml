apiVersion: v1
kind: ServiceAccount
metadata:
  name: issuer
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keyrail-issuer
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # A class may keep its CA in any namespace, and a TrustStore may be in any.
  - apiGroups: [""]
    resources: [secrets, configmaps]
    verbs: [get, list, watch, create, update, delete]
  # For a lost CA, a Pod certificate that waits, and an object that it leaves out.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # For k8sSearch with a listener scope, and for a node that adopts a volume.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
  - apiGroups: [listeners.stackable.tech]
    resources: [listeners, listenerclasses]
    verbs: [get]
  - apiGroups: [secrets.stackable.tech]
    resources: [truststores]
    verbs: [list, watch]
  - apiGroups: [secrets.stackable.tech]
    resources: [secretclasses]
    verbs: [list, watch, create]
  - apiGroups: [secrets.stackable.tech]
    resources: [secretclasses/status, truststores/status]
    verbs: [patch]
  # For a policy's selector, and to tell each namespace which classes it may use.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  - apiGroups: [keyrail.dev]
    resources: [classcatalogs]
    verbs: [list, watch, create, patch, delete]
  # For certManager. Only a CertificateRequest says why an issuer does not sign.
  - apiGroups: [cert-manager.io]
    resources: [certificates]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [cert-manager.io]
    resources: [certificaterequests]
    verbs: [list, watch]
  # To answer requests that name a class, and to have a Certificate issued again when its trust changes.
  - apiGroups: [cert-manager.io]
    resources: [certificaterequests/status, certificates/status]
    verbs: [patch]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  # For Pod certificates. Kubernetes checks the signer of a request, and of a bundle that has one and is not being deleted.
  - apiGroups: [certificates.k8s.io]
    resources: [podcertificaterequests]
    verbs: [list, watch]
  - apiGroups: [certificates.k8s.io]
    resources: [podcertificaterequests/status]
    verbs: [patch]
  - apiGroups: [certificates.k8s.io]
    resources: [clustertrustbundles]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    resourceNames: [keyrail.dev/*]
    verbs: [sign, attest]
  # So that no listener gets the address of another namespace's Service.
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  # The policy that keeps the CAs and classes through an uninstall. Server-side apply names what it creates.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    resourceNames: [keyrail-keep]
    verbs: [create, patch]
  # No API has this. It tells issuer-admission.yaml whom to confine.
  - apiGroups: [keyrail.dev]
    resources: [vaults]
    verbs: [log-in]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keyrail-issuer
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: keyrail-issuer
subjects:
  - kind: ServiceAccount
    name: issuer
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: issuer
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [issuer]
    verbs: [get, update]
  # To hand out new bus credentials.
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
  - apiGroups: [apps]
    resources: [statefulsets]
    resourceNames: [nats]
    verbs: [list, watch, patch]
  # A token for each Vault. issuer-admission.yaml allows no other.
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    resourceNames: [issuer]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: issuer
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: issuer
subjects:
  - kind: ServiceAccount
    name: issuer
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: issuer
  labels:
    app.kubernetes.io/name: issuer
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: issuer
  template:
    metadata:
      labels:
        app.kubernetes.io/name: issuer
        keyrail.dev/bus-identity: issuer
    spec:
      serviceAccountName: issuer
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
              app.kubernetes.io/name: issuer
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: issuer
          image: keyrail/issuer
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
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: bus, mountPath: /var/run/keyrail/bus, readOnly: true}
            - {name: vault, mountPath: /var/run/keyrail/vault, readOnly: true}
      volumes:
        - name: bus
          secret:
            secretName: bus-issuer
            # The issuer writes it, so it is not there at first.
            optional: true
        # For a lone Vault whose role has this audience. The API server does not accept it.
        - name: vault
          projected:
            sources:
              - serviceAccountToken: {audience: vault.keyrail.dev, expirationSeconds: 3600, path: token}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: issuer
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: issuer
